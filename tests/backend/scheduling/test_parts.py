"""A part that is interrupted does not disturb its build."""

from unittest.mock import Mock

import pytest
from sqlalchemy import select

from rpmsmith_backend.builds import parts
from rpmsmith_backend.request import Variant
from rpmsmith_backend.states import State
from rpmsmith_backend.store.tables import Build, Task
from rpmsmith_cli.restore import reconcile_database
from rpmsmith_createrepo.repository import MARKER
from rpmsmith_worker.recipes.dispatcher import JobState
from rpmsmith_worker.recipes.parallel_variants import ParallelVariants
from tests.support.scheduler import SchedulerHarness

PART_ID = -1


@pytest.fixture
def harness(tmp_path):
    """Build 1 and its part are starting."""
    harness = SchedulerHarness(tmp_path)
    harness.submit()
    harness.run_step()
    with harness.database.begin_write() as session:
        parts.create_parts(session, session.get(Build, 1).tasks[0], 1)
    assert harness.run_step() == [PART_ID, 1]
    return harness


def test_a_restored_part_does_not_take_over_the_packages_of_its_published_build(harness):
    with harness.database.begin_write() as session:
        result_dir = harness.database.installation.layout.get_result_dir(session.get(Build, 1).tasks[0])
        result_dir.mkdir(parents=True)
        (result_dir / MARKER).touch()
        reconcile_database(session)
        rows = session.execute(select(Task.build_id, Task.state, Task.is_committed).order_by(Task.id)).all()
    assert rows == [(1, State.RUNNING, True), (PART_ID, State.CANCELED, False)]


def test_a_build_takes_over_the_variants_of_a_part_that_no_worker_resumes(harness, tmp_path):
    def write(change):
        with harness.database.begin_write() as session:
            change(session, session.get(Build, 1).tasks[0])

    with harness.database.begin_write() as session:
        task, part = session.scalars(select(Task).order_by(Task.id))
        part.worker_id, part.orphaned_at = None, 1
    context, store = Mock(task=task), Mock(directory=tmp_path, variants_dir=tmp_path)
    context.services.database, context.claim.write, store.list_names = harness.database, write, list
    dispatcher = ParallelVariants(context, {"a": Variant("a.spec")}, store, Mock())
    dispatcher.load_state(Mock(), set())
    (tmp_path / "assignments/a").symlink_to(str(part.id))
    poll = Mock(side_effect=[None, TimeoutError])
    assert dispatcher.select_variants(JobState(set(), 1), poll) == ["a"]
    with harness.database.begin_read() as session:
        assert session.get(Task, part.id).cancel_requested
