"""The status page's templates and static files. Its links are relative, so it works below any path prefix."""

import time
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any
from urllib.parse import urlencode

import jinja2
from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from markupsafe import Markup, escape

from rpmsmith_backend import formatting
from rpmsmith_backend.api.authentication import identify_caller
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.states import FINAL, Stage, State
from rpmsmith_backend.system.daemon_log import escape_control_characters

router = APIRouter()

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
ASSETS = {
    "page.css": "text/css",
    "icon.svg": "image/svg+xml",
    **dict.fromkeys(("page.js", "patch.js", "log.js"), "text/javascript"),
}


def _format_age(timestamp: float) -> str:
    age = time.time() - timestamp
    return formatting.format_duration(age) if age > 10 else f"{max(age, 0):.0f} s"


def _format_query(values: dict[str, object]) -> str:
    return urlencode({name: value for name, value in values.items() if value})


def _render_inline_code(text: str) -> Markup:
    """Show the parts of `text` that are between backticks as code."""
    parts = escape_control_characters(text).split("`")
    if len(parts) % 2 == 0:
        parts[-2:] = ["`".join(parts[-2:])]
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else escape(part)
        for index, part in enumerate(parts)
    )


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("rpmsmith_backend.api", "web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: (
        escape_control_characters(value) if type(value) is str else "" if value is None else value
    ),
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(State=State, Stage=Stage, FINAL=FINAL)
_templates.filters.update(
    duration=formatting.format_duration,
    elapsed_time=formatting.format_elapsed_time,
    state_detail=formatting.format_state_detail,
    nevra=formatting.format_nevra,
    revision=formatting.format_revision,
    size=formatting.format_size,
    number="{:,}".format,
    age=_format_age,
    utc=lambda timestamp: f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC",
    query=_format_query,
    inline_code=_render_inline_code,
)


def get_root_link(request: Request) -> str:
    """Return the address of the front page, relative to the requested page."""
    return "../" * (str(request.scope["path"]).count("/") - 1) or "./"


def render_page(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    root = get_root_link(request)
    return HTMLResponse(_templates.get_template(template).render(root=root, **values), status, HEADERS)


@router.get("/login")
async def log_in(request: Request) -> Response:
    """Make a browser ask for a token. It then sends that with every request below this directory."""
    await identify_caller(request)
    return RedirectResponse("./")


@router.get("/static/{name}")
def get_asset(name: str) -> Response:
    if name not in ASSETS:
        raise NotFound(f"there is no static file {name!r}")
    content = files("rpmsmith_backend.api").joinpath("web", name).read_bytes()
    return Response(content, media_type=ASSETS[name], headers={**HEADERS, "Cache-Control": "max-age=600"})
