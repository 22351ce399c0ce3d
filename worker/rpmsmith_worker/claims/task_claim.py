"""The writes that a slot makes to the task that it holds."""

from functools import partial

from sqlalchemy.orm import Session

from rpmsmith_backend.responses import VariantSummary
from rpmsmith_backend.scheduling import recovery
from rpmsmith_backend.states import CANCELED, Reason, Stage
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_backend.store.tables import Lease, Task
from rpmsmith_backend.tasks import lifecycle
from rpmsmith_worker.claims.claim import Change, Claim
from rpmsmith_worker.errors import TaskEnded


class TaskClaim(Claim[Task]):
    def __init__(self, database: Database, redis_client: RedisClient, task_id: int, slot: str) -> None:
        super().__init__(database, Task, task_id, slot)
        self._redis_client = redis_client

    def enter_stage(self, stage: Stage, change: Change[Task] | None = None) -> None:
        """Apply `change` and enter `stage` in one transaction, or raise TaskEnded if a cancel came first.

        That transaction decides the race between a cancel and the commit point.
        """

        def apply_change(session: Session, task: Task) -> None:
            if change:
                change(session, task)
            if task.cancel_requested and not (stage is Stage.FINISH and task.reason):
                raise TaskEnded(CANCELED.code, CANCELED.message)
            if stage is Stage.BUILD:
                lifecycle.record_builder(session, task)
            lifecycle.enter_stage(task, stage)

        previous_state = self.row.state
        self.write(apply_change)
        if self.row.state is not previous_state:
            self._notify_progress()

    def mark_running(self) -> None:
        self.write(lifecycle.mark_running)
        self._notify_progress()

    def fail(self, reason: Reason) -> None:
        """Store `reason` and enter the last stage."""

        def store_reason(_: Session, task: Task) -> None:
            task.reason = reason

        self.enter_stage(Stage.FINISH, store_reason)

    def finish(self) -> None:
        """Store the final state and its messages, which ends the claim."""
        self.write(lambda session, task: lifecycle.finish_task(session, task, task.reason))
        self._redis_client.notify_change(f"build {self.row.build_id}")

    def find_lease(self) -> Lease | None:
        return self._database.read_with_retry(partial(lifecycle.find_lease, task=self.row))

    def attach_lease(self, lease: Lease) -> None:
        def store_lease(session: Session, task: Task) -> None:
            session.merge(lease)
            task.attempt = task.attempt or 1

        self.write(store_lease)

    def detach_lease(self) -> None:
        self.write(lifecycle.detach_lease)

    def leave_pool(self) -> None:
        """Stop counting towards the pool's capacity."""

        def clear_pool(_: Session, task: Task) -> None:
            task.pool = None

        self.write(clear_pool)
        self._redis_client.notify_change()

    def set_summary(self, summary: list[VariantSummary], *, reset_crash_score: bool = False) -> None:
        def store_summary(_: Session, task: Task) -> None:
            task.summary, task.crash_score = summary, 0 if reset_crash_score else task.crash_score

        self.write(store_summary)

    def set_outage(self, outage: str | None) -> None:
        def store_outage(_: Session, task: Task) -> None:
            task.outage = outage

        self.write(store_outage)
        self._notify_progress()

    def set_staging(self, directory_name: str) -> None:
        def store_staging(_: Session, task: Task) -> None:
            task.staging = directory_name

        self.write(store_staging)

    def record_crash(self) -> None:
        def count_crash(_: Session, task: Task) -> None:
            task.crashes, task.crash_score = crash_count, recovery.ISOLATION_THRESHOLD

        crash_count = self.row.crashes + 1
        self.write(count_crash)

    def _notify_progress(self) -> None:
        self._redis_client.notify_progress(f"build {self.row.build_id}")
