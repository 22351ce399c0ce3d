"""The HTTP application, and its error responses."""

from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from rpmsmith_backend.api import (
    actions,
    audit,
    builders,
    builds,
    checks,
    chroots,
    evaluations,
    events,
    logs,
    monitoring,
    operations,
    packages,
    projects,
    result_files,
    results,
    shells,
    uploads,
    usage,
)
from rpmsmith_backend.api.admission import PREFIX, AdmissionMiddleware
from rpmsmith_backend.api.context import Context
from rpmsmith_backend.api.pages import build, lists, project, reference, rendering
from rpmsmith_backend.api.strictness import reject_unknown_input
from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_backend.request import MAX_BODY_SIZE
from rpmsmith_backend.responses import Problem
from rpmsmith_backend.store.database import OUTAGE_ERRORS, DatabaseCorruptionError
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_backend.system.storage_health import describe_storage_problem
from rpmsmith_backend.validation import format_validation_error

PROBLEM_CONTENT = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is invalid", "content": PROBLEM_CONTENT},
    413: {"description": "The request is too large", "content": {**PROBLEM_CONTENT, "text/plain": {}}},
    503: {"description": "Try again later", "content": PROBLEM_CONTENT},
}


def create_app(context: Context) -> FastAPI:
    app = FastAPI(
        title="rpmsmith",
        version=version("rpmsmith"),
        openapi_url=f"{PREFIX}/openapi.json",
        docs_url=None,  # these two pages load scripts from other sites
        redoc_url=None,
        max_body_size=MAX_BODY_SIZE,
        redirect_slashes=False,  # its redirects would lose a proxy's path prefix
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.context = context
    for module in (
        uploads,
        builds,
        evaluations,
        logs,
        shells,
        result_files,
        events,
        projects,
        packages,
        checks,
        chroots,
        actions,
        builders,
        usage,
        audit,
        operations,
    ):
        app.include_router(
            module.router,
            prefix=PREFIX,
            responses=ERROR_RESPONSES,
            dependencies=[Depends(reject_unknown_input)],
        )
    app.include_router(shells.websocket_router, prefix=PREFIX)
    for module in (results, monitoring, lists, build, project, reference, rendering):
        app.include_router(module.router, include_in_schema=False)
    for error_type in (
        RpmsmithError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        *OUTAGE_ERRORS,
        Exception,
    ):
        app.add_exception_handler(error_type, _handle_error)
    app.add_middleware(AdmissionMiddleware, context, _handle_error)
    app.add_middleware(audit.AuditMiddleware, context)
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    headers = None
    match error:
        case RpmsmithError():
            status, message = error.status, str(error)
        case RequestValidationError() if (detail := error.errors()[0])["type"] == "json_invalid":
            status, message = 400, f"the body is not JSON: {detail['ctx']['error']}"
        case RequestValidationError():
            status, message = 400, format_validation_error(error, root="body")
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case ClientDisconnect():
            status, message = 400, "the client disconnected or stalled before the end of the request"
        case _ if isinstance(error, OUTAGE_ERRORS):
            problem = describe_storage_problem(request.app.state.context.installation)
            status = 500 if isinstance(error, DatabaseCorruptionError) else 503  # clients retry a 503
            message = "the database is unavailable" + (f": {problem}" if problem else "")
        case _:
            status, message = 500, "internal error: the daemon's log has the cause"
    is_api = request.scope["path"].startswith(PREFIX)
    if status == 404 and getattr(request.state, "has_unknown_token", False):
        message += ", or it is private: the request's token is unknown or revoked"
    if status == 401:
        headers = {"WWW-Authenticate": "Bearer" if is_api else 'Basic realm="rpmsmith"'}
    if "text/html" in request.headers.get("accept", "") and not is_api:
        page = rendering.render_page(
            request, "error.html", status, message=message, is_temporary=status == 503
        )
        page.headers.update(headers or {})
        return page
    if status == 405:
        headers = {"Allow": ", ".join(_list_allowed_methods(request))}
    return JSONResponse(Problem(error=escape_control_characters(message)), status, headers)


def _list_allowed_methods(request: Request) -> Iterator[str]:
    """Starlette's Allow header has only the methods of the first route that matches the path."""
    for method in ("GET", "HEAD", "POST", "PUT", "DELETE"):
        if any(
            route.matches({**request.scope, "method": method})[0] is Match.FULL
            for route in request.app.routes
        ):
            yield method
