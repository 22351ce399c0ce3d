"""Rejects what FastAPI would ignore, and bodies whose validation would take too long."""

from fastapi import Request
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Query
from fastapi.routing import APIRoute

from rpmsmith_backend.errors import BadRequest, TooLarge

MAX_JSON_VALUE_COUNT = 50_000
EMPTY_BODIES = (b"", b"{}", b"null")


async def reject_unknown_input(request: Request) -> None:
    """A dependency of every API route. It runs after a JSON body is parsed, and before it is validated."""
    route: APIRoute = request.scope["route"]
    known_names = [
        each.alias for each in get_flat_params(route.dependant) if isinstance(each.field_info, Query)
    ]
    for name in request.query_params:
        if name not in known_names:
            choices = ", ".join(known_names) or "none"
            raise BadRequest(f"{name[:200]}: unknown query parameter; this request takes: {choices}")
    if not route.body_field:
        is_unread = request.method == "POST" and not route.openapi_extra  # which describes a raw body
        if is_unread and b"".join((await request.body()).split()) not in EMPTY_BODIES:
            raise BadRequest("this request takes no body")
    elif len(await request.body()) > 2**16:
        try:
            _limit_value_count(await request.json())
        except ValueError, RecursionError:
            return  # FastAPI reports it


def _limit_value_count(document: object) -> None:
    """pydantic collects an error for each invalid value, which takes about 1 KiB and blocks the server."""
    values = [document]
    for value in values:
        if isinstance(value, dict | list):
            if len(values) + len(value) > MAX_JSON_VALUE_COUNT:
                raise TooLarge(f"a JSON body may have at most {MAX_JSON_VALUE_COUNT} values")
            values += value.values() if isinstance(value, dict) else value
