"""The checks that a request passes before its body is read. FastAPI runs dependencies only afterwards."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from rpmsmith_backend.api.authentication import authenticate_request
from rpmsmith_backend.api.context import Context
from rpmsmith_backend.errors import RpmsmithError, Unavailable
from rpmsmith_backend.request import MAX_BODY_SIZE
from rpmsmith_backend.store.database import OUTAGE_ERRORS
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.system import storage_health

PREFIX = "/api/v1"
PATHS_WITHOUT_DATABASE = ("/healthz", "/results", "/private/", "/static/")
MAX_BUFFERED_SIZE = 4 * MAX_BODY_SIZE  # of the bodies of one token's concurrent requests
SMALL_BODY_SIZE = 64 * 2**10

type ErrorHandler = Callable[[Request, Exception], Awaitable[Response]]


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, context: Context, handle_error: ErrorHandler) -> None:
        self._app, self._context, self._handle_error = app, context, handle_error
        self._buffered_sizes = Counter[str | None]()  # by token name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":  # it only attaches to a session that an admitted request has opened
            is_shell = scope["path"].startswith(f"{PREFIX}/shells/")
            await (self._app if is_shell else WebSocketClose())(scope, receive, send)
            return
        request, app = Request(scope), self._app
        with ExitStack() as stack:
            if self._context.startup_error and not scope["path"].startswith(PATHS_WITHOUT_DATABASE):
                app = await self._handle_error(request, self._context.startup_error)
            elif scope["method"] in ("POST", "PUT") and scope["path"].startswith(PREFIX):
                receive = partial(self._receive_with_timeout, receive)
                try:
                    await self._admit_change(request, stack)
                except (RpmsmithError, *OUTAGE_ERRORS) as error:
                    app = await self._handle_error(request, error)
            await app(scope, receive, send)

    async def _receive_with_timeout(self, receive: Receive) -> Message:
        """A stalled request would keep its share of the quotas, even after its token is revoked."""
        try:
            async with asyncio.timeout(self._context.installation.config.limits.client_timeout):
                return await receive()
        except TimeoutError:
            return {"type": "http.disconnect"}

    async def _admit_change(self, request: Request, stack: ExitStack) -> None:
        caller = await authenticate_request(request)
        # The restore that has to follow would lose an accepted build.
        if problem := storage_health.describe_corruption(self._context.installation):
            raise RpmsmithError(problem)
        if not caller.is_local and request.scope["path"] != f"{PREFIX}/uploads":
            self._reserve_body(request, caller, stack)

    def _reserve_body(self, request: Request, caller: Permissions, stack: ExitStack) -> None:
        """A body other than an upload is buffered in memory, and may then be stored in the database."""
        is_chunked, installation = "transfer-encoding" in request.headers, self._context.installation
        size = MAX_BODY_SIZE if is_chunked else int(request.headers.get("content-length", 0))
        if not 0 < size <= MAX_BODY_SIZE:
            return  # a larger one is rejected unread
        if self._buffered_sizes[caller.token_name] + size > MAX_BUFFERED_SIZE:
            raise Unavailable(f"this token's concurrent requests exceed {MAX_BUFFERED_SIZE} bytes")
        if not caller.is_operator and not installation.config.database_url:
            directory = installation.database_file.parent
            storage_health.require_free_space(installation, directory, size, is_small=size <= SMALL_BODY_SIZE)
        self._buffered_sizes[caller.token_name] += size
        stack.callback(self._buffered_sizes.subtract, {caller.token_name: size})
