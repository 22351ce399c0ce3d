"""Sharing a results tree: with what copr-backend left there, and with native builds."""

import shutil
import subprocess
from pathlib import Path

import pytest

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.projects.ownership import FIRST_NATIVE_ID
from rpmsmith_backend.store.tables import Build
from tests.backend.copr.builder import POOL
from tests.backend.copr.frontend import CHROOT, FAILED, RUNNING, SUCCEEDED
from tests.support.clients import is_signed, list_locations
from tests.support.daemon import ROOT, DaemonHarness
from tests.support.scheduler import SchedulerHarness
from tests.support.specs import render_spec


def create_copr_build(directory, name):
    """As copr-backend leaves one."""
    directory.mkdir(parents=True)
    (directory / f"{name}.spec").write_text(render_spec(name))
    macros = [f"-D_topdir {directory}/work", f"-D_rpmdir {directory}", "-D_build_name_fmt %%{NAME}.rpm"]
    subprocess.run(["rpmbuild", "-bb", *macros, directory / f"{name}.spec"], check=True, capture_output=True)
    shutil.rmtree(directory / "work")
    for file in ("build.info", "backend.log", "success"):
        (directory / file).write_text("by copr-backend")


def index(chroot_dir, href):
    """As copr-backend adds a build."""
    (pkglist := chroot_dir / ".copr-createrepo-pkglist").write_text(href)
    update = ["--update", "--skip-stat", "--recycle-pkglist"] * (chroot_dir / "repodata").exists()
    command = ["createrepo_c", chroot_dir, "--no-database", *update, "--pkglist", pkglist]
    subprocess.run(command, check=True, capture_output=True)


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_build_joins_what_copr_backend_published(copr, project):
    chroot_dir = copr.results / project / CHROOT
    create_copr_build(chroot_dir / "00007001-old", "old")
    create_copr_build(chroot_dir / "00007002-failed", "failed")
    index(chroot_dir, "00007001-old/old.rpm")
    first = copr.frontend.submit(render_spec("first"), project)
    copr.wait_for_end(first.job)
    directories = {"00007001-old", f"{first.id:08}-first"}
    assert {Path(href).parent.name for href in list_locations(chroot_dir)} == directories

    # Return to copr-backend, and migrate again.
    documented_command = (ROOT / "docs/copr.md").read_text().split("## Going back")[1].split("```")[1]
    copr.run_cli("repo", "--devel", chroot_dir)
    subprocess.run(documented_command.removeprefix("sh"), shell=True, cwd=copr.results / project, check=True)
    assert not [path for path in chroot_dir.rglob("*") if path.is_symlink()]
    create_copr_build(chroot_dir / "00007003-meanwhile", "meanwhile")
    index(chroot_dir, "00007003-meanwhile/meanwhile.rpm")
    second = copr.frontend.submit(render_spec("second"), project)
    copr.wait_for_end(second.job)
    directories |= {"00007003-meanwhile", f"{second.id:08}-second"}
    assert {Path(href).parent.name for href in list_locations(chroot_dir)} == directories


def test_a_task_that_copr_backend_left_half_done_restarts_without_its_partial_results(
    copr, project, tmp_path
):
    with copr.frontend.lock:
        build = copr.frontend.submit(render_spec(), project)
        build.job.status = RUNNING
        directory = copr.results / project / CHROOT / f"{build.id:08}-hello"
        create_copr_build(directory, "leftover")
        index(directory.parent, f"{directory.name}/leftover.rpm")
        (directory / "prev_build_backup").symlink_to(tmp_path)  # from its builder
    copr.wait_for_end(build.job)
    assert not list(tmp_path.iterdir())
    copr.assert_published_once(build.id)
    assert not list(directory.glob("leftover*"))
    assert sorted(path.name for path in (directory / "prev_build_backup").iterdir()) == [
        "backend.log",
        "build.info",
    ]


@pytest.mark.parametrize("suffix", ["", ":pr:7"])
@pytest.mark.slow
def test_a_project_with_a_foreign_key_never_gets_a_new_one(copr, project, tmp_path, suffix):
    project_dir, elsewhere = copr.results / project, DaemonHarness(tmp_path)
    create_copr_build(project_dir / CHROOT / "00007001-old", "old")
    index(project_dir / CHROOT, "00007001-old/old.rpm")
    elsewhere.run_cli("sign", "-p", project, project_dir / CHROOT / "00007001-old/old.rpm")
    (project_dir / "pubkey.gpg").write_text(elsewhere.run_cli("key", "export", "-p", project).stdout)
    before = read_tree(project_dir)

    build = copr.frontend.submit(render_spec(), project + suffix)
    reason = copr.wait_for_end(build.job)["reason"]
    assert (build.job.status, reason["code"], copr.count_starts(build.job)) == (FAILED, "signing_failed", 0)
    assert "pubkey.gpg" in reason["message"]
    assert before.items() <= read_tree(project_dir).items()
    assert project not in copr.run_cli("key", "list").stdout


def test_native_ids_do_not_collide_with_a_frontend_that_is_no_longer_configured(tmp_path):
    harness = SchedulerHarness(tmp_path)
    with harness.database.begin_write() as session:
        session.add(Build(id=50, project="acme/tools", request={}, submitted_at=0))
    assert [harness.submit("acme/tools") for _ in range(2)] == [FIRST_NATIVE_ID, FIRST_NATIVE_ID + 1]


@pytest.mark.slow
def test_native_builds_and_the_frontends_never_collide(create_copr_daemon):
    copr = create_copr_daemon(pools=[POOL, {"name": "local"}]).start()
    frontend_build = copr.frontend.submit(render_spec(), "acme/theirs")
    own_locations = copr.submit(render_spec(), "acme/ours")
    assert own_locations >= FIRST_NATIVE_ID
    task = copr.assert_published_once(own_locations)
    copr.wait_for_end(frontend_build.job)
    assert frontend_build.job.status == SUCCEEDED
    assert is_signed(copr.results / "acme/theirs/pubkey.gpg", *copr.results.glob("acme/theirs/*/*/*.rpm"))
    assert not copr.frontend.count(str(own_locations))

    (copr.results / "acme/older").mkdir()
    for project in ("acme/theirs", "acme/theirs:pr:1", "acme/older"):
        with pytest.raises(Conflict, match="project of the Copr frontend"):
            copr.submit(render_spec(), project)
    before = read_tree(Path(task["repo_dir"]).parent)
    for project in ("acme/ours", "acme/ours:pr:1"):
        colliding_build = copr.frontend.submit(render_spec(), project)
        assert "native project" in copr.wait_for_end(colliding_build.job)["reason"]["message"]
        assert colliding_build.job.statuses == [FAILED]
    assert read_tree(Path(task["repo_dir"]).parent) == before
