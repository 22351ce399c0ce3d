"""Failures between a frontend and its backend."""

import json
import shutil
import threading

import pytest

from rpmsmith_backend.copr.task_poller import MAX_ENDED_PER_POLL
from tests.backend.copr.builder import POOL
from tests.backend.copr.daemon import open_copr_daemon
from tests.backend.copr.frontend import CANCELED, FAILED, IMPORTING, PENDING, RUNNING, STARTING, SUCCEEDED
from tests.support.clients import list_locations
from tests.support.fault_injection import inject_fault
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

pytestmark = pytest.mark.slow

ONCE = [STARTING, RUNNING, SUCCEEDED]
SUCCESS = r'update/.*"status": 1'


def list_problems(copr):
    return "\n".join(copr.client.overview()["problems"])


@pytest.mark.parametrize(("response", "applied"), [(None, True), (504, True), (None, False)])
def test_a_final_update_whose_response_is_lost_is_applied_once(copr, project, response, applied):
    fault = copr.frontend.fail(SUCCESS, response, times=1, applied=applied)
    build = copr.frontend.submit(render_spec(), project)
    copr.wait_for_end(build.job)
    assert (fault.triggered, build.job.statuses, len(build.job.packages)) == (1, ONCE, 2)


def test_a_source_success_is_not_replayed_after_the_import(copr, project):
    copr.frontend.fail(SUCCESS, None, times=1, applied=True)
    build = copr.frontend.submit(render_spec(), project, imported=False)
    wait_until(lambda: build.source.status == IMPORTING)
    copr.frontend.finish_import(build)
    copr.wait_for_end(build.job)
    copr.wait_for_end(build.source)
    assert (build.source.statuses, build.job.statuses, build.job.status) == (ONCE, ONCE, SUCCEEDED)


def test_an_update_that_was_silently_rolled_back_is_sent_again(copr, project):
    response = {"updated_builds_ids": [len(copr.frontend.builds) + 1], "non_existing_builds_ids": []}
    fault = copr.frontend.fail("pkg_name", json.dumps(response).encode(), times=1)
    build = copr.frontend.submit(render_spec(), project, imported=False)
    copr.wait_for_end(build.source)
    assert (fault.triggered, build.source.statuses, copr.count_starts(build.source)) == (1, ONCE, 1)


def test_a_stale_listing_does_not_start_a_finished_task_again(copr, project):
    with copr.frontend.lock:
        build = copr.frontend.submit(render_spec(), project)
        copr.frontend.fail("pending-jobs", json.dumps(copr.frontend.list_pending_jobs()).encode())
    copr.wait_for_end(build.job)
    copr.wait_for_polls()
    assert (build.job.statuses, copr.find_task(build.job)["state"]) == (ONCE, "succeeded")


def test_a_task_that_the_frontend_queues_again_is_run_again(copr, project):
    build = copr.frontend.submit(render_spec(), project)
    copr.wait_for_end(build.job)
    copr.wait_for_polls()
    copr.frontend.files[f"/tmp/{build.id}/hello.spec"] = render_spec(version="2").encode()
    build.job.status = PENDING
    task = copr.wait_for_end(build.job)
    assert [href.partition("/")[2] for href in list_locations(task["repo_dir"])] == [
        "hello-2-1.noarch.rpm",
        "hello-2-1.src.rpm",
    ]


@pytest.mark.parametrize(
    ("response", "words"),
    [(b'[{"task_id": "1', "invalid JSON"), (b"null", "not a list"), (500, "500"), (None, "cannot reach")],
)
def test_a_bad_listing_withdraws_nothing(copr, project, response, words):
    build = copr.frontend.submit(render_spec(build=GATED), project)
    copr.wait_for_job_gate(build.job)
    copr.frontend.fail("pending-jobs|cancel-requests", response)
    wait_until(lambda: words in list_problems(copr))
    copr.frontend.faults.clear()
    wait_until(lambda: not list_problems(copr))
    copr.open_gate()
    assert copr.wait_for_end(build.job)["state"] == "succeeded"
    assert "Traceback" not in copr.read_daemon_log()


def test_an_older_api_is_not_used(copr, project):
    copr.frontend.api_version = "8"
    try:
        wait_until(lambda: "version 9" in list_problems(copr))
        build = copr.frontend.submit(render_spec(), project)
        copr.wait_for_polls()
        assert not copr.find_task(build.job)
    finally:
        copr.frontend.api_version = "9"
    assert copr.wait_for_end(build.job)["state"] == "succeeded"


def test_bad_entries_do_not_block_the_queue(copr, project):
    good = {"task_id": "900", "build_id": 900, "project_owner": "a", "sandbox": "a/b--c", "chroot": None}
    bad_ids = ["901-../../x-1-y", "0902", "1000000000", "٣", None]
    copr.frontend.extra_jobs = [
        *(None, 7, [], {}),
        *({**good, "task_id": task_id} for task_id in bad_ids),
        {**good, "task_id": "903", "sandbox": None},
        {**good, "task_id": "904", "chroot": 5},
        {**good, "task_id": "905", "tags": 5},
    ]
    build = copr.frontend.submit(render_spec(), project)
    assert copr.wait_for_end(build.job)["state"] == "succeeded"
    assert copr.execute_sql("SELECT id FROM builds WHERE id >= 900") == []
    assert copr.read_daemon_log().count("Ignoring the frontend's job '905'") == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"project_dirname": "../other"}, "not a project name"),
        ({"project_owner": "..", "sandbox": "\0\ud800"}, "not a project name"),
        ({"timeout": "long"}, "timeout"),
    ],
    ids=["folder", "owner", "timeout"],
)
def test_an_unusable_record_fails_its_task_and_writes_nothing(copr, project, fields, words):
    before = set(copr.state.glob("results/*/*"))
    build = copr.frontend.submit(render_spec(), project, **fields)
    assert words in copr.wait_for_end(build.job)["reason"]["message"]
    assert (build.job.statuses, set(copr.state.glob("results/*/*"))) == ([FAILED], before)


def test_a_task_of_a_retired_chroot_fails(copr, project):
    with copr.frontend.lock:
        build = copr.frontend.submit(render_spec(), project)
        build.job.retired = True
    assert "no longer offers" in copr.wait_for_end(build.job)["reason"]["message"]
    assert build.job.statuses == [FAILED]


def test_permanent_errors_end_the_task_but_outages_do_not(create_copr_daemon):
    copr = create_copr_daemon(poll_seconds=0.01).start()
    frontend = copr.frontend
    with frontend.lock:
        unreadable, failing, rejected, rejected_first, unreachable = (
            frontend.submit(render_spec(), f"a/p{n}") for n in range(5)
        )
        frontend.fail(f"get-build-task/{unreadable.job.key}")
        frontend.fail(f'update/.*"{failing.job.key}".*"packages"')
        frontend.fail(f'update/.*"{rejected.job.key}".*"status": 1')
        frontend.fail(f'update/.*"{rejected_first.job.key}".*"status": 1', 400)
        frontend.fail(f'update/.*"{unreachable.job.key}".*"status": 3')
    assert copr.wait_for_end(unreadable.job)["reason"]["code"] == "frontend_failed"
    copr.wait_for_end(failing.job)
    assert (failing.job.status, failing.job.packages) == (SUCCEEDED, [])
    copr.wait_for_end(unreachable.job)
    assert unreachable.job.statuses == [STARTING, SUCCEEDED]
    for build in (rejected, rejected_first):
        wait_until(lambda build=build: f"of {build.job.key} is parked" in list_problems(copr))
    frontend.faults.clear()
    copr.client.resend()
    for build in (rejected, rejected_first):
        copr.wait_for_end(build.job)
        assert (build.job.statuses, copr.count_starts(build.job)) == (ONCE, 1)

    # Reading needs no password, so with a wrong one the queue is still listed.
    running = frontend.submit(render_spec(build=GATED), "a/running")
    copr.wait_for_job_gate(running.job)
    frontend.password, password = "changed", frontend.password
    waiting = frontend.submit(render_spec(), "a/waiting")
    copr.open_gate()
    wait_until(lambda: frontend.count(f'update/.*"{running.job.key}".*"status": 1') > 12)
    wait_until(lambda: frontend.count(f'starting_build/.*"{waiting.job.key}"') > 12)
    assert "check copr.password" in copr.read_daemon_log()
    frontend.password = password
    for build in (running, waiting):
        copr.wait_for_end(build.job)
        assert build.job.statuses == ONCE


@pytest.mark.parametrize("response", [None, 404])
def test_an_outage_loses_nothing(copr, project, response):
    frontend = copr.frontend
    running = frontend.submit(render_spec(build=GATED), project)
    copr.wait_for_job_gate(running.job)
    wait_until(lambda: running.job.status == RUNNING)

    def start_outage(request):
        if request.startswith("POST /backend/starting_build") and not frontend.faults:
            frontend.fail("^GET|update", response, by_proxy=True)

    frontend.before = start_outage
    starting = frontend.submit(render_spec("other"), project)
    copr.wait_for_log(starting.job, "Waiting for the frontend", "backend.log")
    copr.open_gate()
    copr.wait_for_state(running.job, "succeeded")
    wait_until(lambda: frontend.count(f'update/.*"{running.job.key}".*"status": 1'))
    frontend.faults.clear()
    for build in (running, starting):
        copr.wait_for_end(build.job)
        assert (build.job.statuses, copr.count_starts(build.job)) == (ONCE, 1)


def test_a_restart_attaches_to_the_build(copr, project):
    build = copr.frontend.submit(render_spec(build=GATED), project)
    copr.wait_for_job_gate(build.job)
    copr.wait_for_polls()
    copr.kill()
    copr.start().open_gate()
    copr.wait_for_end(build.job)
    copr.assert_published_once(build.id)
    assert (build.job.statuses, copr.count_starts(build.job)) == (ONCE, 1)


def test_an_update_that_is_undelivered_at_a_restart_does_not_look_like_a_new_task(copr, project):
    frontend = copr.frontend
    build = frontend.submit(render_spec(build=GATED), project)
    copr.wait_for_job_gate(build.job)
    wait_until(lambda: build.job.status == RUNNING)
    (adapter,) = copr.list_processes("copr.adapter")
    adapter.suspend()
    copr.open_gate()
    copr.wait_for_state(build.job, "succeeded")
    # The new process's first listing is made before its update, and arrives after it.
    frontend.fail("pending-jobs", json.dumps(frontend.list_pending_jobs()).encode(), times=2)
    frontend.before = lambda text: "pending-jobs" in text and copr.wait_for_end(build.job)
    adapter.kill()
    copr.wait_for_polls(6)
    assert (build.job.statuses, copr.find_task(build.job)["state"]) == (ONCE, "succeeded")


def assert_canceled(copr, build, job):
    wait_until(lambda: not copr.frontend.cancel_requests)
    task = copr.wait_for_end(job)
    assert (job.status, task["state"]) == (CANCELED, "canceled")
    assert bool(job.ended_on) == bool(task["started_at"] and job is not build.source)
    assert copr.list_topics(build.id).count("build.end") == bool(task["started_at"])
    assert not copr.list_sandboxes()
    assert not list(copr.results.glob(f"*/*/*/{build.id:08}*/*.rpm"))


@pytest.mark.parametrize("request_held", ["get-build-task", "starting_build"])
def test_cancel_while_a_task_is_starting(copr, project, request_held):
    copr.frontend.before = lambda text: request_held in text and copr.frontend.cancel(build)
    with copr.frontend.lock:
        build = copr.frontend.submit(render_spec(), project)
    copr.wait_for_end(build.job)
    assert_canceled(copr, build, build.job)
    assert copr.count_starts(build.job) == 0


@pytest.mark.parametrize("imported", [True, False])
def test_cancel_while_building(copr, project, imported):
    text = render_spec(build=GATED) if imported else render_spec(tags="%(exec >&2; echo; " + GATED + ")")
    build = copr.frontend.submit(text, project, imported=imported)
    job = build.job if imported else build.source
    copr.wait_for_job_gate(job)
    copr.frontend.cancel(build)
    assert_canceled(copr, build, job)


def test_cancel_or_deletion_while_waiting(copr, project):
    copr.run_cli("drain")
    canceled, deleted = (copr.frontend.submit(render_spec(), project) for _ in range(2))
    copr.wait_for_state(deleted.job, "pending")
    copr.frontend.cancel(canceled)
    deleted.job.status = CANCELED  # it only leaves the queue
    copr.wait_for_state(deleted.job, "canceled")
    assert_canceled(copr, canceled, canceled.job)
    copr.run_cli("resume")
    assert canceled.job.updates == deleted.job.updates == copr.list_topics(deleted.id) == []


def test_the_end_message_of_a_canceled_task_is_due_only_after_the_acknowledgement(copr, project):
    build = copr.frontend.submit(render_spec(build=GATED), project)
    copr.wait_for_job_gate(build.job)
    fault = copr.frontend.fail("cancel-requests")
    copr.frontend.cancel(build)
    copr.wait_for_state(build.job, "canceled")  # because it has left the queue
    copr.wait_for_polls()
    assert copr.list_deliveries(build.job)[-1] == "waiting"
    lost_response = copr.frontend.fail(f"canceled/{build.job.key}/", None, times=1, applied=True)
    copr.frontend.faults.remove(fault)
    assert_canceled(copr, build, build.job)
    assert lost_response.triggered


def test_many_jobs_that_leave_the_queue_at_once_all_end(create_copr_daemon):
    copr, count = create_copr_daemon(workers={"slots": 0}), MAX_ENDED_PER_POLL + 5
    job = {"project_owner": "a", "sandbox": "a/b--c"}
    copr.frontend.extra_jobs = [{**job, "task_id": str(number + 1)} for number in range(count)]
    copr.start()
    states = "SELECT state, count(*) FROM tasks GROUP BY state"
    wait_until(lambda: copr.execute_sql(states) == [("pending", count)])
    copr.frontend.extra_jobs = []
    wait_until(lambda: copr.execute_sql(states) == [("canceled", count)])
    wait_until(lambda: not copr.client.overview()["unsent_messages"])
    assert not copr.frontend.count("POST")


def test_a_cancel_that_comes_too_late_is_acknowledged_after_the_success(copr, project):
    arrived, canceled = threading.Event(), threading.Event()
    copr.frontend.before = lambda text: '"status": 1' in text and (arrived.set(), canceled.wait(30))
    build = copr.frontend.submit(render_spec(), project)
    assert arrived.wait(60)
    copr.frontend.cancel(build)
    copr.wait_for_polls()
    assert build.job.key in copr.frontend.cancel_requests
    canceled.set()
    wait_until(lambda: not copr.frontend.cancel_requests)
    assert build.job.status == SUCCEEDED


def test_one_bad_cancel_request_blocks_no_other(copr):
    copr.frontend.fail("canceled/800/")
    copr.frontend.cancel_requests += ["../update", "800", "801"]
    wait_until(lambda: copr.frontend.cancel_requests == ["../update", "800"])
    copr.frontend.cancel_requests.clear()


def test_an_operators_cancel_reaches_the_frontend_as_a_failure(copr, project):
    build = copr.frontend.submit(render_spec(build=GATED), project)
    copr.wait_for_job_gate(build.job)
    copr.run_cli("cancel", build.id)
    assert (copr.wait_for_end(build.job)["state"], build.job.status) == ("canceled", FAILED)


def test_the_end_message_follows_the_frontends_update(create_copr_daemon, broker, tmp_path):
    broker.bind_queue("copr-order")
    copr = create_copr_daemon(
        bus={"config": broker.write_config(tmp_path / "bus.toml", "copr-order")}
    ).start()
    fault, topics = copr.frontend.fail(SUCCESS + r'|"builds": \[\]', 503), []

    def list_messages():
        topics.extend(
            topic.removeprefix("copr-order.copr.") for _, topic, _ in broker.drain_queue("copr-order")
        )
        return topics

    build = copr.frontend.submit(render_spec())
    wait_until(lambda: len(list_messages()) >= 2 and fault.triggered > 6)
    assert list_messages() == ["build.start", "chroot.start"]
    copr.frontend.faults.clear()
    wait_until(lambda: "build.end" in list_messages())
    assert build.job.status == SUCCEEDED


def test_source_tasks_go_first_and_background_tasks_last(create_copr_daemon):
    copr = create_copr_daemon(pools=[{**POOL, "capacity": 1}])
    jobs = [
        copr.frontend.submit(render_spec(), background=True).job,
        copr.frontend.submit(render_spec(), background=True, imported=False).source,
        copr.frontend.submit(render_spec()).job,
        copr.frontend.submit(render_spec(), imported=False).source,
    ]
    copr.start()
    for job in jobs:
        copr.wait_for_end(job)
    assert sorted(jobs, key=lambda job: job.updates[0]["started_on"]) == jobs[::-1]


@pytest.mark.parametrize("cause", ["deleted staging", "symbolic link"])
def test_a_source_task_whose_results_cannot_be_stored_fails(tmp_path, cause):
    with open_copr_daemon(tmp_path / "daemon") as copr:
        hang_file = inject_fault(copr.start(), "hang after finish")
        build = copr.frontend.submit(render_spec(), imported=False)
        wait_until(lambda: hang_file.read_text() == "hanging")
        copr.stop()
        if cause == "deleted staging":
            shutil.rmtree(next(copr.state.glob("staging/*-*")))
        else:
            (copr.results / "acme").symlink_to((copr.results / "acme").rename(tmp_path / "moved"))
        hang_file.unlink()
        task = copr.start().wait_for_end(build.source)
        assert (task["reason"]["code"], build.source.status) == ("publish_failed", FAILED)
