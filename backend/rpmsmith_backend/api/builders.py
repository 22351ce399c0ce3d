"""The hosts that builders run on."""

import logging
from typing import Annotated

from fastapi import APIRouter, Path

from rpmsmith_backend.api.authentication import OPERATOR_ONLY
from rpmsmith_backend.api.context import Context, SharedContext
from rpmsmith_backend.responses import BuilderInfo, TicketInfo
from rpmsmith_backend.scheduling import hosts
from rpmsmith_backend.store import tickets

log = logging.getLogger(__name__)

router = APIRouter(tags=["builders"], dependencies=OPERATOR_ONLY)

HostName = Annotated[str, Path(pattern=r"^[^\x00-\x1f]{1,253}$")]


@router.get("/builders")
def list_builders(context: SharedContext) -> list[BuilderInfo]:
    """List each host of each pool, with its health, its tasks and its last error."""
    with context.database.begin_read() as session:
        return hosts.list_builders(session)


@router.post("/builders/{host}/disable")
def disable_builder(host: HostName, context: SharedContext) -> list[BuilderInfo]:
    """Give the host no new task, in any pool. Its running tasks continue."""
    return _set_disabled(context, host, True)


@router.post("/builders/{host}/enable")
def enable_builder(host: HostName, context: SharedContext) -> list[BuilderInfo]:
    return _set_disabled(context, host, False)


@router.get("/tickets")
def list_tickets(context: SharedContext) -> list[TicketInfo]:
    """List the resalloc tickets that rpmsmith holds."""
    with context.database.begin_read() as session:
        return tickets.list_tickets(session)


def _set_disabled(context: Context, host: str, is_disabled: bool) -> list[BuilderInfo]:
    with context.begin_change() as session:
        builders = hosts.set_disabled(session, host, is_disabled)
    log.info("Host %s is %s", host, "disabled" if is_disabled else "enabled")
    return builders
