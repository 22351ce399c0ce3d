"""How evaluations and parts are scheduled, who reads them, and when their rows are deleted."""

import pytest
from sqlalchemy import select

from rpmsmith_backend.builds import evaluations, internal_builds, parts
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.store.permissions import LOCAL, Permissions
from rpmsmith_backend.store.tables import Build
from tests.support.scheduler import X86, SchedulerHarness


def submit_evaluation(harness):
    with harness.database.begin_write() as session:
        request = BuildRequest("a/p", 32 * "1", [Variant("a.spec")], [X86])
        return evaluations.submit_evaluation(session, request, LOCAL).id


def delete_all_expired(harness, monkeypatch):
    """Return the ids of the remaining builds."""
    monkeypatch.setattr(internal_builds, "RETENTION", -1)
    with harness.database.begin_write() as session:
        internal_builds.delete_expired_builds(session)
        return sorted(session.scalars(select(Build.id)))


def test_evaluations_get_one_builder_beyond_the_capacity(tmp_path, monkeypatch):
    harness = SchedulerHarness(tmp_path, capacity=1, per_owner=1)
    build_id, queued_id = harness.submit(), harness.submit()
    assert harness.run_step() == [build_id]
    first_id, second_id, _ = (submit_evaluation(harness) for _ in range(3))
    assert harness.run_step() == [first_id, build_id]
    harness.end(first_id)
    assert harness.run_step() == [second_id, build_id]
    assert delete_all_expired(harness, monkeypatch) == [second_id, build_id, queued_id]


def test_a_part_starts_after_every_build_and_is_kept_until_its_own_has_ended(tmp_path, monkeypatch):
    harness = SchedulerHarness(tmp_path, capacity=3)
    build_id = harness.submit()
    harness.run_step()
    with harness.database.begin_write() as session:
        parts.create_parts(session, session.get(Build, build_id).tasks[0], max_count=5)
    background_id = harness.submit("b/p", background=True)
    assert harness.run_step() == [-1, build_id, background_id]
    harness.end(-1)
    assert delete_all_expired(harness, monkeypatch) == [-2, -1, build_id, background_id]
    for each in (build_id, background_id):
        harness.end(each)
    assert delete_all_expired(harness, monkeypatch) == [build_id, background_id]


@pytest.mark.parametrize(
    "reader",
    [
        Permissions(("a",), "other"),
        Permissions(("a",), "ci", is_read_only=True),  # it has the name of a revoked token
        Permissions(("b",), "ci"),
        Permissions(None, "admin"),
        LOCAL,
    ],
)
def test_only_its_submitter_reads_an_evaluation(tmp_path, reader):
    submitter = Permissions(("a",), "ci")
    with SchedulerHarness(tmp_path).database.begin_write() as session:
        request = BuildRequest("a/p", 32 * "0", [Variant("a.spec")], [X86])
        build = evaluations.submit_evaluation(session, request, submitter)
        assert evaluations.get_evaluation(session, -build.id, submitter) is build
        with pytest.raises(NotFound):
            evaluations.get_evaluation(session, -build.id, reader)
