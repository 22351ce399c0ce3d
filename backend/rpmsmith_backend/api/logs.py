"""Logs as streams that can be followed, and resumed from an offset."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy.orm import Session

from rpmsmith_backend.api.authentication import OPERATOR_ONLY, Reader, identify_caller, identify_reader
from rpmsmith_backend.api.context import Context, Offset, RowId, SharedContext, wait_for_events
from rpmsmith_backend.api.results import NO_SCRIPT_HEADERS
from rpmsmith_backend.api.streaming import read_chunks
from rpmsmith_backend.builds import submission
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.layout import BACKEND_LOG, BUILDER_LOG
from rpmsmith_backend.names import Project
from rpmsmith_backend.responses import LogLevel, LogPage
from rpmsmith_backend.states import FINAL
from rpmsmith_backend.store.database import OUTAGE_ERRORS
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.system import log_reader, logfiles

router = APIRouter(tags=["logs"])

PERMISSION_LIFETIME = 1  # seconds for which a follower's permission to read a log is not verified again
TEXT_RESPONSE: dict[str, Any] = {
    "response_class": StreamingResponse,
    "responses": {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
}


@router.get("/builds/{build_id}/tasks/{chroot}/logs/{name}", name="task_log", **TEXT_RESPONSE)
async def stream_task_log(
    build_id: RowId,
    chroot: str,
    name: Literal["backend", "builder"],
    request: Request,
    context: SharedContext,
    reader: Reader,
    offset: Offset = 0,
    tail: Annotated[
        int | None, Query(ge=0, le=2**62, description="Begin at most this many bytes before the end")
    ] = None,
    follow: bool = False,
) -> StreamingResponse:
    """Stream the log from `offset`. With `follow`, until the task ends or the daemon stops.

    The header `Log-Offset` is the offset of the response's first byte.
    """

    def find_task(session: Session) -> Task:
        return submission.get_task(submission.get_build(session, build_id, reader), chroot)

    async def has_ended() -> bool | None:
        """Return None during an outage. Raise NotFound if the reader may no longer read the log."""
        with suppress(*OUTAGE_ERRORS):
            if await identify_reader(request) != reader:
                raise NotFound("the token has been revoked")
            return (await context.read(find_task)).state in FINAL
        return None

    result_dir = await context.read(
        lambda session: context.installation.layout.get_result_dir(find_task(session))
    )
    path = result_dir / (BACKEND_LOG if name == "backend" else BUILDER_LOG)
    if tail is not None:
        offset = max(offset, await run_in_threadpool(logfiles.get_log_size, path) - tail)

    async def generate_chunks() -> AsyncIterator[bytes]:
        with ExitStack() as stack, suppress(NotFound):
            if follow:
                build_event = stack.enter_context(context.watch_build(build_id))
                file_event = stack.enter_context(context.watch_file(path))
            file, is_last_read, checked_at = None, not follow or await has_ended(), time.monotonic()
            while True:
                if not file and (file := await run_in_threadpool(logfiles.open_log_at, path, offset)):
                    stack.enter_context(file)
                if file:
                    async for chunk in read_chunks(file):
                        yield chunk
                if is_last_read or context.is_closing:
                    return
                retry_delay = PERMISSION_LIFETIME if is_last_read is None else None
                set_events = await wait_for_events(build_event, file_event, timeout=retry_delay)
                if build_event in set_events or time.monotonic() - checked_at >= PERMISSION_LIFETIME:
                    is_last_read, checked_at = await has_ended(), time.monotonic()

    return _create_text_response(generate_chunks(), {"Log-Offset": str(offset)})


@router.get("/log", name="daemon_log", dependencies=OPERATOR_ONLY, **TEXT_RESPONSE)
def stream_daemon_log(
    request: Request, context: SharedContext, follow: bool = False, tail: Offset = 65_536
) -> StreamingResponse:
    """Stream the complete lines in the daemon log's last `tail` bytes, and with `follow` later ones."""
    return _create_text_response(_read_daemon_log(request, context, follow, tail), {})


@router.get("/log/entries", dependencies=OPERATOR_ONLY)
async def list_log_entries(
    request: Request,
    context: SharedContext,
    after: Annotated[
        str | None, Query(pattern=log_reader.CURSOR_PATTERN, description="A page's `next_after`")
    ] = None,
    tail: Annotated[
        int, Query(ge=0, le=2**62, description="Without `after`, begin this many bytes before the end")
    ] = 65_536,
    wait: Annotated[float, Query(ge=0, le=60, description="Seconds to wait for an entry")] = 0,
    level: LogLevel = "info",
    project: str | None = None,
    chroot: str | None = None,
) -> LogPage:
    """List the entries of the daemon's log, oldest first. `next_after` outlasts restarts and rotations."""
    path, deadline = context.installation.log_file, time.monotonic() + wait
    log_filter = log_reader.LogFilter(level, Project.parse(project) if project else None, chroot)
    after = after or await run_in_threadpool(log_reader.find_tail_cursor, path, tail)
    with context.watch_file(path) as event:
        while True:
            page = await run_in_threadpool(log_reader.read_page, path, after, log_filter)
            with suppress(*OUTAGE_ERRORS):
                await identify_caller(request)  # the token may have been revoked meanwhile
            remaining_time = deadline - time.monotonic()
            if page["entries"] or page["has_more"] or remaining_time <= 0 or context.is_closing:
                return page
            after = page["next_after"]
            await wait_for_events(event, timeout=remaining_time)


async def _read_daemon_log(
    request: Request, context: Context, follow: bool, tail: int
) -> AsyncIterator[bytes]:
    path = context.installation.log_file
    path.touch()
    start = max(0, path.stat().st_size - tail)
    while True:
        with context.watch_file(path) as event, path.open("rb") as file:
            if start:
                file.seek(start - 1)
                file.readline()
            is_rotated = False
            while not is_rotated:
                with suppress(FileNotFoundError):
                    is_rotated = not path.samefile(f"/proc/self/fd/{file.fileno()}")
                async for chunk in read_chunks(file):
                    with suppress(*OUTAGE_ERRORS):  # during which no token can be revoked
                        if not (await identify_reader(request)).is_operator:
                            return
                    yield chunk
                if not follow or context.is_closing:
                    return
                if not is_rotated:
                    await wait_for_events(event)
        start = 0


def _create_text_response(chunks: AsyncIterator[bytes], headers: dict[str, str]) -> StreamingResponse:
    headers = {**NO_SCRIPT_HEADERS, **headers, "X-Accel-Buffering": "no", "Cache-Control": "no-store"}
    return StreamingResponse(chunks, media_type="text/plain", headers=headers)
