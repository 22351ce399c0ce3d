"""What request handlers share: the database, and change notifications."""

import asyncio
import pathlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Protocol

from fastapi import Depends, Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.api.audit_draft import CURRENT_DRAFT
from rpmsmith_backend.api.change_poller import ChangePoller, read_file_versions
from rpmsmith_backend.api.shell_sessions import ShellSessions
from rpmsmith_backend.responses import ReloadResult
from rpmsmith_backend.scheduling.scheduler import Scheduler
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.redis_client import PROGRESS_PREFIX, RedisClient
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.store.upload_quota import UploadQuota

FILE_POLL_INTERVAL, DATABASE_POLL_INTERVAL = 0.1, 1

RowId = Annotated[int, Path(ge=0, le=2**62)]
Offset = Annotated[int, Query(ge=0, le=2**62)]
BeforeId = Annotated[int | None, Query(ge=0, le=2**62, description="A page's `next_before`")]
Search = Annotated[
    str, Query(max_length=200, pattern="^[^\\x00]*$", description="A part of the name, in any letter case")
]
WaitSeconds = Annotated[float, Query(ge=0, le=60, description="Seconds to wait for a final state")]


class Reloader(Protocol):
    has_failed: bool

    def reload(self) -> ReloadResult: ...


class Context:
    def __init__(
        self, database: Database, redis_client: RedisClient, scheduler: Scheduler, reloader: Reloader
    ) -> None:
        self.database, self.installation, self.redis_client = database, database.installation, redis_client
        self.is_closing = False
        self.token_cache: dict[str, tuple[Permissions, float]] = {}  # by secret, with the time of expiry
        self.startup_error: Exception | None = None  # the outage that has prevented the migration so far
        self.changed_at, self.projects_scanned_at = time.monotonic(), 0.0
        self.scheduler, self.reloader, self.upload_quota = scheduler, reloader, UploadQuota(database)
        self.shell_sessions = ShellSessions()
        self._subscribers: dict[asyncio.Event, str | None] = {}
        self._file_poller = ChangePoller(read_file_versions, FILE_POLL_INTERVAL)
        self._build_poller = ChangePoller(self._read_task_states, DATABASE_POLL_INTERVAL)

    def start(self) -> None:
        loop = self._loop = asyncio.get_running_loop()

        def handle_notification(subject: str) -> None:
            if not subject.startswith(PROGRESS_PREFIX):
                self.scheduler.wake.set()
            if subject := subject.removeprefix(PROGRESS_PREFIX):
                self.changed_at = time.monotonic()
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(self._notify_subscribers, subject)

        self.redis_client.subscribe(handle_notification)

    def close(self) -> None:
        self.is_closing = True
        self._wake_subscribers()

    def clear_token_cache(self) -> None:
        """Also wake the waiting requests, which verify their tokens. Any thread may call this."""
        self.token_cache = {}
        self._loop.call_soon_threadsafe(self._wake_subscribers)

    def _wake_subscribers(self) -> None:
        for event in self._subscribers:
            event.set()

    @contextmanager
    def begin_change(self, subject: str = "queue") -> Iterator[Session]:
        """A write transaction that wakes the scheduler and notifies `subject` after its commit.

        It includes the request's entry in the audit log.
        """
        draft = CURRENT_DRAFT.get()
        with self.database.begin_write() as session:
            yield session
            if draft:
                draft.store(session)
        if draft:
            draft.is_stored = True
        self.scheduler.wake.set()
        self.redis_client.notify_progress(subject)

    async def read[T](self, query: Callable[[Session], T]) -> T:
        def run_query() -> T:
            with self.database.begin_read() as session:
                return query(session)

        return await run_in_threadpool(run_query)

    @contextmanager
    def subscribe(self, subject: str | None = "") -> Iterator[asyncio.Event]:
        """Yield an event that each notification for `subject` sets. "" matches any subject, and None none."""
        event = asyncio.Event()
        self._subscribers[event] = subject
        try:
            yield event
        finally:
            del self._subscribers[event]

    @contextmanager
    def watch_file(self, path: pathlib.Path) -> Iterator[asyncio.Event]:
        """Yield an event that is set when `path` grows, is replaced, appears or disappears."""
        with self.subscribe(None) as event, self._file_poller.subscribe(str(path), event):
            yield event

    @contextmanager
    def watch_build(self, build_id: int) -> Iterator[asyncio.Event]:
        """Yield an event that is set when a task of the build changes state, even if Redis is down."""
        with self.subscribe(f"build {build_id}") as event, self._build_poller.subscribe(build_id, event):
            yield event

    async def poll_until[T](
        self, subject: str, query: Callable[[Session], T], is_done: Callable[[T], bool], timeout: float
    ) -> T:
        """Return the result of `query` once it satisfies `is_done`, or after `timeout` seconds."""
        with self.subscribe(subject) as event:
            return await self._repeat_query(query, is_done, timeout, event, DATABASE_POLL_INTERVAL)

    async def wait_for_build[T](self, build_id: int, query: Callable[[Session], T], timeout: float) -> T:
        """Like `poll_until`, for a `query` that becomes true with a state change of the build."""
        with self.watch_build(build_id) as event:
            return await self._repeat_query(query, bool, timeout, event, timeout)

    async def _repeat_query[T](
        self,
        query: Callable[[Session], T],
        is_done: Callable[[T], bool],
        timeout: float,
        event: asyncio.Event,
        interval: float,
    ) -> T:
        deadline = time.monotonic() + timeout
        while not is_done(result := await self.read(query)):
            remaining_time = deadline - time.monotonic()
            if remaining_time <= 0 or self.is_closing:
                break
            await wait_for_events(event, timeout=min(remaining_time, interval))
        return result

    def _read_task_states(self, build_ids: list[int]) -> dict[int, list[object]]:
        query = select(Task.build_id, Task.state).where(Task.build_id.in_(build_ids)).order_by(Task.id)
        states: dict[int, list[object]] = {}
        if build_ids:
            with self.database.begin_read() as session:
                for build_id, state in session.execute(query):
                    states.setdefault(build_id, []).append(state)
        return states

    def _notify_subscribers(self, subject: str) -> None:
        for event, expected_subject in self._subscribers.items():
            if expected_subject in ("", subject):
                event.set()


async def wait_for_events(*events: asyncio.Event, timeout: float | None = None) -> list[asyncio.Event]:
    """Wait until one of `events` is set, or for `timeout` seconds. Clear and return those that are set."""
    waiters = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waiters, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for waiter in waiters:
            waiter.cancel()
    set_events = [event for event in events if event.is_set()]
    for event in set_events:
        event.clear()
    return set_events


async def _get_context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


SharedContext = Annotated[Context, Depends(_get_context)]
