"""Defining chroots, and which pool serves them. No build runs for a built-in one, which needs mirrors."""

import pytest

from rpmsmith_backend.chroots.definition import read_public_keys
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.request import BuildRequest, Variant
from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.daemon import CHROOT
from tests.support.distribution import BASE_GROUP, get_distribution
from tests.support.mirror import ARCH
from tests.support.specs import render_spec

NO_WORKERS = {"slots": 0}
FEDORA, FOREIGN_ARCH = f"fedora-43-{ARCH}", "s390x" if ARCH != "s390x" else "x86_64"


@pytest.fixture
def daemon(create_daemon):
    return create_daemon(workers=NO_WORKERS).start()


def add_chroot(daemon, name=TEST_CHROOT, repo="http://user:secret@127.0.0.1:1/repo", key_file=None, status=0):
    options = ["--repo", repo, "--gpgkey", key_file or get_distribution().key_file, "--base", BASE_GROUP]
    return daemon.run_cli("chroot", "add", name, *options, status=status)


def list_sources(daemon):
    return {chroot["name"]: chroot["source"] for chroot in daemon.run_json("chroot", "list")}


def test_add_list_and_remove(daemon):
    sources = list_sources(daemon)
    assert (sources[CHROOT], sources[FEDORA], sources[f"epel-9-{ARCH}"]) == ("host", "built-in", "built-in")
    assert all(name.endswith(ARCH) for name in sources)
    add_chroot(daemon)
    add_chroot(daemon)
    assert "chroot remove" in add_chroot(daemon, repo="http://127.0.0.1:1/other", status=2).stderr
    daemon.stop()
    daemon.start()
    (added,) = (chroot for chroot in daemon.client.list_chroots() if chroot["source"] == "added")
    assert added == {
        "name": TEST_CHROOT,
        "source": "added",
        "repos": ["http://127.0.0.1:1/repo"],
        "base": [BASE_GROUP],
    }
    assert daemon.get_task(daemon.submit(render_spec()))["chroot"] == CHROOT

    build_id = daemon.submit(render_spec(), chroots=[TEST_CHROOT])
    assert f"build {build_id} still needs" in daemon.run_cli("chroot", "remove", TEST_CHROOT, status=2).stderr
    upload = daemon.client.upload([b"Name: a"], filename="a.spec")["id"]
    evaluation = daemon.client.submit_evaluation(
        BuildRequest("a/p", upload, [Variant("a.spec")], [TEST_CHROOT])
    )
    daemon.client.cancel(build_id)
    assert "an evaluation still needs" in daemon.run_cli("chroot", "remove", TEST_CHROOT, status=2).stderr
    daemon.client.delete_evaluation(evaluation["id"])
    daemon.run_cli("chroot", "remove", TEST_CHROOT)
    assert list_sources(daemon) == sources
    with pytest.raises(BadRequest, match="unknown chroot"):
        daemon.submit(render_spec(), chroots=[TEST_CHROOT])


@pytest.mark.slow
def test_a_built_in_chroot_can_be_overridden_but_not_removed(daemon):
    add_chroot(daemon, FEDORA)
    assert list_sources(daemon)[FEDORA] == "added"
    daemon.run_cli("chroot", "remove", FEDORA)
    assert "is built in" in daemon.run_cli("chroot", "remove", FEDORA, status=2).stderr


def test_invalid_definitions_are_rejected(daemon, tmp_path):
    key = get_distribution().key_file.read_text()
    (tmp_path / "damaged.asc").write_text(key[:100] + key[400:])
    for options, expected in [
        ({"name": "fedora"}, "NAME-RELEASE-ARCH"),
        ({"name": f"acme-1-{FOREIGN_ARCH}"}, f"no builder can run architecture {FOREIGN_ARCH}"),
        ({"repo": "ftp://127.0.0.1/repo"}, "http, https or file URL"),
        ({"repo": tmp_path}, "repodata/"),
        ({"key_file": tmp_path / "absent"}, "No such file"),
        ({"key_file": get_distribution().secret_key_file}, "no ASCII-armored public key"),
        ({"key_file": tmp_path / "damaged.asc"}, "not a usable public key"),
    ]:
        assert expected in add_chroot(daemon, status=2, **options).stderr
    assert "added" not in list_sources(daemon).values()


def test_a_foreign_architecture_and_a_misspelled_name_are_rejected(daemon):
    with pytest.raises(BadRequest, match=f"no builder can run architecture {FOREIGN_ARCH}"):
        daemon.submit(render_spec(), chroots=[f"fedora-43-{FOREIGN_ARCH}"])
    with pytest.raises(BadRequest, match=f"the choices are: {FEDORA}"):
        daemon.submit(render_spec(), chroots=["Fedora-43"])


def test_a_chroot_that_another_pool_lists_never_runs_in_the_sandbox(create_daemon):
    machines = {
        "name": "machines",
        "driver": "ssh",
        "hosts": ["127.0.0.1"],
        "chroots": [FEDORA],
        "tags": ["big"],
    }
    daemon = create_daemon(workers=NO_WORKERS, pools=[{"name": "local", "tags": ["small"]}, machines]).start()
    with pytest.raises(BadRequest, match="has the tags small"):
        daemon.submit(render_spec(), chroots=[FEDORA], tags=["small"])
    assert daemon.submit(render_spec(), chroots=[f"epel-9-{ARCH}"], tags=["small"])


def test_a_pool_without_clean_roots_serves_only_the_hosts_chroot(create_daemon):
    daemon = create_daemon(workers=NO_WORKERS, pools=[{"name": "local", "clean_roots": False}]).start()
    assert list_sources(daemon) == {CHROOT: "host"}


def test_a_sandbox_never_builds_an_undefined_chroot_with_the_hosts_tools(create_daemon):
    daemon = create_daemon(pools=[{"name": "local", "chroots": [TEST_CHROOT]}]).start()
    assert (
        "chroot add"
        in daemon.assert_nothing_published(daemon.submit(render_spec()), "unsupported")["reason"]["message"]
    )


@pytest.mark.slow
def test_naming_the_hosts_chroot_selects_its_definition(create_daemon):
    """As on a Fedora host, whose own chroot has a built-in name."""
    daemon = create_daemon(chroots=[configure_chroot(name=CHROOT)]).start()
    text = render_spec().replace("Release: 1", "Release: 1%{?dist}")
    for chroots, release in (([], "1"), ([CHROOT], "1.td1")):
        build_id = daemon.submit(text, chroots=chroots)
        assert daemon.wait(build_id)["packages"][0]["release"] == release
        assert daemon.wait(daemon.client.retry(build_id)["id"])["packages"][0]["release"] == release
    assert "configuration file" in daemon.run_cli("chroot", "remove", CHROOT, status=2).stderr


@pytest.mark.slow
def test_a_damaged_configured_key_is_named(create_daemon, tmp_path):
    key = get_distribution().key_file.read_text()
    (tmp_path / "damaged.asc").write_text(key[:100] + key[400:])
    daemon = create_daemon(chroots=[configure_chroot(gpgkeys=[str(tmp_path / "damaged.asc")])]).start()
    assert "damaged.asc is not a usable public key" in daemon.run_cli("doctor", status=1).stdout
    task = daemon.assert_nothing_published(
        daemon.submit(render_spec(), chroots=[TEST_CHROOT]), "build_root_failed"
    )
    assert "one of its gpgkeys is invalid" in task["reason"]["message"]


def test_a_key_file_may_have_crlf_a_bom_and_trailing_spaces(tmp_path):
    key = get_distribution().key_file.read_text()
    (tmp_path / "key.asc").write_bytes(key.replace("\n", "  \r\n").encode("utf-8-sig"))
    assert read_public_keys(tmp_path / "key.asc") == key
