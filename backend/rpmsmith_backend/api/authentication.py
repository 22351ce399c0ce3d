"""Finds a request's token, and declares the dependencies that give a handler its caller's permissions."""

import base64
import time
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param

from rpmsmith_backend.api.context import Context
from rpmsmith_backend.errors import Forbidden, Unauthorized
from rpmsmith_backend.store import tokens
from rpmsmith_backend.store.permissions import ANONYMOUS, LOCAL, Permissions

PROXY_HEADERS = {"forwarded", "via", "x-forwarded-for", "x-real-ip"}
BROWSER_HEADERS = {"origin", "sec-fetch-site"}
READ_METHODS = ("GET", "HEAD")
CACHE_DURATION = 5  # seconds; a revocation through this daemon takes effect at once

_bearer_scheme = HTTPBearer(auto_error=False)


def get_secret(request: Request) -> str | None:
    """`X-Rpmsmith-Token` is for a client whose Authorization header is meant for a proxy."""
    if secret := request.headers.get("x-rpmsmith-token"):
        return secret
    scheme, value = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() == "basic":
        # A browser adds its stored password to a request that another site makes it send.
        if request.method in READ_METHODS or BROWSER_HEADERS.isdisjoint(request.headers.keys()):
            with suppress(ValueError):
                return base64.b64decode(value).decode().partition(":")[2]
        return None
    return value if scheme.lower() == "bearer" else None


async def identify_caller(request: Request) -> Permissions:
    """Raise Unauthorized unless the request has a valid token, or came over the private socket."""
    context: Context = request.app.state.context
    if not (secret := get_secret(request)):
        _, port = request.scope["server"]
        # Only the daemon's user can reach the unix socket, unless a proxy forwards other users' requests.
        if port is None and PROXY_HEADERS.isdisjoint(request.headers.keys()):
            return LOCAL
        raise Unauthorized("this request needs a token: send `Authorization: Bearer TOKEN`")
    cache = context.token_cache  # a revocation replaces it, so a lookup that began earlier is not kept
    permissions, expires_at = cache.get(secret, (ANONYMOUS, 0))
    if time.monotonic() >= expires_at:
        token = await context.read(lambda session: tokens.get_token(session, secret))
        permissions = Permissions(tuple(token.owners) or None, token.name, token.is_read_only)
        cache[secret] = permissions, time.monotonic() + CACHE_DURATION
    return permissions


async def authenticate_request(request: Request) -> Permissions:
    caller = await identify_caller(request)
    if caller.is_read_only and request.method not in READ_METHODS:
        raise Forbidden(f"the token {caller.token_name} is read-only")
    return caller


async def identify_reader(request: Request) -> Permissions:
    """An unknown secret counts as none, since it may be the password for a proxy."""
    try:
        return await identify_caller(request)
    except Unauthorized:
        request.state.has_unknown_token = bool(get_secret(request))
        return ANONYMOUS


async def _get_caller(request: Request, _: Annotated[object, Depends(_bearer_scheme)]) -> Permissions:
    """The second parameter declares the scheme in the OpenAPI document."""
    return await authenticate_request(request)


Caller = Annotated[Permissions, Depends(_get_caller)]
Reader = Annotated[Permissions, Depends(identify_reader)]


async def _require_operator(caller: Caller) -> None:
    caller.require_operator()


OPERATOR_ONLY = [Depends(_require_operator)]
