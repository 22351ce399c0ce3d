import time
from types import SimpleNamespace

import pytest

from rpmsmith_backend.states import Code, Reason
from tests.support.scheduler import ARM, SchedulerHarness, enqueue_copies
from tests.support.specs import GATED, render_spec


def test_a_new_owner_gets_the_next_builder_ahead_of_3000_others(tmp_path):
    harness = SchedulerHarness(tmp_path)
    enqueue_copies(harness.database, harness.submit("owner0/p"), 3000, owners=1)
    assert harness.run_step() == [1, 2]
    new_owner_build = harness.submit("b/p")
    assert harness.get_task(new_owner_build)["waiting"] == "all builders for fedora-43-x86_64 are busy"
    harness.end(1)
    assert harness.run_step() == [2, new_owner_build]


def test_owners_and_an_owners_projects_are_served_round_robin(tmp_path):
    harness = SchedulerHarness(tmp_path, capacity=1)
    for project in ("a/x", "a/x", "a/x", "a/y", "b/x", "b/x", "c/x"):
        harness.submit(project, ARM if project == "c/x" else "fedora-43-x86_64")
    assert harness.run_all_tasks() == [1, 5, 7, 4, 6, 2, 3]


def test_priority_comes_first_and_background_last(tmp_path):
    harness = SchedulerHarness(tmp_path, capacity=1)
    for options in ({"background": True, "priority": 100}, {"priority": -100}, {}, {"priority": 1}):
        harness.submit(**options)
    assert harness.run_all_tasks() == [4, 3, 2, 1]


@pytest.mark.parametrize(
    ("rule", "held", "free", "why"),
    [
        ({"per_owner": 1}, {"project": "a/q"}, {"project": "b/p"}, "for owner a"),
        ({"per_sandbox": 1}, {"project": "a/p:pr:7"}, {"project": "a/q"}, "in sandbox a/p--a"),
        (
            {"per_arch": {"x86_64": 1}},
            {"project": "b/p", "chroot": "fedora-43-i686"},
            {"chroot": ARM},
            "on x86_64",
        ),
        ({"per_arch_and_owner": {"x86_64": 1}}, {}, {"project": "b/p"}, "on x86_64 for owner a"),
        ({"per_tag": {"big": 1}}, {"project": "b/p", "tags": ["big"]}, {}, "with tag big"),
    ],
)
def test_a_task_over_a_limit_waits_without_blocking_others(tmp_path, rule, held, free, why):
    harness = SchedulerHarness(tmp_path, capacity=9, **rule)
    harness.submit(tags=["big"])
    assert harness.run_step() == [1]
    harness.submit(**held)
    harness.submit(**free)
    assert harness.run_step() == [1, 3]
    assert harness.get_task(2)["waiting"] == f"the limit of 1 at once {why} is reached"
    harness.end(1)
    assert harness.run_step() == [2, 3]


def test_the_total_is_limited_and_a_blocked_owner_never_starts(tmp_path):
    harness = SchedulerHarness(tmp_path, capacity=9, total=2, blocked_owners=("@spam",))
    for project in ("@spam/p", "a/p", "b/p", "c/p"):
        harness.submit(project)
    assert harness.run_step() == [2, 3]
    assert harness.run_all_tasks() == [2, 3, 4]
    assert harness.get_task(1)["waiting"] == "owner @spam is blocked"


def test_a_build_waits_for_another_s_success(tmp_path):
    harness = SchedulerHarness(tmp_path)
    harness.submit()
    harness.submit(after=1)
    assert harness.run_step() == [1]
    assert harness.get_task(2)["waiting"] == "build 1 has to succeed first"
    harness.end(1)
    harness.submit(after=1)
    assert harness.run_step() == [2, 3]


def test_a_failure_ends_the_whole_chain_that_waited_for_it(tmp_path):
    harness = SchedulerHarness(tmp_path)
    last = harness.submit()
    for _ in range(50):
        last = harness.submit(after=last)
    harness.run_step()
    harness.end(1, Reason(Code.BUILD_FAILED, "no"))
    late = harness.submit(after=1)
    assert harness.run_step() == []
    assert [harness.get_task(build)["reason"]["code"] for build in (2, last, late)] == 3 * [
        "dependency_failed"
    ]


def test_a_task_that_was_canceled_in_the_queue_never_starts(tmp_path):
    harness = SchedulerHarness(tmp_path, capacity=1)
    for _ in range(3):
        harness.submit()
    harness.run_step()
    harness.cancel(2)
    assert harness.run_all_tasks() == [1, 3]
    assert harness.get_task(2)["state"] == "canceled"


def test_drain_lets_running_builds_end_and_starts_nothing(create_daemon):
    daemon = create_daemon().start()
    running = daemon.submit(render_spec(build=GATED))
    daemon.wait_for_gate(running)
    daemon.run_cli("drain")
    queued = daemon.submit(render_spec("queued"))
    daemon.open_gate()
    daemon.run_cli("drain", "--wait")
    assert (daemon.get_task(running)["state"], daemon.get_task(queued)["state"]) == ("succeeded", "pending")
    assert "the queue is draining" in daemon.run_cli("status").stdout
    daemon.run_cli("resume")
    assert [build["state"] for build in daemon.run_json("status", "--wait")["builds"]] == [
        "succeeded",
        "succeeded",
    ]


def test_an_unclaimed_task_is_offered_at_growing_intervals_and_at_once_after_an_outage(tmp_path, monkeypatch):
    harness, offered_at, is_available = SchedulerHarness(tmp_path), [], True
    harness.submit()
    harness.scheduler.redis_client.enqueue_job = lambda *_: is_available and not offered_at.append(now)
    monkeypatch.setattr(
        "rpmsmith_backend.scheduling.scheduler.time", SimpleNamespace(monotonic=lambda: now, time=time.time)
    )
    for now in range(100):
        is_available = now != 92
        harness.scheduler.run_step()
    assert offered_at == [0, 2, 4, 8, 16, 32, 62, 93, 95, 97]
