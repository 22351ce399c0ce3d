"""A slot's claim on a task or an action. Each write verifies the claim in its own transaction."""

import secrets
from collections.abc import Callable
from typing import Any

from sqlalchemy import Select, bindparam, or_, select, update
from sqlalchemy.orm import Session, defer

from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Action, Task
from rpmsmith_worker.errors import ClaimLost

type Change[Row] = Callable[[Session, Row], object]

SELECT_ROW: dict[type, Select[Any]] = {
    Task: select(Task).where(Task.id == bindparam("id")),
    Action: select(Action).where(Action.id == bindparam("id")).options(defer(Action.arguments)),
}


def claim_row(database: Database, table: type[Task] | type[Action], row_id: int, token: int) -> str | None:
    """Return the name of the slot that now holds the row, or None if `token` is stale or the row is taken."""
    slot = secrets.token_hex(8)
    is_free = or_(table.slot.is_(None), table.slot == slot)  # the write may be retried after it has committed
    statement = update(table).where(
        table.id == row_id, table.token == token, table.worker_id.is_not(None), is_free
    )
    row_count = database.write_with_retry(
        lambda session: session.connection().execute(statement.values(slot=slot)).rowcount
    )
    return slot if row_count else None


class Claim[Row: Task | Action]:
    """Every method raises ClaimLost once the row is no longer held by `slot`."""

    def __init__(self, database: Database, table: type[Row], row_id: int, slot: str) -> None:
        self._database, self._table, self._row_id, self.slot = database, table, row_id, slot
        self.row = database.read_with_retry(self._load_row)
        """As of this claim's last write. An action's `arguments`, which can be megabytes, are not loaded."""

    def verify(self) -> None:
        self._database.read_with_retry(self._load_row)

    def write(self, change: Change[Row]) -> None:
        def apply_change(session: Session) -> Row:
            row = self._load_row(session)
            change(session, row)
            return row

        self.row = self._database.write_with_retry(apply_change)

    def _load_row(self, session: Session) -> Row:
        row: Row | None = session.scalar(SELECT_ROW[self._table], {"id": self._row_id})
        if not row or row.slot != self.slot:
            raise ClaimLost
        return row
