"""An exception at any step ends or resumes the task, and the promises hold afterwards."""

import pytest

from rpmsmith_backend.states import Stage
from tests.support.clients import install_packages, list_locations, read_log
from tests.support.fault_injection import ERRORS, configure_faulty_pool, inject_fault
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

pytestmark = pytest.mark.slow

FATAL_STEPS = (
    "acquire",
    "send",
    "start",
    "transfer",
    "key",
    "signature",
    "move",
    "mark",
    "apply",
    "pubkey",
    "details",
)
FATAL_POINTS = [
    f"{position} {step}" for step in (*FATAL_STEPS, *list(Stage)[1:-1]) for position in ("before", "after")
]
FATAL_POINTS.append("before finish")
HARMLESS_POINTS = [
    f"{position} {step}"
    for step in ("claim", "release", "summary", "compress", "end")
    for position in ("before", "after")
]
HARMLESS_POINTS.append("after finish")
EXPECTED_CODES = {
    "eio": {"internal_error", "publish_failed"},
    "bug": {"internal_error"},
}
NEVER_ENDING = 10**6


def assert_worker_continues(daemon, project, workers):
    """The worker has not restarted, and nothing of the task is left."""
    assert daemon.list_workers() == workers
    daemon.wait_for_cleanup()
    wait_until(lambda: daemon.execute_sql("SELECT * FROM leases") == [])
    assert not [*(daemon.state / "results" / project).rglob(".*.part")]


@pytest.mark.parametrize("point", FATAL_POINTS)
def test_an_exception_fails_the_task_and_publishes_nothing(faulty, project, point):
    workers = faulty.list_workers()
    for error in EXPECTED_CODES:
        fault = inject_fault(faulty, f"{error} {point}")
        build_id = faulty.submit(render_spec(), project)
        code = (faulty.wait(build_id)["reason"] or {}).get("code")
        assert code in EXPECTED_CODES[error] and not fault.exists()
        faulty.assert_nothing_published(build_id, code)
    # A write that fails for lack of space is repeated, since the disk has space again.
    fault = inject_fault(faulty, f"enospc {point}")
    faulty.assert_published_once(faulty.submit(render_spec(), project))
    assert not fault.exists()
    assert_worker_continues(faulty, project, workers)


@pytest.mark.parametrize("step", FATAL_STEPS)
def test_a_step_that_always_raises_fails_the_task(faulty, project, step):
    faulty.build(render_spec("first"), project)  # so that there is a repository to unlist from
    inject_fault(faulty, f"bug before {step}", NEVER_ENDING)
    faulty.assert_nothing_published(faulty.submit(render_spec(), project), "internal_error")


@pytest.mark.parametrize("point", HARMLESS_POINTS)
def test_an_exception_in_an_optional_or_repeatable_step_does_not_fail_the_task(
    faulty, project, point, tmp_path
):
    workers = faulty.list_workers()
    for error in ERRORS:
        fault = inject_fault(faulty, f"{error} {point}")
        build_id = faulty.submit(render_spec(error), project)
        task = faulty.wait(build_id)
        assert (task["state"], fault.exists()) == ("succeeded", False), task["reason"]
        assert faulty.list_topics(build_id) == ["build.start", "chroot.start", "build.end"]
    install_packages(task["repo_file"], tmp_path, *ERRORS)
    assert_worker_continues(faulty, project, workers)


@pytest.mark.parametrize("action", ["bug", "kill"])
def test_a_last_step_that_always_fails_does_not_loop(faulty, project, action, tmp_path):
    inject_fault(faulty, f"{action} before compress", NEVER_ENDING)
    task = faulty.build(render_spec(), project)
    assert task["state"] == "succeeded"
    assert "Finished build" in read_log(task)
    install_packages(task["repo_file"], tmp_path, "hello")


def test_a_task_that_always_crashes_after_its_commit_point_is_unlisted(faulty, project):
    inject_fault(faulty, "kill before details", NEVER_ENDING)
    faulty.assert_nothing_published(faulty.submit(render_spec(), project), "worker_crashed")


def test_a_failed_task_does_not_end_before_it_is_unlisted(faulty, project):
    inject_fault(faulty, "eio before details")
    hang_file = inject_fault(faulty, "hang after apply")
    build_id = faulty.submit(render_spec(), project)
    wait_until(lambda: hang_file.read_text() == "hanging")
    unlist_fault = inject_fault(faulty, "bug before apply", NEVER_ENDING)
    hang_file.unlink()
    wait_until(lambda: "Cannot remove the packages" in read_log(faulty.get_task(build_id)))
    assert faulty.get_task(build_id)["state"] == "running"
    unlist_fault.unlink()
    faulty.assert_nothing_published(build_id, "internal_error")


@pytest.mark.parametrize(("error_count", "state"), [(3, "succeeded"), (4, "failed")])
def test_the_last_write_is_retried_before_the_task_fails(faulty, project, error_count, state):
    inject_fault(faulty, "eio before end", error_count)
    task = faulty.build(render_spec(), project)
    assert task["state"] == state
    assert bool(list_locations(task["repo_dir"])) == (state == "succeeded")
    assert ("Build aborted" in read_log(task)) == (state == "failed")


def test_a_listed_task_does_not_end_behind_a_symbolic_link(create_daemon, tmp_path):
    daemon = create_daemon(pools=[configure_faulty_pool()]).start()
    hang_file = inject_fault(daemon, "hang before details")
    build_id = daemon.submit(render_spec())
    wait_until(lambda: hang_file.read_text() == "hanging")
    daemon.stop()
    hang_file.unlink()
    link = daemon.state / "results/acme"
    link.symlink_to(link.rename(tmp_path / "moved"))
    daemon.start()
    wait_until(lambda: "will retry: acme is a symbolic link" in daemon.read_daemon_log())
    assert daemon.get_task(build_id)["state"] == "running"
    link.unlink()
    (tmp_path / "moved").rename(link)
    daemon.assert_nothing_published(build_id, "publish_failed")


def test_an_action_does_not_run_again_while_its_failure_cannot_be_stored(create_daemon):
    daemon = create_daemon().start()
    daemon.build(render_spec())
    daemon.execute_sql(
        "CREATE TRIGGER bug BEFORE UPDATE OF state ON actions WHEN NEW.state IN ('succeeded', 'failed') "
        "BEGIN SELECT RAISE(ABORT, 'a bug'); END"
    )
    daemon.client.call("POST", "/projects/acme/tools/regenerate", {})
    wait_until(lambda: daemon.read_daemon_log().count("_store_outcome in") >= 2)
    daemon.execute_sql("DROP TRIGGER bug")
    wait_until(lambda: daemon.execute_sql("SELECT state FROM actions") == [("failed",)])
    assert daemon.read_daemon_log().count("Starting regenerate") == 1


def test_a_failed_monitor_thread_restarts_the_worker(faulty, project):
    build_id = faulty.submit(render_spec(build=GATED), project)
    faulty.wait_for_gate(build_id)
    inject_fault(faulty, "bug before monitor")
    wait_until(lambda: "Attaching to the build again" in read_log(faulty.get_task(build_id)))
    assert "Thread claim monitor failed" in faulty.read_daemon_log()
    faulty.open_gate()
    faulty.assert_published_once(build_id)


def test_a_restored_task_that_fails_after_it_was_published_is_unlisted(create_daemon, tmp_path):
    config = {"results_dir": str(tmp_path / "results"), "pools": [configure_faulty_pool()]}
    original = create_daemon("original", **config).start()
    original.build(render_spec("first"))  # so that the backup has the key
    build_id = original.submit(render_spec(build=GATED))
    original.wait_for_gate(build_id)
    original.run_cli("backup", tmp_path / "backup.zip")
    original.open_gate()
    original.assert_published_once(build_id)
    original.stop()

    restored = create_daemon("restored", **config)
    restored.run_cli("restore", tmp_path / "backup.zip")
    inject_fault(restored, "eio before pubkey")
    restored.start().assert_nothing_published(build_id, "internal_error")
