"""The chroot's own rpm decides which files the client sends."""

import tarfile
from pathlib import Path

import pytest

from rpmsmith_backend.errors import Forbidden, NotFound
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.states import FINAL
from rpmsmith_worker.recipes.spec_query import parse_spec_info
from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

EVALUATED_SPEC = render_spec(tags="Source0: %(echo data)")


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def list_sent_sources(daemon, build):
    ((upload,),) = daemon.execute_sql(f"SELECT upload FROM builds WHERE id = {build['id']}")
    with tarfile.open(daemon.state / f"uploads/{upload}.tar") as archive:
        return sorted(
            name.removeprefix("variants/0/") for name in archive.getnames() if not name.endswith(".spec")
        )


def evaluate(client, project, text, **options):
    upload = client.upload([text.encode()], filename="a.spec")
    evaluation = client.submit_evaluation(BuildRequest(project, upload["id"], [Variant("a.spec")], **options))
    while evaluation["state"] not in FINAL:
        evaluation = client.get_evaluation(evaluation["id"], wait=30)
    return evaluation


def test_rpm_names_the_sources_and_nothing_else_is_sent(daemon, project, tmp_path):
    tags = (
        "%if 0\nSource: no\n%elif 1\nSource: elif\n%else\nSource: no\n%endif\nSource: %{SOURCE0}.sig\n"
        '%{lua: print("Source: lua")}\n#%global unused 1\nSource: after-comment\n%include more/common.inc'
    )
    text = render_spec(tags=tags, version="%(cat VERSION)", extra="%patchlist\na b.patch\n%post\necho")
    names = [
        "VERSION",
        "a b.patch",
        "after-comment",
        "elif",
        "elif.sig",
        "included",
        "lua",
        "more/common.inc",
    ]
    write_files(tmp_path, dict.fromkeys([*names, "no", "echo"], "2.5"))
    write_files(tmp_path, {"a.spec": text, "more/common.inc": "Source: included"})
    build = daemon.run_json("build", "-p", project, tmp_path / "a.spec")
    assert (build["version"], list_sent_sources(daemon, build)) == ("2.5-1", [f"sources/{n}" for n in names])


@pytest.mark.parametrize("path", ["../secret", "link", "{}/secret"])
def test_a_spec_cannot_read_a_file_outside_its_directory(daemon, project, tmp_path, path):
    text = render_spec(content=f"%(cat {path.format(tmp_path)})")
    write_files(tmp_path, {"secret": "hidden", "package/a.spec": text})
    (tmp_path / "package/link").symlink_to("../secret")
    build = daemon.run_json("build", "-p", project, "--nowait", tmp_path / "package/a.spec")
    assert list_sent_sources(daemon, build) == []
    daemon.wait(build["id"])


@pytest.mark.parametrize("header_order", [["b", "a", "d"], ["d", "a", "b"]], ids=["rpm 6", "rpm 4"])
def test_sources_are_in_the_order_of_the_spec(header_order):
    tags = "".join(f"source {name}\n" for name in header_order)
    info = parse_spec_info(f"/in\0parsed\0{tags}\0Source: http://host/b\n%sourcelist\na\nd\n\0")
    assert info["sources"] == ["http://host/b", "a", "d"]


def test_an_evaluation_gives_urls_and_leaves_no_trace(daemon):
    tags = (
        "%global base http://a/b\nSource1: y\nSource0: %{base}/v%{version}#/c.tar\nSource2: z\n"
        "Patch: %{base}/get?file=d"
    )
    text = render_spec(tags=tags, extra="%prep\n%setup -q -n other\n%sourcelist\n%{base}/e")
    events = list(daemon.client.events())
    evaluation = evaluate(daemon.client, "nobody/evaluated", text)
    ((spec,),) = (each["specs"] for each in evaluation["chroots"])
    assert (spec["sources"], spec["patches"]) == (
        ["http://a/b/v1#/c.tar", "y", "z", "http://a/b/e"],
        ["http://a/b/get?file=d"],
    )
    assert "other" in spec["prep"]
    assert daemon.client.builds(owner="nobody")["builds"] == []
    assert not [event for event in daemon.client.events() if event not in events and "nobody" in str(event)]
    assert not list(daemon.state.glob("*/nobody"))
    with pytest.raises(NotFound):
        daemon.client.get_project("nobody/evaluated")
    daemon.client.delete_evaluation(evaluation["id"])
    with pytest.raises(NotFound):
        daemon.client.get_evaluation(evaluation["id"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tags", "code"),
    [
        ("Source: %(echo a)\nNonsense: 1", "build_failed"),
        ("ExclusiveArch: s390\nSource: %{arch}", "excluded_arch"),
    ],
)
def test_the_build_explains_a_spec_that_rpm_rejects(daemon, project, tmp_path, tags, code):
    (tmp_path / "a.spec").write_text(render_spec(tags=tags).replace("BuildArch: noarch", ""))
    build = daemon.run_json("build", "-p", project, tmp_path / "a.spec", status=int(code == "build_failed"))
    assert build["tasks"][0]["reason"]["code"] == code


@pytest.mark.slow
def test_inputs_are_sent_to_an_evaluation_that_reads_them(daemon, project, tmp_path):
    text = render_spec(tags="Source0: %(cat %{stage}/name)")
    write_files(tmp_path, {"a.spec": text, "stage/name": "data", "data": ""})
    build = daemon.run_json("build", "-p", project, "--input", "stage=stage", "a.spec", cwd=tmp_path)
    assert "sources/data" in list_sent_sources(daemon, build)


@pytest.mark.slow
def test_each_chroot_gets_its_own_sources(create_daemon, tmp_path):
    daemon = create_daemon(chroots=[configure_chroot()]).start()
    tags = "%if 0%{?testdistro}\nSource0: distribution\n%else\nSource0: host\n%endif"
    text = render_spec(
        tags=tags, content="$(ls %{_sourcedir})", build="test $(ls %{_sourcedir}) = %{basename:%SOURCE0}"
    )
    write_files(tmp_path, {"a.spec": text, "distribution": "", "host": ""})
    build = daemon.run_json("build", "-p", "a/b", "-r", CHROOT, "-r", TEST_CHROOT, tmp_path / "a.spec")
    assert list_sent_sources(daemon, build) == [
        f"sources-{CHROOT}/host",
        f"sources-{TEST_CHROOT}/distribution",
    ]
    assert all(Path(task["result_dir"], "success").exists() for task in build["tasks"])


@pytest.mark.slow
def test_nowait_returns_while_the_builders_are_busy_and_the_queue_drains(create_daemon, tmp_path):
    pools = [{"name": "one", "driver": "sandbox", "capacity": 1}]
    daemon = create_daemon(pools=pools, workers={"slots": 1}, scheduling={"total": 1}).start()
    daemon.wait_for_gate(daemon.submit(render_spec(build=GATED)))
    daemon.client.call("POST", "/drain")
    write_files(tmp_path, {"a.spec": EVALUATED_SPEC, "data": ""})
    build = daemon.run_json("build", "-p", "acme/tools", "--nowait", tmp_path / "a.spec")
    assert (build["id"], build["state"], list_sent_sources(daemon, build)) == (2, "pending", ["sources/data"])
    wait_until(lambda: len(daemon.list_sandboxes()) == 1 and not any(daemon.state.glob("staging/*-0")))


@pytest.mark.slow
def test_only_the_owner_starts_and_reads_an_evaluation(tmp_path):
    with HttpDaemonHarness(tmp_path) as daemon:
        daemon.start()
        owner, other = (
            daemon.create_client(daemon.client.create_token(name, [name])["secret"])
            for name in ("acme", "other")
        )
        evaluation = evaluate(owner, "acme/tools", EVALUATED_SPEC)
        assert evaluation["chroots"][0]["specs"][0]["sources"] == ["data"]
        with pytest.raises(NotFound):
            other.get_evaluation(evaluation["id"])
        with pytest.raises(Forbidden):
            evaluate(other, "acme/tools", EVALUATED_SPEC)
