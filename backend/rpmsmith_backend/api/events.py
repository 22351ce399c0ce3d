"""The recorded bus messages."""

import json
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from rpmsmith_backend.api.authentication import OPERATOR_ONLY, Reader, identify_reader
from rpmsmith_backend.api.context import Offset, SharedContext
from rpmsmith_backend.responses import Event, Resent
from rpmsmith_backend.store.database import OUTAGE_ERRORS
from rpmsmith_backend.tasks import outbox

router = APIRouter(tags=["events"])

STREAM_PAGE_SIZE = 25  # a slow reader keeps one page of events in memory

BuildFilter = Annotated[int | None, Query(ge=0, le=2**62)]


@router.get("/events")
def list_events(
    context: SharedContext,
    reader: Reader,
    after: Offset = 0,
    build: BuildFilter = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
) -> list[Event]:
    """List events, oldest first. `after` is the `sequence` of the last event that the caller has.

    A page of large events has fewer than `limit`, so only an empty page is the last.
    """
    with context.database.begin_read() as session:
        return outbox.list_events(session, reader, after, limit, build)


@router.get("/events/stream", response_class=EventSourceResponse)
async def stream_events(
    request: Request,
    context: SharedContext,
    after: Offset = 0,
    build: BuildFilter = None,
    last_event_id: Annotated[int, Header(ge=0, le=2**62)] = 0,
) -> AsyncIterator[ServerSentEvent]:
    """An endless stream of server-sent events. Each id is the event's `sequence`, so a client can resume."""
    after = max(after, last_event_id)
    yield ServerSentEvent(retry=1000)  # also makes a proxy forward the response headers
    with suppress(*OUTAGE_ERRORS):  # the stream ends, and the client reconnects
        while not context.is_closing:
            reader = await identify_reader(request)  # the token may have been revoked
            query = partial(
                outbox.list_events, reader=reader, after=after, limit=STREAM_PAGE_SIZE, build_id=build
            )
            events = await context.poll_until("", query, bool, math.inf)
            for event in events if await identify_reader(request) == reader else ():
                after = event["sequence"]
                yield ServerSentEvent(id=str(after), raw_data=json.dumps(event))


@router.post("/events/resend", dependencies=OPERATOR_ONLY)
def resend_events(
    context: SharedContext, after: Offset = 0, build: BuildFilter = None, broker: str | None = None
) -> Resent:
    """Send recorded messages to every broker or to `broker` again, with their original ids."""
    with context.begin_change() as session:
        return Resent(count=outbox.resend_messages(session, after, build, broker))
