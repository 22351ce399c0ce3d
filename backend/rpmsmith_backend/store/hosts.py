"""The stored state of the hosts that builders run on: their health, and whether they are disabled."""

import logging
from collections.abc import Mapping
from typing import Any

from sqlalchemy.orm import Session

from rpmsmith_backend.store.database import get_database_time
from rpmsmith_backend.store.tables import HostRow
from rpmsmith_backend.system.daemon_log import escape_control_characters

log = logging.getLogger(__name__)

MAX_ERROR_LENGTH = 500


def get_default_host(pool_key: str) -> str:
    """Return the only host of a pool that lists none: a local pool's worker host, or the pool's own name."""
    return pool_key.partition("@")[2] or pool_key


def get_lease_host(pool_key: str, handle: Mapping[str, Any]) -> str:
    """Only the handle of a listed host has `owner`. Another handle's `host` is a temporary VM."""
    return handle["host"] if "owner" in handle and handle.get("host") else get_default_host(pool_key)


def ensure_row(session: Session, host: str) -> HostRow:
    if not (row := session.get(HostRow, host)):
        session.add(row := HostRow(name=host, suspended_until=0, lost_pools=[]))
    return row


def record_error(session: Session, host: str, message: str) -> None:
    row = ensure_row(session, host)
    row.last_error = escape_control_characters(message)[:MAX_ERROR_LENGTH]
    row.last_error_at = get_database_time(session)


def mark_down(session: Session, host: str, suspension_seconds: float = 0) -> None:
    row, now = ensure_row(session, host), get_database_time(session)
    if row.down_since is None:
        log.warning("Host %s is down: %s", host, row.last_error)
    row.down_since, row.checked_at = row.down_since or now, now
    row.suspended_until = now + suspension_seconds


def mark_up(session: Session, host: str) -> None:
    """A suspension that began during the successful check takes precedence."""
    row, now = ensure_row(session, host), get_database_time(session)
    if row.suspended_until <= now:
        if row.down_since is not None:
            log.info("Host %s is up again", host)
        row.down_since, row.checked_at, row.lost_pools = None, now, []
