"""The steps of the daily pruning, ending in any order."""

import random

import pytest
from sqlalchemy import select

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config, Prune
from rpmsmith_backend.projects import action_queue
from rpmsmith_backend.projects.action_types import PruneRound, load_arguments
from rpmsmith_backend.states import UNFINISHED, State
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Action, ProjectRow
from rpmsmith_worker.actions.prune_round import _end_step

WORKER_COUNT, NAMES = 3, [f"p{index}" for index in range(8)]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    config = Config(prune=Prune(days=1, workers=WORKER_COUNT))
    database = Database(Installation(tmp_path_factory.mktemp("round"), config))
    with database.begin_write() as session:
        schema.migrate(session)
        session.add_all(ProjectRow(owner="a", name=name) for name in NAMES)
    yield database
    database.engine.dispose()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["error", "crashes", None])
def test_each_project_is_pruned_once_and_only_a_round_without_a_failure_completes(database, seed, fault):
    """The rounds share a database, as those of consecutive days do."""
    generator, scopes, completions = random.Random(seed), [], []
    faulty_scope = f"a/{generator.choice(NAMES)}"
    with database.begin_write() as session:
        action_queue.enqueue_action(session, PruneRound(), None)
        while steps := session.scalars(select(Action).where(Action.state.in_(UNFINISHED))).all():
            assert sum("has_ended" not in step.result for step in steps) <= WORKER_COUNT
            step = generator.choice(steps)
            is_faulty = bool(fault) and step.scope == faulty_scope
            if "has_ended" not in step.result:
                scopes.append(step.scope)
            if is_faulty and fault == "crashes":
                step.state = State.FAILED
                continue
            _end_step(load_arguments(step.kind, step.arguments), is_faulty, session, step)
            if generator.random() < 0.5:  # otherwise it is repeated, as after a crash
                step.state = State.FAILED if is_faulty else State.SUCCEEDED
                completions += [len(scopes)] * step.result["completes_round"]
    assert sorted(scopes[1:]) == [f"a/{name}" for name in NAMES]
    assert completions == ([] if fault else [len(scopes)])
