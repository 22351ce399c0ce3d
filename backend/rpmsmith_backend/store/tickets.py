"""The resalloc tickets in the leases' handles.

A handle has `after_ticket`, the server's last id, from just before a ticket is requested, and `ticket` from
when the response is stored. With `set_aside`, its VM has failed. If the response was lost, `candidates` has
the open tickets that may have been issued for it.
"""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.responses import TicketInfo, TicketState
from rpmsmith_backend.store.tables import Lease, Task


def list_tickets(session: Session) -> list[TicketInfo]:
    rows = session.execute(select(Lease, Task.key).outerjoin(Task, Task.id == Lease.task_id))
    tickets = {
        (lease.pool, ticket_id): TicketInfo(
            id=ticket_id,
            pool=lease.pool,
            state=_get_state(lease),
            task=task_key,
            host=lease.handle.get("host"),
        )
        for lease, task_key in rows
        for ticket_id in _list_ticket_ids(lease)
    }
    return [tickets[key] for key in sorted(tickets)]


def list_held_ids(session: Session, pools: list[str]) -> set[int]:
    handles = session.scalars(select(Lease.handle).where(Lease.pool.in_(pools)))
    return {handle["ticket"] for handle in handles if "ticket" in handle}


def is_request_open(lease: Lease) -> bool:
    """Whether the server may have issued a ticket for `lease` whose id is not stored."""
    return lease.handle.get("after_ticket") is not None and "ticket" not in lease.handle


def adopt_ticket(session: Session, lease: Lease, ticket_id: int, pools: list[str]) -> bool:
    """Store `ticket_id` in the row of `lease`, unless another lease of `pools` has it or may yet store it."""
    row = session.get(Lease, lease.id)
    if not row or not is_request_open(row):
        return False
    for other in session.scalars(select(Lease).where(Lease.pool.in_(pools), Lease.id != lease.id)):
        is_live_request = other.task_id is not None and is_request_open(other)
        if other.handle.get("ticket") == ticket_id or (
            is_live_request and other.handle["after_ticket"] < ticket_id
        ):
            return False
    row.handle = {**row.handle, "ticket": ticket_id}
    return True


def store_candidates(session: Session, lease: Lease, ticket_ids: list[int]) -> None:
    """Store nothing if the response has arrived since `lease` was read."""
    if (row := session.get(Lease, lease.id)) and is_request_open(row):
        row.handle = {**row.handle, "candidates": ticket_ids}


def has_live_request(session: Session, pools: list[str], since: float) -> bool:
    """Whether a task has been waiting for the response to its request from before `since`."""
    query = select(Lease).where(Lease.pool.in_(pools), Lease.task_id.is_not(None), Lease.changed_at < since)
    return any(map(is_request_open, session.scalars(query)))


def _list_ticket_ids(lease: Lease) -> list[int]:
    return [lease.handle["ticket"]] if "ticket" in lease.handle else lease.handle.get("candidates", [])


def _get_state(lease: Lease) -> TicketState:
    if "ticket" not in lease.handle:
        return "unconfirmed"
    if lease.task_id is None:
        return "set aside" if "set_aside" in lease.handle else "closing"
    return "in use" if "host" in lease.handle else "waiting"
