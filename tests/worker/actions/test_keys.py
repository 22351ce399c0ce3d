"""Changing the key of a project that has published packages."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.signer.reference_tools import format_future_time, generate_secret_key
from tests.support.clients import install_packages, is_signed, list_locations, run_dnf
from tests.support.daemon import CHROOT, DaemonHarness
from tests.support.polling import wait_until
from tests.support.results_trees import (
    create_result_dir,
    find_repo_file,
    list_published_directories,
    publish_builds,
    take_snapshot,
    write_repodata,
)
from tests.support.specs import GATED, render_spec


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with DaemonHarness(tmp_path_factory.mktemp("keys"), signing={"grace_period": 0}) as daemon:
        yield daemon.start()


def get_key(daemon, project):
    return next(key for key in daemon.run_json("key", "list") if key["project"] == project)


def test_rotation_signs_everything_again_and_publishes_nothing_new(daemon, project, tmp_path):
    public, side = (
        daemon.build(render_spec("public"), project),
        daemon.build(render_spec("side"), f"{project}:pr:7"),
    )
    devel_only = daemon.build(render_spec("devonly"), project, devel=True)
    empty_task = daemon.wait(removed := daemon.submit(render_spec("deleted"), f"{project}:pr:8"))
    daemon.client.delete(removed)
    repo_dir = Path(public["repo_dir"])
    old_key, before = tmp_path / "old.asc", list_locations(repo_dir)
    old_key.write_bytes((repo_dir.parent / "pubkey.gpg").read_bytes())

    output = daemon.run_cli("key", "rotate", "-p", project).stdout
    assert f"Signed 6 RPMs with key {get_key(daemon, project)['fingerprint']}" in output
    assert list_locations(repo_dir) == before
    for task, name in ((public, "public"), (side, "side"), (devel_only, "devonly")):
        install_packages(task["repo_file"], tmp_path / name, name)
        assert not is_signed(old_key, *Path(task["result_dir"]).glob("*.noarch.rpm"))
    assert run_dnf(empty_task["repo_file"], tmp_path / "emptied", "makecache").returncode == 0


@pytest.mark.slow
def test_an_import_waits_for_a_running_build_and_completes_by_itself(create_daemon, tmp_path):
    daemon = create_daemon(signing={"grace_period": 0.5}).start()
    task = daemon.build(render_spec())
    running = daemon.submit(render_spec("running", build=GATED))
    daemon.wait_for_gate(running)
    pubkey_file = Path(task["repo_dir"]).with_name("pubkey.gpg")
    (tmp_path / "secret").write_bytes(generate_secret_key())
    with ThreadPoolExecutor() as executor:
        command = executor.submit(daemon.run_cli, "key", "import", "-p", "acme/tools", tmp_path / "secret")
        try:
            wait_until(lambda: daemon.execute_sql("SELECT id FROM actions WHERE kind = 'resign'"))
            install_packages(task["repo_file"], tmp_path / "waiting", "hello")
        finally:
            daemon.open_gate()
        command.result()
    wait_until(lambda: daemon.execute_sql("SELECT is_resigning FROM projects") == [(0,)])
    assert pubkey_file.read_text() == daemon.run_cli("key", "export", "-p", "acme/tools").stdout
    daemon.assert_published_once(running)
    assert is_signed(pubkey_file, *pubkey_file.parent.rglob("*.rpm"))


def test_rotation_signs_only_what_an_unsigned_tree_had_published(daemon, project, tmp_path):
    chroot_dir = daemon.state / "results" / project / CHROOT
    hrefs = create_result_dir(chroot_dir, "00000001-hello") + create_result_dir(chroot_dir, "00000002-cut")
    create_result_dir(chroot_dir, "00000003-failed")
    write_repodata(chroot_dir, hrefs)
    damaged = chroot_dir / "00000002-cut/cut-1-1.noarch.rpm"
    damaged.write_bytes(damaged.read_bytes()[:-10])
    failed = take_snapshot(chroot_dir / "00000003-failed")

    assert damaged.name in daemon.run_cli("key", "rotate", "-p", project, status=1).stderr
    assert list_locations(chroot_dir) == [href for href in hrefs if chroot_dir / href != damaged]
    assert is_signed(
        chroot_dir.parent / "pubkey.gpg", *(chroot_dir / href for href in list_locations(chroot_dir))
    )
    assert take_snapshot(chroot_dir / "00000003-failed") == failed


def test_resign_signs_unsigned_rpms_with_the_current_key(daemon, project, tmp_path):
    chroot_dir = publish_builds(daemon.state / "results" / project / CHROOT, "00000001-hello")
    daemon.run_cli("project", "regenerate", project)
    key = get_key(daemon, project)["fingerprint"]
    assert run_dnf(find_repo_file(chroot_dir), tmp_path / "before", "install", "hello").returncode != 0
    assert f"Signed 2 RPMs with key {key}" in daemon.run_cli("key", "resign", "-p", project).stdout
    install_packages(find_repo_file(chroot_dir), tmp_path / "after", "hello")


def test_a_project_that_does_not_exist_gets_no_key_by_rotation(daemon, project):
    assert "has no signing key" in daemon.run_cli("key", "rotate", "-p", project, status=1).stderr


def test_importing_another_key_signs_again_and_importing_the_same_does_not(daemon, project, tmp_path):
    chroot_dir = publish_builds(daemon.state / "results" / project / CHROOT, "00000001-hello")
    daemon.run_cli("project", "regenerate", project)
    secret = generate_secret_key()
    output = daemon.run_cli("key", "import", "-p", project, "-", input=secret, text=False).stdout
    assert b"Signed 2 RPMs" in output
    install_packages(find_repo_file(chroot_dir), tmp_path / "root", "hello")

    before = take_snapshot(chroot_dir.parent)
    assert (
        b"Signed" not in daemon.run_cli("key", "import", "-p", project, "-", input=secret, text=False).stdout
    )
    assert (
        "cannot import"
        in daemon.run_cli("key", "import", "-p", project, "-", input="no key", status=2).stderr
    )
    assert (
        "host"
        in daemon.run_cli("--url=http://127.0.0.1:1", "key", "import", "-p", project, "-", status=2).stderr
    )
    assert take_snapshot(chroot_dir.parent) == before


@pytest.mark.slow
def test_an_expired_key_signs_nothing_until_it_is_extended(daemon, project, tmp_path):
    for expire, warning in ((format_future_time(days=30), "expires on"), ("1d", "expired on")):
        (tmp_path / "secret").write_bytes(generate_secret_key(expire=expire))
        assert warning in daemon.run_cli("key", "import", "-p", project, tmp_path / "secret").stderr
    fingerprint = get_key(daemon, project)["fingerprint"]

    task = daemon.assert_nothing_published(daemon.submit(render_spec(), project), "signing_failed")
    assert f"rpmsmith key extend -p {project}" in task["reason"]["message"]
    assert fingerprint in daemon.run_cli("key", "extend", "-p", project).stdout
    task = daemon.assert_published_once(daemon.submit(render_spec(), project))
    install_packages(task["repo_file"], tmp_path / "root", "hello")
    assert list_published_directories(task["repo_dir"]) == [Path(task["result_dir"]).name]
