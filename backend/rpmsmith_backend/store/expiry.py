"""Deletes old rows in batches, so that no write transaction is long."""

import time

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from rpmsmith_backend.store.tables import AuditRow, Message
from rpmsmith_backend.store.uploads import DAY

BATCH_SIZE = 1000


def delete_expired_rows(
    session: Session, table: type[AuditRow | Message], retention_days: float, *conditions: ColumnElement[bool]
) -> int:
    """Return their number. The oldest ids are read, since `created_at` has no index."""
    cutoff = time.time() - retention_days * DAY
    oldest = select(table.id, table.created_at).where(*conditions).order_by(table.id).limit(BATCH_SIZE)
    ids = [row.id for row in session.execute(oldest) if row.created_at < cutoff]
    session.execute(delete(table).where(table.id.in_(ids)))
    return len(ids)
