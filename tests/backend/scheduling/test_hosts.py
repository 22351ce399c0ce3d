"""Scheduling around hosts that are disabled or down."""

import pytest

from rpmsmith_backend.scheduling import hosts, recovery
from rpmsmith_backend.store.hosts import mark_down, mark_up
from rpmsmith_backend.store.tables import Lease, Worker
from tests.support.scheduler import SchedulerHarness


@pytest.fixture
def harness(tmp_path):
    harness = SchedulerHarness(tmp_path)
    with harness.database.begin_write() as session:
        session.get(Worker, "w").pool_hosts = {"daemon": ["one", "two"]}
    yield harness
    harness.database.engine.dispose()


def test_a_task_on_a_disabled_host_takes_no_capacity_from_the_others(harness):
    first = harness.submit()
    assert harness.run_step() == [first]
    with harness.database.begin_write() as session:
        session.add(
            Lease(id="a", task_id=1, pool="daemon", handle={"host": "one", "owner": "a"}, changed_at=0)
        )
        hosts.set_disabled(session, "one", True)
    second, third = harness.submit(), harness.submit()
    assert harness.run_step() == [first, second]
    harness.end(first)
    assert harness.run_step() == [second]
    assert harness.get_task(third)["waiting"].endswith("are busy or disabled")
    with harness.database.begin_write() as session:
        hosts.set_disabled(session, "one", False)
    assert harness.run_step() == [second, third]


def test_a_task_tries_a_down_host_only_if_there_is_no_other(harness):
    with harness.database.begin_write() as session:
        mark_down(session, "one")
    first, second = harness.submit("a/p"), harness.submit("b/p")
    assert harness.run_step() == [first]
    with harness.database.begin_write() as session:
        mark_down(session, "two")
    assert harness.run_step() == [first, second]


def test_a_lost_worker_host_is_listed_as_down_until_it_returns_or_is_disabled(harness):
    with harness.database.begin_write() as session:
        pool = {**session.get(Worker, "w").pools[0], "name": "local@lost"}

        def lose_host():
            worker = Worker(id="x", host="lost", pid=1, slots=1, action_slots=0, pools=[pool], heartbeat_at=0)
            session.add(worker)
            session.flush()
            recovery.deregister_worker(session, "x", crashed=True)

        def list_down_hosts():
            return [
                (each["host"], each["pool"]) for each in hosts.list_builders(session) if each["down_since"]
            ]

        for resolve in (mark_up, lambda *arguments: hosts.set_disabled(*arguments, True)):
            lose_host()
            assert list_down_hosts() == [("lost", "local")]
            resolve(session, "lost")
            assert list_down_hosts() == []
