import itertools

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import text

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.errors import ConfigError
from rpmsmith_backend.scheduling.pending_queue import PendingQueue, QueueEntry, SubqueueKey, TaskRequirements
from rpmsmith_backend.states import FINAL, State, aggregate_states
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Build, Table, Task
from rpmsmith_backend.tasks import lifecycle
from tests.support.services import PostgreSQL

REQUIREMENTS = [TaskRequirements("native", chroot, None, (), False) for chroot in "xy"]
OWNERS, SUBQUEUE_KEYS = list("abc"), [SubqueueKey(name, name) for name in "pq"]
additions = st.tuples(
    st.sampled_from(REQUIREMENTS), st.integers(0, 2), st.sampled_from(OWNERS), st.sampled_from(SUBQUEUE_KEYS)
)
pops = st.frozensets(st.sampled_from(REQUIREMENTS + OWNERS + SUBQUEUE_KEYS), max_size=3)


@given(st.lists(additions | pops, max_size=80))
def test_the_pending_queue_agrees_with_a_search_of_every_task(steps):
    pending_queue, waiting, last_starts, clock = PendingQueue(), [], {}, itertools.count(1)
    for number, step in enumerate([*steps, *len(steps) * [frozenset()]]):
        if isinstance(step, tuple):
            waiting.append(QueueEntry(number, *step))
            pending_queue.add_entry(waiting[-1])
            continue
        entry = pending_queue.pop_entry(lambda *what, held=step: held.isdisjoint(what))
        free = [each for each in waiting if step.isdisjoint((each.requirements, each.owner, each.subqueue))]
        assert (entry in free) if free else (entry is None)
        if entry:
            assert (entry.rank, last_starts.get(entry.owner, 0)) == min(
                (each.rank, last_starts.get(each.owner, 0)) for each in free
            )
            assert entry.id == min(each.id for each in free if each[1:] == entry[1:])
            waiting.remove(entry)
            last_starts[entry.owner] = next(clock)
            pending_queue.record_start(entry.owner)
    assert waiting == []


@given(st.lists(st.sampled_from(State), min_size=1))
def test_a_build_ends_with_its_last_task_and_succeeds_only_without_failures(states):
    assert (aggregate_states(states) in FINAL) == all(state in FINAL for state in states)
    assert (aggregate_states(states) is State.SUCCEEDED) == (
        State.SUCCEEDED in states and {*states} <= {State.SUCCEEDED, State.SKIPPED}
    )


@pytest.mark.parametrize("final", FINAL)
def test_a_final_state_never_changes(final):
    for state in State:
        with pytest.raises(ValueError, match="cannot go from"):
            lifecycle.change_state(Task(state=final, build=Build()), state)


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "sqlite":
        yield Database(Installation(tmp_path, Config()))
    else:
        with PostgreSQL() as server:
            yield Database(Installation(tmp_path, Config(database_url=server.url)))


def test_the_migrations_make_the_schema_that_the_code_uses(database):
    with database.begin_write() as session:
        schema.migrate(session)
        assert schema.is_current(session)
        assert compare_metadata(MigrationContext.configure(session.connection()), Table.metadata) == []
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
        with pytest.raises(ConfigError, match="from a newer release"):
            schema.migrate(session)
