"""Interrupting a running task that was canceled, has timed out, or was assigned to another slot."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial

from sqlalchemy import select

from rpmsmith_backend.states import CANCELED, Code
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.tasks.stages import STAGES
from rpmsmith_osutil.threads import start_thread
from rpmsmith_worker.errors import ClaimLost, TaskEnded

POLL_INTERVAL = 0.5
OUTAGE_GRACE_PERIOD = 30  # seconds that a task gets after `check` has blocked it


@dataclass
class _Timeout:
    deadline: float
    error: Exception


class CancellationToken:
    """Every long wait of a task goes through its token, so that it can be interrupted.

    If the claim was last verified more than `max_claim_age` seconds ago, as after a freeze or a database
    outage, `check` blocks until it has been verified again.
    """

    def __init__(self, max_claim_age: float = float("inf")) -> None:
        self.verified_at = time.monotonic()
        self.last_paused_at = 0.0
        """When `pause_stage_timeout` last ended, or infinity until it does."""
        self._max_claim_age = max_claim_age
        self._error: Exception | None = None
        self._timeout: _Timeout | None = None
        self._interrupted = threading.Event()
        self._callbacks: set[Callable[[], object]] = set()

    @property
    def error(self) -> Exception | None:
        return self._error

    def interrupt(self, error: Exception) -> None:
        self._error = error
        self._interrupted.set()
        for callback in self._callbacks.copy():
            callback()

    def check(self) -> None:
        """Raise the error that `interrupt` was given, if any."""
        while not self._error and time.monotonic() - self.verified_at > self._max_claim_age:
            self._interrupted.wait(POLL_INTERVAL)
        if self._error:
            raise self._error

    def sleep(self, seconds: float) -> None:
        self._interrupted.wait(seconds)
        self.check()

    @contextmanager
    def call_on_interrupt(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the block, an interruption calls `callback`, which must unblock the task's thread."""
        self._callbacks.add(callback)
        try:
            self.check()
            yield
        finally:
            self._callbacks.discard(callback)

    @contextmanager
    def interrupt_after(self, seconds: float, error: Exception) -> Iterator[None]:
        """Have the ClaimMonitor interrupt with `error` if the block takes more than `seconds`."""
        self._timeout = _Timeout(time.monotonic() + seconds, error)
        try:
            yield
        finally:
            self._timeout = None

    @contextmanager
    def pause_stage_timeout(self) -> Iterator[None]:
        """limits.stage_timeout does not apply within the block, and starts again after it."""
        is_nested, self.last_paused_at = self.last_paused_at == math.inf, math.inf
        try:
            yield
        finally:
            self.last_paused_at = math.inf if is_nested else time.monotonic()

    def enforce_timeout(self) -> None:
        if (timeout := self._timeout) and not self._error:
            now = time.monotonic()
            if now - self.verified_at > self._max_claim_age:
                timeout.deadline = max(timeout.deadline, now + OUTAGE_GRACE_PERIOD)
            elif now > timeout.deadline:
                self.interrupt(timeout.error)

    def run[T](self, function: Callable[[], T]) -> T:
        """Call `function`, which cannot be unblocked, in a thread that an interruption abandons."""
        future, wakeup = Future[T](), threading.Event()

        def call_function() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            wakeup.set()

        with self.call_on_interrupt(wakeup.set):
            start_thread("cancelable call", partial(copy_context().run, call_function))  # with the log labels
            wakeup.wait()
        self.check()
        return future.result()


class ClaimMonitor:
    """Polls all tasks of a process in one query for a lost claim, a cancel and the timeouts."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._tasks_by_slot: dict[str, tuple[int, CancellationToken]] = {}
        # By slot and `Task.stage_started_at`: the monotonic time at which that stage was first seen.
        self._stage_start_times: dict[tuple[str, float], float] = {}
        start_thread("claim monitor", self._poll_forever)

    @contextmanager
    def monitor_task(self, task_id: int, slot: str) -> Iterator[CancellationToken]:
        cancellation = CancellationToken(self._database.installation.config.workers.lease_seconds / 2)
        self._tasks_by_slot[slot] = task_id, cancellation
        try:
            yield cancellation
        finally:
            del self._tasks_by_slot[slot]

    def _poll_forever(self) -> None:
        while True:
            time.sleep(POLL_INTERVAL)
            if tasks_by_slot := self._tasks_by_slot.copy():
                self._poll_claims(tasks_by_slot)

    def _poll_claims(self, tasks_by_slot: dict[str, tuple[int, CancellationToken]]) -> None:
        queried_at = time.monotonic()
        query = select(Task.slot, Task.cancel_requested, Task.stage, Task.stage_started_at)
        query = query.where(Task.id.in_(task_id for task_id, _ in tasks_by_slot.values()))
        rows = self._database.read_with_retry(
            lambda session: {row.slot: row for row in session.execute(query)}
        )
        timeout = self._database.installation.config.limits.stage_timeout
        stages = [(slot, task.stage_started_at) for slot, task in rows.items()]
        self._stage_start_times = {stage: self._stage_start_times.get(stage, queried_at) for stage in stages}
        for slot, (_, cancellation) in tasks_by_slot.items():
            if not (task := rows.get(slot)):
                cancellation.interrupt(ClaimLost())
            elif task.cancel_requested:
                cancellation.interrupt(TaskEnded(CANCELED.code, CANCELED.message))
            elif (
                STAGES[task.stage].has_stage_timeout
                and queried_at - self._stage_start_times[slot, task.stage_started_at] > timeout
                and queried_at - cancellation.last_paused_at > timeout
            ):
                message = f"The {task.stage} stage took more than {timeout:g} seconds (limits.stage_timeout)"
                cancellation.interrupt(TaskEnded(Code.STALLED, message))
            else:
                cancellation.enforce_timeout()
                cancellation.verified_at = queried_at
