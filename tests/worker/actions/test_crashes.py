"""Actions whose worker is killed while they run."""

import os
import shutil
from pathlib import Path

import pytest

from rpmsmith_osutil.locks import lock_directory
from tests.support.clients import install_packages, is_signed, list_locations
from tests.support.daemon import CHROOT, DaemonHarness
from tests.support.polling import wait_until
from tests.support.results_trees import find_repo_file, list_published_directories, publish_builds
from tests.support.specs import render_spec

LAST_CHROOT = "zzz-44-x86_64"  # chroots are processed in alphabetical order
# Kills the calling worker, once, if an argument contains the text in the file `trap`.
FAKE_RM = """#!/bin/sh
if [ -e {trap} ]; then
    case "$*" in *"$(cat {trap})"*) {rm} {trap}; kill -9 $PPID; exit 1;; esac
fi
exec {rm} "$@"
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with DaemonHarness(tmp_path_factory.mktemp("crashes")) as daemon:
        (daemon.dir / "rm").write_text(FAKE_RM.format(trap=daemon.dir / "trap", rm=shutil.which("rm")))
        (daemon.dir / "rm").chmod(0o755)
        daemon.env["PATH"] = f"{daemon.dir}:{os.environ['PATH']}"
        yield daemon.start()


def run_with_kill_before_removal(daemon, name, *command):
    """Run `command`, which must succeed although its worker is killed before it removes `name`."""
    (daemon.dir / "trap").write_text(name)
    daemon.run_cli(*command)
    assert not (daemon.dir / "trap").exists()
    assert daemon.execute_sql("SELECT token, state FROM actions ORDER BY id DESC LIMIT 1") == [
        (2, "succeeded")
    ]
    assert not list(daemon.state.glob("staging/action-*"))


def test_a_fork_is_completed_after_the_whole_daemon_is_killed(daemon, project, tmp_path):
    source, copy = (daemon.state / "results" / name for name in (project, f"{project}-fork"))
    for chroot in (CHROOT, LAST_CHROOT):
        publish_builds(source / chroot, "00000001-hello", "00000002-devonly")
    (copy / LAST_CHROOT).mkdir(parents=True)
    with lock_directory(copy / LAST_CHROOT):
        action = daemon.client.call("POST", f"/projects/{project}/fork", {"destination": f"{project}-fork"})
        wait_until(
            lambda: list_locations(copy / CHROOT) and list(daemon.state.glob("staging/action-*/*/*.rpm"))
        )
        for worker in daemon.list_workers():
            worker.kill()
        daemon.kill()
    assert not list((copy / LAST_CHROOT).iterdir())

    daemon.start()
    assert daemon.client.act("GET", f"/actions/{action['id']}")["result"]["copied"] == 8
    builds = daemon.client.builds(f"{project}-fork")["builds"][::-1]
    assert [(build["package"], len(build["tasks"])) for build in builds] == [("hello", 2), ("devonly", 2)]
    for chroot in (CHROOT, LAST_CHROOT):
        directories = sorted(path.name for path in (copy / chroot).glob("0*"))
        assert (
            list_published_directories(copy / chroot)
            == directories
            == [f"{b['id']:08}-{b['package']}" for b in builds]
        )
    assert is_signed(copy / "pubkey.gpg", *copy.rglob("*.rpm"))
    install_packages(find_repo_file(copy / LAST_CHROOT), tmp_path, "hello", "devonly")
    assert not list(daemon.state.glob("staging/action-*"))


def test_a_build_is_deleted_after_a_kill_between_unlisting_and_removal(daemon, project):
    directory = Path(daemon.wait(build := daemon.submit(render_spec(), project))["result_dir"])
    run_with_kill_before_removal(daemon, directory.name, "delete", build)
    assert not directory.exists()
    assert list_locations(directory.parent) == daemon.client.builds(project)["builds"] == []


def test_a_project_is_deleted_after_a_kill_between_rename_and_removal(daemon, project):
    daemon.build(render_spec(), project)
    run_with_kill_before_removal(daemon, "staging/action-", "project", "delete", project)
    assert not (daemon.state / "results" / project).exists()
    assert daemon.client.builds(project)["builds"] == []
