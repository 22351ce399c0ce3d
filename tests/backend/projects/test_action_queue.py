"""The order in which actions start. One owner's requests do not block another owner's projects."""

import pytest

from rpmsmith_backend.errors import Forbidden
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import action_queue
from rpmsmith_backend.projects.action_types import CreateKey, Fork
from rpmsmith_backend.states import State
from rpmsmith_backend.store.tables import Action, Worker
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.scheduler import SchedulerHarness
from tests.support.specs import GATED, render_spec


class ActionQueueHarness(SchedulerHarness):
    def __init__(self, directory):
        super().__init__(directory)
        with self.database.begin_write() as session:
            session.get(Worker, "w").action_slots = 2

    def enqueue(self, name, source=None, is_queued_in_source=True):
        project = Project.parse(name)
        arguments = Fork(Project.parse(source), project) if source else CreateKey(project)
        with self.database.begin_write() as session:
            action = action_queue.enqueue_action(session, arguments, project)
            action.is_queued_in_source = is_queued_in_source
            return action.id

    def start_actions(self, *finished_ids):
        """Finish the actions `finished_ids`, and return those that are running after one step."""
        with self.database.begin_write() as session:
            for action_id in finished_ids:
                session.get(Action, action_id).state = State.SUCCEEDED
        self.scheduler.run_step()
        with self.database.begin_read() as session:
            return {action.id for action in session.query(Action).filter_by(state=State.RUNNING)}


@pytest.fixture
def queue(tmp_path):
    queue = ActionQueueHarness(tmp_path)
    yield queue
    queue.database.engine.dispose()


def test_an_owners_fork_keeps_its_position_in_the_source(queue):
    blocker, fork = queue.enqueue("acme/new"), queue.enqueue("acme/new", "acme/old")
    later = queue.enqueue("acme/old")
    assert queue.start_actions() == {blocker}
    assert queue.start_actions(blocker) == {fork}
    assert queue.start_actions(fork) == {later}


def test_another_owners_forks_delay_the_source_only_while_one_runs(queue):
    first, second = (queue.enqueue(name, "acme/tools", False) for name in ("bob/a", "bob/b"))
    assert queue.start_actions() == {first}
    own = queue.enqueue("acme/tools")
    assert queue.start_actions() == {first}
    assert queue.start_actions(first) == {own}
    assert queue.start_actions(own) == {second}


def test_forks_in_opposite_directions_do_not_deadlock(queue):
    first, second = queue.enqueue("bob/a", "acme/a", False), queue.enqueue("acme/a", "bob/a", False)
    assert queue.start_actions() == {first}
    assert queue.start_actions(first) == {second}


def test_owners_take_turns_at_the_action_slots(queue):
    backlog = [queue.enqueue(f"bob/p{index}") for index in range(5)]
    assert queue.start_actions() == set(backlog[:2])
    other = queue.enqueue("acme/tools")
    assert queue.start_actions(backlog[0]) == {backlog[1], other}


def test_a_fork_that_waits_for_its_destination_does_not_block_its_source(tmp_path):
    with HttpDaemonHarness(tmp_path, pools=[{"name": "p", "capacity": 3}]) as daemon:
        bob = daemon.start().create_client(daemon.client.create_token("bob", ["bob"])["secret"])
        deleted_id = daemon.client.wait(daemon.submit(render_spec("deleted")))["id"]
        daemon.build(render_spec(), "bob/busy")
        daemon.wait_for_gate(daemon.submit(render_spec("slow", build=GATED), "bob/busy"))
        bob.call("POST", "/projects/bob/busy/resign")
        fork = bob.call("POST", "/projects/acme/tools/fork", {"destination": "bob/busy"})
        with pytest.raises(Forbidden):
            bob.call("POST", "/projects/bob/busy/fork", {"destination": "acme/tools"})

        daemon.client.delete(deleted_id)
        daemon.client.act("POST", "/projects/acme/tools/resign")
        assert daemon.build(render_spec("kept"))["state"] == "succeeded"
        daemon.open_gate()
        assert bob.call("GET", f"/actions/{fork['id']}", wait=60)["state"] == "succeeded"
