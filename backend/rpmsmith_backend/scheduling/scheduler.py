"""Assigns tasks and actions to workers with free slots. The daemon runs the only scheduler."""

import logging
import threading
import time
from collections import Counter
from typing import cast

from sqlalchemy import literal, select, union_all, update
from sqlalchemy.orm import Session

from rpmsmith_backend.projects import action_queue
from rpmsmith_backend.scheduling import eviction, recovery
from rpmsmith_backend.scheduling.pending_queue import PendingQueue
from rpmsmith_backend.scheduling.resource_usage import ENTRY_COLUMNS, ResourceUsage, create_queue_entry
from rpmsmith_backend.states import ACTIVE, State
from rpmsmith_backend.store.database import OUTAGE_ERRORS, Database, describe_cause, get_database_time
from rpmsmith_backend.store.redis_client import JobKind, RedisClient
from rpmsmith_backend.store.tables import Action, Task, Worker
from rpmsmith_backend.system.storage_health import describe_unwritable_directory
from rpmsmith_backend.tasks import lifecycle, usage
from rpmsmith_backend.tasks.stages import STAGES

log = logging.getLogger(__name__)

POLL_INTERVAL = 1.0  # for changes without a notification: a worker's death, or a message lost by Redis
MIN_OFFER_INTERVAL, MAX_OFFER_INTERVAL = 2, 30
MAX_STARTS_PER_STEP = 200

Offer = tuple[JobKind, str, int, int]

MARK_QUEUED = (
    update(Task)
    .where(Task.needs_queueing == True)  # noqa: E712 (uses the index)
    .values(needs_queueing=False)
    .returning(*ENTRY_COLUMNS, Task.state, Task.after)
)
SELECT_PENDING_ACTION = select(Action.id).filter_by(state=State.PENDING).limit(1)
SELECT_UNCLAIMED_ROWS = union_all(
    *(
        select(literal(kind), table.worker_id, table.id, table.token).where(
            table.state.in_(ACTIVE), table.slot.is_(None), table.worker_id.is_not(None)
        )
        for kind, table in (("task", Task), ("action", Action))
    )
)


class Scheduler:
    def __init__(self, database: Database, redis_client: RedisClient) -> None:
        self.database, self.redis_client = database, redis_client
        self.lease_seconds = database.installation.config.workers.lease_seconds
        self.wake = threading.Event()
        self.error: str | None = None
        """Why the last step failed. `/healthz` reports it, since no task starts until a step succeeds."""
        self._pending_queue: PendingQueue | None = None
        self._offered: dict[Offer, tuple[float, float]] = {}  # when each was first sent, and is due again
        self._action_starts: dict[str, int] = {}  # when each owner's last action started
        self._responsive_since = self._last_step = time.monotonic()

    def run(self) -> None:
        while True:
            self.wake.clear()
            try:
                self.run_step()
                self.error = None
            except Exception as error:
                # The entries that the failed transaction popped are still pending, so reload the queue.
                self._pending_queue, self._responsive_since = None, time.monotonic()
                if (cause := describe_cause(error)) != self.error:
                    log.warning("Cannot schedule: %s", cause, exc_info=not isinstance(error, OUTAGE_ERRORS))
                self.error = cause
                time.sleep(POLL_INTERVAL)
            self.wake.wait(POLL_INTERVAL)

    def run_step(self) -> None:
        self._deregister_lost_workers()
        pending_queue = self._pending_queue = self._pending_queue or self._load_pending_queue()
        with self.database.begin_write() as session:
            self._enqueue_new_tasks(session, pending_queue)
            resource_usage = ResourceUsage(session)
            self._resume_orphans(session, resource_usage)
            self._start_actions(session, resource_usage)
            self._start_tasks(session, resource_usage, pending_queue)
            released_build_ids = eviction.release_kept_builders(session, resource_usage, pending_queue)
            session.flush()
            offers = [cast(Offer, tuple(row)) for row in session.execute(SELECT_UNCLAIMED_ROWS)]
        for build_id in released_build_ids:
            self.redis_client.notify_change(f"build {build_id}")  # which also starts the next step
        self._send_offers(offers)

    def _deregister_lost_workers(self) -> None:
        timestamp = time.monotonic()
        if timestamp - self._last_step > self.lease_seconds / 2:
            self._responsive_since = timestamp
        self._last_step = timestamp
        # No worker can send a heartbeat during an outage or a stall, so wait a full lease period after one.
        expire = timestamp - self._responsive_since > self.lease_seconds
        with self.database.begin_read() as session:
            lost_workers = recovery.list_lost_workers(session, expire=expire)
        for worker in lost_workers:
            log.warning(
                "Worker %s on %s has exited or stopped responding; its tasks will be resumed",
                worker.pid,
                worker.host,
            )
            with self.database.begin_write() as session:
                recovery.deregister_worker(session, worker.id, crashed=True)
            self.redis_client.delete_queues(worker.id)

    def predict_order(self, limit: int) -> list[int]:
        """See `PendingQueue.predict_order`. Some of the tasks may no longer be pending."""
        return queue.predict_order(limit) if (queue := self._pending_queue) else []

    def _load_pending_queue(self) -> PendingQueue:
        pending_queue = PendingQueue()
        is_queued = Task.state == State.PENDING, Task.after.is_(None), ~Task.needs_queueing
        with self.database.begin_read() as session:
            for task in session.execute(select(*ENTRY_COLUMNS).where(*is_queued)):
                pending_queue.add_entry(create_queue_entry(task))
        return pending_queue

    def _enqueue_new_tasks(self, session: Session, pending_queue: PendingQueue) -> None:
        for task in session.connection().execute(MARK_QUEUED):
            if task.state is State.PENDING and task.after is None:
                pending_queue.add_entry(create_queue_entry(task))

    def _resume_orphans(self, session: Session, resource_usage: ResourceUsage) -> None:
        if not resource_usage.busy_slots[None]:
            return
        orphans = select(Task).where(Task.state.in_(ACTIVE), Task.worker_id.is_(None)).order_by(Task.id)
        for task in session.scalars(orphans):
            idle_workers = resource_usage.list_idle_workers()
            requirements = create_queue_entry(task).requirements
            pool_workers = [
                each
                for each in resource_usage.workers
                if any(
                    pool["name"] == task.pool and resource_usage.can_serve(pool, requirements)
                    for pool in each.pools
                )
            ]
            if idle_pool_workers := [worker for worker in idle_workers if worker in pool_workers]:
                self._assign_task(task, idle_pool_workers[0], resource_usage)
            elif idle_workers and (not STAGES[task.stage].needs_builder or task.cancel_requested):
                self._assign_task(task, idle_workers[0], resource_usage)
            elif not pool_workers:
                selection = resource_usage.select_worker(requirements, task.owner)
                if selection and get_database_time(session) - (task.orphaned_at or 0) > self.lease_seconds:
                    self._assign_task(task, selection[0], resource_usage, pool=selection[1])

    def _start_tasks(
        self, session: Session, resource_usage: ResourceUsage, pending_queue: PendingQueue
    ) -> None:
        for _ in range(MAX_STARTS_PER_STEP):
            entry = pending_queue.pop_entry(resource_usage.can_start)
            if not entry:
                return
            task, selection = (
                session.get(Task, entry.id),
                resource_usage.select_worker(entry.requirements, entry.owner),
            )
            if task and selection and task.state is State.PENDING:
                lifecycle.change_state(task, State.STARTING)
                lifecycle.enter_stage(task, task.stage)
                task.started_at = time.time()
                self._assign_task(task, selection[0], resource_usage, pool=selection[1])
                resource_usage.count_running_task(entry)
                pending_queue.record_start(entry.owner)
        self.wake.set()

    def _assign_task(
        self, task: Task, worker: Worker, resource_usage: ResourceUsage, pool: str | None = None
    ) -> None:
        task.worker_id, task.token = worker.id, task.token + 1
        resource_usage.busy_slots[worker.id] += 1
        if pool:
            task.pool = pool
            resource_usage.reserve_builder(pool, task.owner)

    def _start_actions(self, session: Session, resource_usage: ResourceUsage) -> None:
        if not session.scalar(SELECT_PENDING_ACTION):
            return
        # Low disk space does not stop actions, since a deletion is its remedy.
        if describe_unwritable_directory(self.database.installation, include_builders=False):
            return
        busy = Counter(session.scalars(select(Action.worker_id).filter_by(state=State.RUNNING)))
        slots = [
            worker for worker in resource_usage.workers for _ in range(worker.action_slots - busy[worker.id])
        ]
        actions = action_queue.list_ready_actions(session, len(slots), self._action_starts) if slots else []
        for worker, action in zip(slots, actions, strict=False):
            action.state, action.worker_id, action.token = State.RUNNING, worker.id, action.token + 1
            self._action_starts[action.owner] = time.monotonic_ns()
            if action.owner:
                usage.record_change(session, action.owner, action.scope)

    def _send_offers(self, offers: list[Offer]) -> None:
        """Enqueue each row that no slot has claimed. That also refills a Redis that has lost its queues.

        The interval doubles, or a busy worker would fall further behind by discarding the duplicates.
        """
        now = time.monotonic()
        self._offered = {offer: self._offered.get(offer, (now, now)) for offer in offers}
        for offer, (first_sent_at, due_at) in self._offered.items():
            if due_at <= now:
                if not self.redis_client.enqueue_job(*offer):
                    self._offered = {}  # Redis may have lost them all
                    return
                interval = min(max(now - first_sent_at, MIN_OFFER_INTERVAL), MAX_OFFER_INTERVAL)
                self._offered[offer] = first_sent_at, now + interval
