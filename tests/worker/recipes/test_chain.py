"""`build --chain` in clean roots of the test distribution."""

import os

import pytest

from rpmsmith_worker.builders import sandbox_process
from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.clients import install_packages, read_log
from tests.support.daemon import CHROOT, DaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

pytestmark = pytest.mark.xdist_group("chains")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with DaemonHarness(tmp_path_factory.mktemp("daemon"), chroots=[configure_chroot()]) as daemon:
        yield daemon.start()


@pytest.fixture
def build_chain(daemon, project, tmp_path):
    def build_chain(specs, *options, status=0):
        for name, text in specs.items():
            (tmp_path / f"{name}.spec").write_text(text)
        paths = (tmp_path / f"{name}.spec" for name in specs)
        return daemon.run_json(
            "build", "-p", project, "-r", TEST_CHROOT, "--chain", *options, *paths, status=status
        )

    return build_chain


def render_member(name, *requirements, tags="", **options):
    tags += "".join(f"\nBuildRequires: {each}" for each in requirements)
    return render_spec(name, tags=tags, **options)


def render_library(name, *requirements, **options):
    """Only rpm's generator shows that its subpackage provides pkgconfig(NAME)."""
    path = f"/usr/share/pkgconfig/{name}.pc"
    extra = f"%package devel\nSummary: A\nRequires: {name}\n%description devel\nA\n%files devel\n{path}"
    install = rf"install -D /dev/stdin %{{buildroot}}{path} <<<$'Name: a\nDescription: a\nVersion: 1'"
    return render_member(name, *requirements, extra=extra, **options).replace(
        "%install", f"%install\n{install}"
    )


def get_states(build):
    return {each["name"]: each["state"] for each in build["tasks"][0]["summary"]}


def test_the_order_follows_subpackages_and_generated_dependencies(daemon, build_chain, tmp_path):
    specs = {
        "app": render_member("app", "pkgconfig(middle) >= 1", content="$(cat /opt/middle/content) app"),
        "middle": render_library("middle", "base-devel", content="$(cat /opt/base/content) middle"),
        "alone": render_member("alone", build="test ! -e /opt/base"),
        "base": render_library("base", content="base"),
    }
    task = daemon.assert_published_once(build_chain(specs)["id"])
    root = install_packages(task["repo_file"], tmp_path / "root", "app")
    assert (root / "opt/app/content").read_text() == "base middle app\n"


@pytest.mark.slow
def test_a_member_never_builds_against_an_earlier_build_of_another(build_chain):
    def render_specs(word, version):
        return {
            "app": render_member(
                "app",
                "pkgconfig(lib)",
                build=f"grep {word} /opt/lib/content /opt/data/content -c | grep -vc :0 | grep 2",
            ),
            "lib": render_library("lib", tags="Requires: data", content=word, version=version),
            "data": render_member("data", content=word, build="sleep 1"),
        }

    build_chain(render_specs("old", "2"))
    build_chain(render_specs("new", "1"))


@pytest.mark.slow
def test_generated_build_requires_wait_for_their_member(build_chain):
    app = render_member(
        "app", build="test -e /opt/lib", extra="%generate_buildrequires\necho 'pkgconfig(lib)'"
    )
    assert build_chain({"app": app, "lib": render_library("lib", build="sleep 1")})["state"] == "succeeded"


@pytest.mark.slow
def test_a_failure_publishes_nothing_and_names_the_untried_members(daemon, build_chain):
    specs = {
        "guess": render_member("guess", "pkgconfig(bad)"),
        "top": render_member("top", "user"),
        "user": render_member("user", "bad-devel"),
        "bad": render_library("bad", build="echo it broke; false"),
        "good": render_member("good"),
    }
    build = build_chain(specs, status=1)
    message = daemon.assert_nothing_published(build["id"], "build_failed")["reason"]["message"]
    assert message.startswith("Member bad failed in %build")
    assert message.endswith("Not tried, because bad was not built: top, user")
    assert list(get_states(build).values()) == ["failed", "skipped", "skipped", "failed", "succeeded"]


@pytest.mark.slow
def test_a_cycle_is_named_unless_an_earlier_build_opens_it(daemon, build_chain):
    specs = {"a": render_member("a", "b"), "b": render_member("b", "a"), "c": render_member("c", "b")}
    task = daemon.assert_nothing_published(build_chain(specs, status=1)["id"], "dependency_cycle")
    assert "a -> b -> a" in task["reason"]["message"]
    assert "was not built: c" in task["reason"]["message"]
    build_chain({"a": render_member("a")})
    assert "b is in a cycle" in read_log(build_chain(specs)["tasks"][0])


@pytest.mark.slow
@pytest.mark.parametrize("kills_builder", [False, True])
def test_a_killed_chain_does_not_rebuild_finished_members(daemon, build_chain, kills_builder):
    specs = {
        "last": render_member("last", "second"),
        "second": render_member("second", "first", build=GATED),
        "first": render_member("first", build="echo compiling first"),
    }
    build = build_chain(specs, "--nowait")
    daemon.wait_for_gate(build["id"])
    daemon.kill()
    daemon.execute_sql(
        "UPDATE tasks SET summary = replace(summary, 'succeeded', 'pending') WHERE state = 'running'"
    )
    for directory in daemon.list_sandboxes() if kills_builder else ():
        sandbox_process.kill_sandbox(directory)
    daemon.start().wait_for_gate(build["id"], count=1 + kills_builder)
    wait_until(lambda: get_states(daemon.client.build(build["id"]))["first"] == "succeeded")
    daemon.open_gate()
    task = daemon.assert_published_once(build["id"])
    assert len(task["packages"]) == 6
    assert read_log(task, "builder-live.log").count("\ncompiling first\n") == 1
    daemon.wait_for_cleanup()


@pytest.mark.slow
def test_independent_members_run_at_once_and_a_manifest_describes_a_chain(daemon, project, tmp_path):
    for name, other in ("ab", "ba"):
        script = f"touch /tmp/{name}; until [ -e /tmp/{other} ]; do sleep 0.1; done"
        (tmp_path / f"{name}.spec").write_text(render_member(name, build=script))
    (tmp_path / "c.spec").write_text(render_member("c", "a", "b"))
    variants = ", ".join(f'{{ spec = "{name}.spec" }}' for name in "cab")
    (tmp_path / "stack.toml").write_text(f"chain = true\nvariants = [{variants}]")
    daemon.run_cli("build", "-p", project, "-r", TEST_CHROOT, "--timeout=60", tmp_path / "stack.toml")
    result = daemon.run_cli("build", "-p", project, "-r", CHROOT, tmp_path / "stack.toml", status=2)
    assert "a chain installs its packages in clean roots" in result.stderr


@pytest.mark.slow
def test_a_member_may_be_named_as_the_number_of_cores(daemon, build_chain):
    specs = {str(len(os.sched_getaffinity(0))): render_member("lib"), "app": render_member("app", "lib")}
    daemon.assert_published_once(build_chain(specs, "--timeout=120")["id"])


@pytest.mark.slow
def test_a_chain_continues_if_its_job_cannot_write_to_the_log(daemon, build_chain):
    specs = {"lib": render_member("lib", build=GATED), "app": render_member("app", "lib")}
    build = build_chain(specs, "--nowait", "--timeout=120")
    daemon.wait_for_gate(build["id"])
    for directory in daemon.list_sandboxes():
        for lock_file in directory.glob("box/**/job/turn"):
            lock_file.unlink()
            lock_file.symlink_to("/missing/turn")
    daemon.open_gate()
    task = daemon.assert_published_once(build["id"])
    assert "==> variant lib: succeeded" not in read_log(task, "builder-live.log")
