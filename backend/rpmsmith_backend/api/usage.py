"""Disk space and builder time, by owner or by project."""

from fastapi import APIRouter
from sqlalchemy import true

from rpmsmith_backend.api.authentication import Caller
from rpmsmith_backend.api.context import SharedContext
from rpmsmith_backend.responses import UsageGroup, UsageInfo
from rpmsmith_backend.store.tables import ProjectUsage
from rpmsmith_backend.tasks import usage

router = APIRouter(tags=["operations"])


@router.get("/usage")
def list_usage(context: SharedContext, caller: Caller, by: UsageGroup = "owner") -> list[UsageInfo]:
    """List the totals of the token's owners. `measuring` is true until `disk_bytes` includes every change."""
    with context.database.begin_read() as session:
        return usage.list_usage(
            session, by, true() if caller.owners is None else ProjectUsage.owner.in_(caller.owners)
        )
