"""Pruning native projects, and the rule that selects superseded RPMs."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import select

from rpmsmith_backend.projects import prune_schedule
from rpmsmith_backend.projects.action_types import DeleteBuilds, DeletePruned, Prune, Regenerate, Resign
from rpmsmith_backend.states import State
from rpmsmith_backend.store.tables import Action
from rpmsmith_createrepo.repository import PackageEntry
from rpmsmith_createrepo.rpm_scanner import PRUNED_LIST
from rpmsmith_worker.actions.superseded import list_superseded
from rpmsmith_worker.results.disk_repository import DiskRepository
from rpmsmith_worker.results.signed_copies import SWITCH_TIME_FILE
from tests.support.clients import install_packages, list_locations, run_dnf
from tests.support.daemon import CHROOT
from tests.support.polling import wait_until
from tests.support.results_trees import (
    create_result_dir,
    find_repo_file,
    list_published_directories,
    set_age,
    take_snapshot,
    write_repodata,
)
from tests.support.specs import GATED, render_spec
from tests.worker.actions.action_harness import DEVEL_ONLY, NEW, OLD, PROJECT

PRUNE = Prune(PROJECT, days=14, dry_run=False)
ASCENDING_VERSIONS = [("0", "1~rc1"), ("0", "1"), ("0", "1^git"), ("0", "1.9"), ("0", "1.10"), ("1", "0.1")]


def create_entries(directory, names, level, build_time, arch="noarch"):
    epoch, version = ASCENDING_VERSIONS[level]
    source = f"src-{version}-1.src.rpm"
    return [
        PackageEntry(f"{directory}/{source}", "src", epoch, version, "1", "src", build_time, "", False)
    ] + [
        PackageEntry(f"{directory}/{name}.rpm", name, epoch, version, "1", arch, build_time, source, False)
        for name in names
    ]


@given(
    st.lists(
        st.tuples(
            st.sets(st.sampled_from("abc"), min_size=1),
            st.integers(0, len(ASCENDING_VERSIONS) - 1),
            st.integers(0, 9),
            st.sampled_from(["noarch", "x86_64"]),
        )
    )
)
def test_only_the_highest_versions_and_recent_builds_are_kept_with_their_sources(builds):
    packages = [package for number, each in enumerate(builds) for package in create_entries(number, *each)]
    removed = list_superseded(packages, lambda package: package.build_time <= 5)
    kept = [package for package in packages if package.href not in removed]

    def get_level(package):
        return ASCENDING_VERSIONS.index((package.epoch, package.version))

    for kind in {(package.name, package.arch) for package in packages if package.source_rpm}:
        before, after = (
            [each for each in group if (each.name, each.arch) == kind] for group in (packages, kept)
        )
        assert max(map(get_level, after)) == max(map(get_level, before))
        old = [each for each in after if each.build_time <= 5]
        assert [get_level(each) for each in old] in ([], [max(map(get_level, before))])
    assert all(package.build_time <= 5 for package in packages if package.href in removed)
    sources = {package.href for package in kept if not package.source_rpm}
    assert sources == {f"{Path(each.href).parent}/{each.source_rpm}" for each in kept if each.source_rpm}
    assert list_superseded(kept, lambda package: package.build_time <= 5) == []


def expire_grace_period(chroot_dir):
    for path in chroot_dir.glob(f"*/{PRUNED_LIST}"):
        set_age(path, days=1)


@pytest.mark.usefixtures("grace_period")
@pytest.mark.parametrize("is_changing_key", [False, True])
def test_dnf_installs_with_the_repodata_from_before_a_prune(harness, tmp_path, is_changing_key):
    def run_action(arguments):
        assert (action := harness.run(arguments)).state is State.SUCCEEDED, action.error

    repo_file, old_dir = find_repo_file(harness.chroot_dir), harness.chroot_dir / OLD
    if is_changing_key:  # the client gets the locations of the signed copies, whose grace period is over
        run_action(Resign(PROJECT, rotate=True))
        set_age(harness.chroot_dir / SWITCH_TIME_FILE, days=1)
    assert run_dnf(repo_file, tmp_path, "makecache").returncode == 0
    run_action(PRUNE)
    run_action(Resign(PROJECT, rotate=False, is_resumed=True))
    run_action(Regenerate([PROJECT], None, devel=False, appstream=False))
    run_action(Prune(PROJECT, days=0, dry_run=False))
    run_action(DeletePruned(PROJECT))
    assert list_published_directories(harness.chroot_dir) == [NEW, DEVEL_ONLY]
    process = run_dnf(repo_file, tmp_path, "install", "hello-1", refresh=False)
    assert process.returncode == 0, process.stderr

    expire_grace_period(harness.chroot_dir)
    run_action(DeletePruned(PROJECT))
    assert not [*old_dir.glob("*.rpm"), *old_dir.glob(PRUNED_LIST)]


@pytest.mark.usefixtures("grace_period")
def test_rpms_that_a_failed_prune_left_listed_are_not_deleted(harness, monkeypatch):
    before = harness.verify_repositories()
    monkeypatch.setattr(DiskRepository, "unlist", lambda *_: 1 / 0)
    assert harness.run(PRUNE).state is State.FAILED
    expire_grace_period(harness.chroot_dir)
    assert harness.run(DeletePruned(PROJECT)).state is State.SUCCEEDED
    assert harness.verify_repositories() == before
    assert not (harness.chroot_dir / OLD / PRUNED_LIST).exists()


@pytest.mark.usefixtures("grace_period")
def test_a_listed_source_rpm_without_binaries_has_the_grace_period_too(harness):
    (binary,), (source,) = (
        list(harness.chroot_dir.glob(f"{OLD}/*.{arch}.rpm")) for arch in ("noarch", "src")
    )
    DiskRepository(harness.tree, PROJECT, CHROOT).unlist([f"{OLD}/{binary.name}"])
    binary.unlink()
    for _ in range(2):
        assert harness.run(Prune(PROJECT, days=0, dry_run=False)).state is State.SUCCEEDED
    assert list_published_directories(harness.chroot_dir) == [NEW]
    assert source.exists()


@pytest.mark.usefixtures("grace_period")
def test_a_deletion_has_no_grace_period_even_after_a_prune(harness):
    assert harness.run(PRUNE).state is State.SUCCEEDED
    assert harness.run(DeleteBuilds({PROJECT: {CHROOT: [OLD, NEW]}}, [])).state is State.SUCCEEDED
    assert not [*harness.chroot_dir.rglob(OLD), *harness.chroot_dir.rglob(NEW)]


def test_a_deletion_is_enqueued_once_when_the_grace_period_is_over(harness, grace_period, monkeypatch):
    def list_pending_actions(elapsed):
        with monkeypatch.context() as patch:
            patch.setattr(prune_schedule, "time", SimpleNamespace(time=lambda: pruned_at + elapsed))
            prune_schedule.enqueue_due_deletions(harness.database)
        query = select(Action.id).filter_by(kind=DeletePruned.kind, state=State.PENDING)
        return harness.database.read_with_retry(lambda session: session.scalars(query).all())

    assert harness.run(PRUNE).state is State.SUCCEEDED
    pruned_at = time.time()
    assert list_pending_actions(1) == []
    (action_id,) = list_pending_actions(grace_period + 1)
    assert list_pending_actions(10 * grace_period) == [action_id]
    expire_grace_period(harness.chroot_dir)
    assert harness.run_row(action_id).state is State.SUCCEEDED
    assert not list(harness.chroot_dir.glob(f"{OLD}/*.rpm"))
    assert list_pending_actions(20 * grace_period) == []


@pytest.mark.slow
def test_the_next_daemon_deletes_pruned_rpms_after_a_kill(create_daemon):
    daemon = create_daemon()
    chroot_dir = daemon.state / "results" / str(PROJECT) / CHROOT
    old = create_result_dir(chroot_dir, OLD, days_old=30)
    write_repodata(chroot_dir, old + create_result_dir(chroot_dir, NEW, "2"))
    daemon.start().run_cli("prune", "--days=14")
    daemon.kill()
    assert all((chroot_dir / href).exists() for href in old)

    daemon.configure(signing={"grace_period": 0})
    daemon.execute_sql("UPDATE facts SET value = '1' WHERE name LIKE 'pruned%'")
    daemon.start()
    wait_until(lambda: not daemon.execute_sql("SELECT * FROM facts WHERE name LIKE 'pruned%'"))
    assert {path.parent.name for path in chroot_dir.glob("*/*.rpm")} == {NEW}


def test_a_dry_run_changes_nothing_and_lists_what_pruning_removes(daemon, project):
    chroot_dir = daemon.state / "results" / project / CHROOT
    old = create_result_dir(chroot_dir, "00000001-hello", "1.9", days_old=30)
    kept = create_result_dir(chroot_dir, "00000002-hello", "1.10", days_old=30)
    kept += create_result_dir(chroot_dir, "00000003-hello", "1", days_old=2)
    write_repodata(chroot_dir, old + kept)
    for directory, days in (("00000004-failed", 30), ("00000005-failed", 2), ("not-a-build", 30)):
        (chroot_dir / directory).mkdir()
        (chroot_dir / directory / ("build.info" if "failed" in directory else "notes")).touch()
        set_age(chroot_dir / directory, days)
    set_age(chroot_dir / "00000002-hello", 30)
    before, command = take_snapshot(chroot_dir.parent), ["prune", "-p", project, "--days", 14]
    expected = [f"{project}/{CHROOT}/{path}" for path in (*old, "00000004-failed")]

    assert daemon.run_json(*command, "--dry-run") == {"dry_run": True, "removed": expected}
    assert take_snapshot(chroot_dir.parent) == before
    assert daemon.run_cli(*command).stdout == "".join(f"Removed {path}\n" for path in expected)
    assert list_locations(chroot_dir) == kept
    expire_grace_period(chroot_dir)
    assert daemon.run_cli(*command).stdout == "Nothing to prune\n"
    assert not any((daemon.state / "results" / path).exists() for path in expected)
    assert len((chroot_dir / "00000001-hello/prune.log").read_text().splitlines()) == 2
    set_age(chroot_dir / "00000001-hello", 15)
    assert daemon.run_json(*command)["removed"] == [f"{project}/{CHROOT}/00000001-hello"]


def test_pruning_updates_the_rows_and_skips_unfinished_and_devel_builds(daemon, project, tmp_path):
    shadowed, newest = (daemon.submit(render_spec(content=content), project) for content in "AB")
    failed = daemon.submit(render_spec(build="exit 1"), project)
    devel_only = daemon.build(render_spec(version="2"), project, devel=True)
    (repo_dir,) = {Path(daemon.wait(each)["repo_dir"]) for each in (shadowed, newest, failed)}
    daemon.wait_for_gate(running := daemon.submit(render_spec("slow", build=GATED), project))

    daemon.run_cli("prune", "-p", project, "--days=0")
    assert daemon.get_task(shadowed)["packages"] == []
    assert len(daemon.get_task(newest)["packages"]) == 2
    expire_grace_period(repo_dir)
    for _ in range(2):  # the first run deletes the RPMs, and the second their directory
        daemon.run_cli("prune", "-p", project, "--days=0")
    assert [each["id"] for each in daemon.client.builds(project)["builds"]] == [running, running - 1, newest]
    assert list_published_directories(repo_dir / "devel") == [Path(devel_only["result_dir"]).name]
    daemon.open_gate()
    daemon.assert_published_once(running)
    assert (
        install_packages(find_repo_file(repo_dir), tmp_path, "hello") / "opt/hello/content"
    ).read_text() == "B\n"


@pytest.mark.slow
def test_the_daily_round_prunes_every_project_but_only_once_it_is_configured(create_daemon):
    daemon = create_daemon()
    failed = [
        daemon.state / "results" / name / CHROOT / "00000001-x" for name in ("a/a", "a/a:pr:1", "a/b", "b/a")
    ]
    for directory in failed:
        directory.mkdir(parents=True)
        (directory / "build.info").touch()
        set_age(directory, 30)
    (failed[2].parent / "devel").symlink_to(failed[0].parent)  # so that pruning a/b fails

    def run_daily_actions():
        daemon.stop()
        daemon.execute_sql("UPDATE facts SET value = '1' WHERE name = 'daily actions'")
        daemon.execute_sql("DELETE FROM actions")
        daemon.start()
        wait_until(lambda: daemon.execute_sql("SELECT * FROM actions"))
        wait_until(
            lambda: not daemon.execute_sql("SELECT * FROM actions WHERE state IN ('pending', 'running')")
        )

    daemon.start()
    assert "--days" in daemon.run_cli("prune", status=2).stderr
    run_daily_actions()
    assert daemon.execute_sql("SELECT kind, state FROM actions") == [("extend_keys", "succeeded")]
    daemon.configure(prune={"days": 14})
    run_daily_actions()
    assert [directory.exists() for directory in failed] == [False, False, True, False]
    assert "a/b: " in daemon.run_cli("prune", status=1).stderr
