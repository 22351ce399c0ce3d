"""Records every write in the audit log, and lists that log."""

import time
from collections import Counter
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rpmsmith_backend.api.admission import PREFIX
from rpmsmith_backend.api.audit_draft import CURRENT_DRAFT, AuditDraft
from rpmsmith_backend.api.authentication import READ_METHODS, Caller, identify_caller
from rpmsmith_backend.api.context import BeforeId, Context, SharedContext
from rpmsmith_backend.errors import Unauthorized
from rpmsmith_backend.names import Project
from rpmsmith_backend.responses import AuditPage
from rpmsmith_backend.store import audit
from rpmsmith_backend.store.database import OUTAGE_ERRORS

router = APIRouter(tags=["operations"])

MAX_ERRORS_PER_HOUR = 1000  # of one token; more are not recorded, so that they cannot fill the disk


@router.get("/audit")
def list_audit_entries(
    context: SharedContext,
    caller: Caller,
    project: str | None = None,
    before: BeforeId = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> AuditPage:
    """List the recorded writes, newest first. A token with owners gets only those of their projects."""
    scope = str(Project.parse(project).main) if project else None
    with context.database.begin_read() as session:
        return audit.list_entries(session, caller.owners, scope, before, limit)


class AuditMiddleware:
    """`Context.begin_change` stores an entry with its change. This stores the entry of any other write."""

    def __init__(self, app: ASGIApp, context: Context) -> None:
        self._app, self._context = app, context
        self._hour, self._error_counts = 0, Counter[str | None]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        draft = None
        if scope.get("method", "GET") not in READ_METHODS and scope["path"].startswith(PREFIX):
            with suppress(Unauthorized, *OUTAGE_ERRORS):
                if not self._context.startup_error:
                    caller = await identify_caller(Request(scope))
                    draft = AuditDraft(scope, caller.token_name, scope["path"].removeprefix(PREFIX))
        if not draft:
            await self._app(scope, receive, send)
            return

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                await self._record_outcome(draft, message["status"])
            await send(message)

        with CURRENT_DRAFT.set(draft):
            try:
                await self._app(scope, receive, record_and_send)
            except Exception:
                await self._record_outcome(draft, 500)
                raise

    async def _record_outcome(self, draft: AuditDraft, status: int) -> None:
        def store_entry() -> None:
            with suppress(*OUTAGE_ERRORS), self._context.database.begin_write() as session:
                draft.store(session, status if status >= 400 else None)

        if not draft.is_stored and (status < 400 or self._count_error(draft.token_name)):
            draft.is_stored = True
            await run_in_threadpool(store_entry)

    def _count_error(self, token_name: str | None) -> bool:
        """Return whether the token is within its limit."""
        if (hour := int(time.monotonic() // 3600)) != self._hour:
            self._hour, self._error_counts = hour, Counter()
        self._error_counts[token_name] += 1
        return self._error_counts[token_name] <= MAX_ERRORS_PER_HOUR
