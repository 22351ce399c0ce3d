"""Converts rows to the API's responses."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.orm import Session, selectinload

from rpmsmith_backend.builds.filters import BuildFilter, select_builds
from rpmsmith_backend.layout import BUILDER_LOG
from rpmsmith_backend.responses import BuildInfo, BuildPage, Overview, ReasonInfo, TaskBuilder, TaskInfo
from rpmsmith_backend.scheduling import hosts
from rpmsmith_backend.scheduling.resource_usage import ResourceUsage, create_queue_entry
from rpmsmith_backend.states import ACTIVE, UNFINISHED, Reason, Stage, State
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.tables import IS_LISTED, Action, Build, Delivery, Message, Table, Task
from rpmsmith_backend.tasks import deliveries, kept_builders, lifecycle
from rpmsmith_backend.tasks.outbox import BUS, FRONTEND

MAX_OUTAGE_COUNT = 5  # in the overview
WITH_DETAILS = (selectinload(Build.tasks).lazyload(Task.build), selectinload(Build.label_rows))


class Views:
    """Every listing omits the projects that `reader` cannot read."""

    def __init__(self, session: Session, reader: Permissions) -> None:
        self.session, self.installation, self.reader = session, get_installation(session), reader

    @cached_property
    def resource_usage(self) -> ResourceUsage:
        return ResourceUsage(self.session)

    def describe_build(self, build: Build, only: Task | None = None) -> BuildInfo:
        tasks = [only] if only else build.tasks
        return BuildInfo(
            id=build.id,
            project=build.project,
            package=build.package,
            version=build.version,
            submitter=build.submitter,
            token=build.token_name,
            labels=build.labels,
            devel=any(task.devel for task in tasks),
            scratch=any(task.record.get("scratch") for task in tasks),
            retry_of=build.retry_of,
            published=[task.chroot for task in tasks if task.state is State.SUCCEEDED and task.is_committed],
            state=build.state,
            submitted_at=build.submitted_at,
            tasks=[self._describe_task(task) for task in tasks],
        )

    def list_builds(self, build_filter: BuildFilter, limit: int, before: int | None = None) -> BuildPage:
        """Newest first."""
        query = select_builds(self.session, build_filter, before).options(*WITH_DETAILS)
        query = query.where(self.reader.filter_readable(Build.scope)).limit(limit + 1)
        rows = self.session.scalars(query).all()
        return BuildPage(
            builds=[self.describe_build(build) for build in rows[:limit]],
            next_before=rows[limit - 1].id if len(rows) > limit else None,
        )

    def describe_tasks(self, tasks: Iterable[Task]) -> list[BuildInfo]:
        """Describe each as a build with that one task."""
        return [self.describe_build(task.build, only=task) for task in tasks]

    def get_overview(self) -> Overview:
        session, resource_usage = self.session, self.resource_usage
        oldest = (
            select(Build.submitted_at)
            .join(Task)
            .where(Task.state == State.PENDING, IS_LISTED)
            .order_by(Task.id)
        )
        # They are subtracted, so that counting a long queue reads only an index.
        internal_counts = Counter(session.scalars(select(Task.state).where(Task.build_id < 0)))
        # One query for each destination, so that each is one index lookup.
        unsent = select(Message.created_at).filter_by(delivery=Delivery.WAITING).order_by(Message.id).limit(1)
        unsent_since = (session.scalar(unsent.filter_by(destination=each)) for each in (BUS, FRONTEND))
        parked = select(Message).filter_by(delivery=Delivery.PARKED).order_by(Message.id.desc()).limit(10)
        parked = parked.where(self.reader.filter_readable(Message.scope))
        storage_problems = [(self.installation.config.host_name, resource_usage.storage_problem)]
        storage_problems += [(worker.host, worker.paused) for worker in resource_usage.workers]
        problems = [f"{host}: {problem}" for host, problem in storage_problems if problem]
        problems += [
            f"{row.topic} of {row.task_key} is parked: {row.error}" for row in session.scalars(parked)
        ]
        problems += [
            f"host {builder['host']} is down; `rpmsmith builders` shows the cause"
            for builder in hosts.list_builders(session)
            if builder["health"] == "down" and not builder["disabled"]
        ]
        problems += self._list_outages()
        problems += [
            f"broker {name} does not confirm messages; `rpmsmith doctor` shows the cause"
            for name in deliveries.list_failing_brokers(session)
        ]
        problems += resource_usage.origin_errors.values()
        problems += [] if resource_usage.workers else ["no worker is running"]
        return Overview(
            draining=resource_usage.draining,
            tasks={
                state.value: self.count_rows(Task, state=state) - internal_counts[state]
                for state in UNFINISHED
            },
            oldest_pending_at=session.scalar(oldest.limit(1)),
            pools=[
                {**pool, "busy": resource_usage.busy_builders[name]}
                for name, pool in resource_usage.pools.items()
            ],
            workers=len(resource_usage.workers),
            slots=sum(worker.slots for worker in resource_usage.workers),
            unsent_messages=self.count_rows(Message, delivery=Delivery.WAITING),
            oldest_unsent_at=min(filter(None, unsent_since), default=None),
            problems=list(dict.fromkeys(problems)),
        )

    def count_rows(self, table: type[Table], **columns: object) -> int:
        return self.session.scalar(select(func.count()).select_from(table).filter_by(**columns)) or 0

    def _list_outages(self) -> list[str]:
        queries = (
            select(table.outage)
            .where(table.state.in_(states), table.outage.is_not(None))
            .where(self.reader.filter_readable(table.scope))
            .distinct()
            .limit(MAX_OUTAGE_COUNT)
            for table, states in ((Task, ACTIVE), (Action, UNFINISHED))
        )
        return [
            f"work is waiting, since {outage}" for query in queries for outage in self.session.scalars(query)
        ]

    def _describe_task(self, task: Task) -> TaskInfo:
        result_dir = self.installation.layout.get_result_dir(task)
        repo_file = self.installation.layout.get_repo_file(task.project, task.chroot, devel=task.devel)
        reason = None if task.state in UNFINISHED else task.reason
        kept_lease = kept_builders.find_kept_lease(self.session, task)
        return TaskInfo(
            chroot=task.chroot,
            state=task.state,
            stage=task.stage if task.state in ACTIVE else None,
            waiting=self.get_waiting_reason(task),
            reason=describe_reason(reason) if reason else None,
            attempts=task.attempt,
            builder=_describe_builder(task),
            kept_until=kept_lease.kept_until if kept_lease else None,
            log_idle_seconds=_get_log_idle_time(task, result_dir),
            started_at=task.started_at,
            ended_at=task.ended_at,
            result_dir=str(result_dir),
            result_url=self.installation.get_url(result_dir),
            repo_dir=str(result_dir.parent),
            repo_file=str(repo_file),
            repo_url=self.installation.get_url(repo_file.parent) + "/",
            repo_file_url=self.installation.get_url(repo_file),
            packages=task.packages if task.state is State.SUCCEEDED else [],
            uninstallable=task.record.get("uninstallable") if task.state is State.SUCCEEDED else None,
            stages=lifecycle.get_stage_durations(task, time.time()),
            summary=task.summary,
        )

    def get_waiting_reason(self, task: Task) -> str | None:
        if task.state in ACTIVE and not task.worker_id:
            return "its worker has exited, and another will resume it"
        if task.state is not State.PENDING:
            return task.outage
        if task.after is not None:
            return f"build {task.after} has to succeed first"
        return self.resource_usage.get_blocking_reason(create_queue_entry(task)) or "it is about to start"


def _describe_builder(task: Task) -> TaskBuilder | None:
    if task.stage is Stage.ALLOCATE or not (task.builder_pool and task.builder_host and task.builder_address):
        return None
    return TaskBuilder(pool=task.builder_pool, host=task.builder_host, address=task.builder_address)


def _get_log_idle_time(task: Task, result_dir: Path) -> float | None:
    if task.stage is Stage.BUILD:
        with suppress(OSError):
            return round(max(0, time.time() - (result_dir / BUILDER_LOG).stat().st_mtime), 3)
    return None


def describe_reason(reason: Reason) -> ReasonInfo:
    return ReasonInfo(code=reason.code, blame=reason.code.blame, message=reason.message)
