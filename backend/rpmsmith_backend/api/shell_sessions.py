"""The API's end of shell sessions: their registry, and the relay between a WebSocket and a worker."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from fastapi import WebSocket, WebSocketDisconnect
from redis import Redis, RedisError

from rpmsmith_backend.errors import BadRequest, Conflict, NotFound, Unavailable
from rpmsmith_backend.shell_protocol import Frame
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.shell_relay import PeerGoneError, SessionRequest, ShellRelay

ATTACH_TIMEOUT = 30  # seconds in which the client has to connect, and then a worker
CHECK_INTERVAL = 1
MAX_SESSIONS_PER_BUILDER = 8


@dataclass
class PendingSession:
    request: SessionRequest
    task_id: int
    caller: Permissions
    expires_at: float | None = field(default_factory=lambda: time.monotonic() + ATTACH_TIMEOUT)
    """None once a client is attached."""


class ShellSessions:
    def __init__(self) -> None:
        self._sessions: dict[str, PendingSession] = {}
        self._lock = threading.Lock()

    def add(self, session: PendingSession) -> None:
        with self._lock:
            self._delete_expired()
            count = sum(each.task_id == session.task_id for each in self._sessions.values())
            if count >= MAX_SESSIONS_PER_BUILDER:
                raise Conflict(f"the builder already has {count} shell sessions: end one first")
            self._sessions[session.request["id"]] = session

    @contextmanager
    def attach(self, session_id: str, caller: Permissions) -> Iterator[PendingSession]:
        """A session can be attached once, by the caller that opened it."""
        with self._lock:
            self._delete_expired()
            session = self._sessions.get(session_id)
            if not session or session.caller != caller or session.expires_at is None:
                raise NotFound("there is no such shell session: open another")
            session.expires_at = None
        try:
            yield session
        finally:
            with self._lock:
                del self._sessions[session_id]

    def _delete_expired(self) -> None:
        now = time.monotonic()
        self._sessions = {
            key: each for key, each in self._sessions.items() if (each.expires_at or now) >= now
        }


async def relay_session(
    websocket: WebSocket, redis: Redis, request: SessionRequest, check_access: Callable[[], Awaitable[None]]
) -> None:
    """Return after the last frame. `check_access` is called every second, and raises to end the session."""
    relay = ShellRelay(redis, request["id"], "api")
    # Its own threads, since these calls block, and would exhaust those that serve other requests.
    executor = ThreadPoolExecutor(3, "shell")
    run = partial(asyncio.get_running_loop().run_in_executor, executor)

    async def copy_input() -> None:
        while (message := await websocket.receive())["type"] == "websocket.receive":
            frame = message.get("bytes")
            if not frame or frame[0] > Frame.RESIZE or (frame[0] == Frame.RESIZE and len(frame) != 5):
                raise BadRequest("expected a binary frame of the kind INPUT, INPUT_END or RESIZE")
            with suppress(PeerGoneError):  # its last frames may still be queued
                await run(relay.send, frame)
        raise WebSocketDisconnect

    async def copy_output() -> None:
        while True:
            frame = await run(relay.receive)
            if frame[0] == Frame.ERROR:
                await check_access()  # the worker sees a release only as a lost connection
            await websocket.send_bytes(frame)
            if frame[0] in (Frame.EXIT, Frame.ERROR):
                return

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            await run(relay.refresh)
            await check_access()

    tasks: list[asyncio.Task[None]] = []
    try:
        await run(_wait_for_worker, relay, request)
        tasks += (asyncio.create_task(job()) for job in (copy_input, copy_output, keep_alive))
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    except PeerGoneError:
        await check_access()  # a release is the more precise cause
        raise Unavailable("the session's worker has exited; the builder is still kept") from None
    except RedisError as error:
        raise Unavailable(f"the session's connection to Redis failed: {error}") from None
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        executor.shutdown(wait=False)
        await asyncio.to_thread(relay.close)


def _wait_for_worker(relay: ShellRelay, request: SessionRequest) -> None:
    """The request is repeated, since the worker may still be starting."""
    relay.claim()
    deadline, delay = time.monotonic() + ATTACH_TIMEOUT, 0.01
    while not relay.has_peer():
        if time.monotonic() > deadline:
            raise Unavailable(f"no running worker serves pool {request['pool']}")
        relay.refresh()
        relay.publish_request(request)
        time.sleep(delay := min(2 * delay, 0.5))
