"""The audit log: who changed what, when, and with which outcome."""

import re
import time

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from rpmsmith_backend.responses import AuditEntry, AuditPage
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.expiry import delete_expired_rows
from rpmsmith_backend.store.tables import Action, AuditRow

SUCCEEDED, PENDING, REJECTED, FAILED = "succeeded", "pending", "rejected", "failed"
MAX_TARGET_LENGTH = 500
TOKEN_SECRET = re.compile("[0-9a-f]{64}")  # which a user may pass in place of the token's name


def add_entry(
    session: Session,
    operation: str,
    target: str,
    outcome: str = SUCCEEDED,
    *,
    token_name: str | None = None,
    scope: str | None = None,
    status: int | None = None,
    action_id: int | None = None,
) -> None:
    """`token_name` is None for the daemon's own user. `scope` is a project without its suffix."""
    session.add(
        AuditRow(
            created_at=time.time(),
            token_name=token_name,
            operation=operation,
            target=TOKEN_SECRET.sub("[secret]", target)[:MAX_TARGET_LENGTH],
            owner=scope and scope.partition("/")[0],
            scope=scope,
            outcome=outcome,
            status=status,
            action_id=action_id,
        )
    )


def record_action_outcome(session: Session, action: Action) -> None:
    statement = update(AuditRow).filter_by(action_id=action.id, outcome=PENDING)
    session.execute(statement.values(outcome=FAILED if action.error else SUCCEEDED))


def fail_pending_entries(session: Session) -> None:
    """For a restore, which drops the unfinished actions."""
    session.execute(update(AuditRow).filter_by(outcome=PENDING).values(outcome=FAILED))


def list_entries(
    session: Session, owners: tuple[str, ...] | None, scope: str | None, before: int | None, limit: int
) -> AuditPage:
    """Return the entries about the projects of `owners`, or all entries if it is None, newest first."""
    query = select(AuditRow).order_by(AuditRow.id.desc()).limit(limit + 1)
    if owners is not None:
        query = query.where(AuditRow.owner.in_(owners))
    if scope:
        query = query.filter_by(scope=scope)
    if before is not None:
        query = query.where(AuditRow.id < before)
    rows = session.scalars(query).all()
    entries = [
        AuditEntry(
            id=row.id,
            time=row.created_at,
            token=row.token_name,
            operation=row.operation,
            project=row.scope,
            target=row.target,
            outcome=row.outcome,
            status=row.status,
        )
        for row in rows[:limit]
    ]
    return AuditPage(entries=entries, next_before=rows[limit - 1].id if len(rows) > limit else None)


def delete_expired_entries(session: Session) -> int:
    """Delete a batch of entries older than audit.retention_days, and return their number."""
    return delete_expired_rows(session, AuditRow, get_installation(session).config.audit.retention_days)
