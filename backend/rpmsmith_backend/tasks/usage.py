"""Each project's disk space and builder time, as running totals, so that a request reads no history."""

from sqlalchemy import ColumnElement, exists, func, insert, null, select
from sqlalchemy.orm import Session

from rpmsmith_backend.responses import UsageGroup, UsageInfo
from rpmsmith_backend.states import Stage
from rpmsmith_backend.store.tables import ProjectRow, ProjectUsage, Task

BUILDER_STAGES = (Stage.BUILD, Stage.DOWNLOAD)  # `allocate` includes the wait for a builder


def record_change(session: Session, owner: str, project: str) -> ProjectUsage:
    """Request a new measurement of the files of `project`, which is OWNER/NAME without a suffix."""
    if not (row := session.get(ProjectUsage, project)):
        row = ProjectUsage(project=project, owner=owner, task_count=0, builder_seconds=0, change_count=0)
        session.add(row)
    row.change_count += 1
    return row


def record_ended_task(session: Session, task: Task) -> None:
    if task.started_at is not None:
        row = record_change(session, task.owner, task.scope)
        row.task_count += not task.is_internal
        row.builder_seconds += sum(task.stages.get(stage, 0) for stage in BUILDER_STAGES)


def insert_missing_rows(session: Session) -> None:
    """Add the projects that were imported from the results tree, so that they are measured too."""
    name = ProjectRow.owner + "/" + ProjectRow.name
    missing = select(name, ProjectRow.owner).where(~exists().where(ProjectUsage.project == name))
    session.connection().execute(insert(ProjectUsage).from_select(["project", "owner"], missing))


def list_usage(session: Session, by: UsageGroup, condition: ColumnElement[bool]) -> list[UsageInfo]:
    """Return the totals of the projects that meet `condition`, ordered by name."""
    keys = (ProjectUsage.owner, ProjectUsage.project) if by == "project" else (ProjectUsage.owner,)
    query = select(
        ProjectUsage.owner,
        ProjectUsage.project if by == "project" else null(),
        func.sum(ProjectUsage.disk_bytes),
        func.sum(ProjectUsage.builder_seconds),
        func.sum(ProjectUsage.task_count),
        (func.max(ProjectUsage.change_count) > 0) | (func.min(ProjectUsage.measured_at) == 0),
    ).where((ProjectUsage.disk_bytes > 0) | (ProjectUsage.task_count > 0) | (ProjectUsage.measured_at == 0))
    query = query.where(condition)
    return [
        UsageInfo(
            owner=owner,
            project=project,
            disk_bytes=int(disk_bytes),
            builder_seconds=round(seconds, 3),
            tasks=int(task_count),
            measuring=bool(is_measuring),
        )
        for owner, project, disk_bytes, seconds, task_count, is_measuring in session.execute(
            query.group_by(*keys).order_by(*keys)
        )
    ]
