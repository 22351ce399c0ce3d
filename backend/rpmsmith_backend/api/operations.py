"""The daemon's status, draining, reloading, and API tokens."""

from typing import Annotated

from fastapi import APIRouter, Path
from sqlalchemy import select

from rpmsmith_backend.api.audit_draft import describe_change
from rpmsmith_backend.api.authentication import OPERATOR_ONLY, Reader
from rpmsmith_backend.api.context import SharedContext
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.names import WORD
from rpmsmith_backend.request import TokenRequest
from rpmsmith_backend.responses import Overview, ReloadResult, TokenInfo
from rpmsmith_backend.scheduling.resource_usage import DRAINING
from rpmsmith_backend.store import tokens
from rpmsmith_backend.store.database import set_value
from rpmsmith_backend.store.permissions import LOCAL
from rpmsmith_backend.store.tables import Token

router = APIRouter(tags=["operations"])


@router.get("/status", name="status")
def get_status(context: SharedContext, reader: Reader) -> Overview:
    with context.database.begin_read() as session:
        overview = Views(session, reader).get_overview()
    if context.scheduler.error:
        overview["problems"].append("scheduling fails. `rpmsmith logs --level warning` shows the cause")
    if context.reloader.has_failed:
        overview["problems"].append("the last reload failed. `rpmsmith reload` shows the cause")
    return overview


@router.post("/reload", dependencies=OPERATOR_ONLY)
def reload_config(context: SharedContext) -> ReloadResult:
    """Apply the configuration file on the daemon's host, as SIGHUP does. An invalid file changes nothing."""
    result = context.reloader.reload()
    context.scheduler.wake.set()
    return result


@router.post("/drain", name="drain", dependencies=OPERATOR_ONLY)
def drain_queue(context: SharedContext) -> Overview:
    """Stop starting tasks. Builds are still accepted, and running tasks continue."""
    return _set_draining(context, True)


@router.post("/resume", name="resume", dependencies=OPERATOR_ONLY)
def resume_queue(context: SharedContext) -> Overview:
    return _set_draining(context, False)


def _set_draining(context: SharedContext, draining: bool) -> Overview:
    with context.begin_change() as session:
        set_value(session, DRAINING, draining)
        return Views(session, LOCAL).get_overview()


@router.get("/tokens", dependencies=OPERATOR_ONLY)
def list_tokens(context: SharedContext) -> list[TokenInfo]:
    with context.database.begin_read() as session:
        rows = session.scalars(select(Token).order_by(Token.name))
        return [
            TokenInfo(name=token.name, owners=token.owners, read_only=token.is_read_only, secret=None)
            for token in rows
        ]


@router.post("/tokens", status_code=201, dependencies=OPERATOR_ONLY)
def create_token(request: TokenRequest, context: SharedContext) -> TokenInfo:
    """Create a token. Only this response contains its secret."""
    access = (
        f"{'read' if request.read_only else 'write'} access to {', '.join(request.owners) or 'all owners'}"
    )
    describe_change(target=f"/tokens/{request.name} with {access}")
    with context.begin_change() as session:
        secret = tokens.create_token(session, request.name, request.owners, is_read_only=request.read_only)
    return TokenInfo(name=request.name, owners=request.owners, read_only=request.read_only, secret=secret)


@router.delete("/tokens/{name}", status_code=204, dependencies=OPERATOR_ONLY)
def revoke_token(name: Annotated[str, Path(pattern=f"^{WORD}$")], context: SharedContext) -> None:
    """Revoke the token, and delete its uploads that no build has used."""
    with context.begin_change() as session:
        tokens.revoke_token(session, name)
    context.clear_token_cache()
    context.upload_quota.delete_unused_uploads(name)
