"""A part is an internal task that builds some of another task's variants, on a builder that would be idle."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.builds.internal_builds import reserve_internal_id
from rpmsmith_backend.scheduling.resource_usage import ResourceUsage, create_queue_entry
from rpmsmith_backend.states import Origin, State
from rpmsmith_backend.store.database import get_database_time, get_installation
from rpmsmith_backend.store.tables import Build, Task
from rpmsmith_backend.tasks import lifecycle

RANK = 10_000  # after every background build
COPIED_COLUMNS = ("chroot", "arch", "directory_name", "timeout", "devel", "owner", "scope", "sandbox", "tags")


def create_parts(session: Session, task: Task, max_count: int) -> None:
    machine_count = ResourceUsage(session).count_machines(create_queue_entry(task))
    parts = [_create_part(session, task) for _ in range(min(max_count, machine_count - 1))]
    session.add_all(part.build for part in parts)
    session.flush()
    task.record = task.record | {"part_ids": [part.id for part in parts]}


def has_waiting_task(session: Session, part: Task) -> bool:
    """Whether a build may be waiting for the part's builder."""
    query = (
        select(Task.id).filter_by(state=State.PENDING, arch=part.arch, after=None).where(Task.build_id >= 0)
    )
    return session.scalar(query.limit(1)) is not None


def list_abandoned_parts(session: Session, task: Task) -> list[Task]:
    """Return the parts that no worker has resumed, perhaps since `task` has the only slot or builder left."""
    oldest = get_database_time(session) - get_installation(session).config.workers.lease_seconds
    return [
        part
        for part in lifecycle.list_unfinished_parts(session, task)
        if part.orphaned_at and part.orphaned_at < oldest and not (part.worker_id or part.cancel_requested)
    ]


def cancel_abandoned_parts(session: Session, task: Task) -> None:
    for part in list_abandoned_parts(session, task):
        lifecycle.cancel_task(session, part)


def _create_part(session: Session, task: Task) -> Task:
    parent = task.build
    build = Build(
        id=reserve_internal_id(session),
        project=parent.project,
        request=parent.request,
        upload=parent.upload,
        submitted_at=parent.submitted_at,
    )
    record = task.record | {"parent_task_id": task.id, "release_build_id": task.release_build_id}
    record.pop("reused_task_id", None)
    record.pop("scratch", None)
    columns = {name: getattr(task, name) for name in COPIED_COLUMNS}
    return Task(
        build=build, key=f"{task.key}-part{build.id}", record=record, origin=Origin.PART, rank=RANK, **columns
    )
