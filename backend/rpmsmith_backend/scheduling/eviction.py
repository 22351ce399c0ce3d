"""Releases the kept builders whose time is over, and those that would starve the queue."""

from collections import Counter

from sqlalchemy.orm import Session

from rpmsmith_backend.scheduling.pending_queue import PendingQueue
from rpmsmith_backend.scheduling.resource_usage import ResourceUsage
from rpmsmith_backend.store.database import get_database_time
from rpmsmith_backend.tasks import kept_builders


def release_kept_builders(
    session: Session, resource_usage: ResourceUsage, pending_queue: PendingQueue
) -> list[int]:
    """Return the ids of their builds. Call it after every task that can start has been started.

    While a task waits for a builder, kept ones may take half of a pool, and half of what their owner may use.
    """
    if not (leases := resource_usage.kept_leases):
        return []
    now = get_database_time(session)
    if ended := [(lease, task) for lease, task in leases if not task or (lease.kept_until or 0) <= now]:
        for lease, task in ended:
            kept_builders.release_lease(lease, task, kept_builders.EXPIRED)
        return [task.build_id if task else 0 for _, task in ended]
    counts = Counter((lease.pool, owner) for lease, task in leases if task for owner in (None, task.owner))
    if pending_queue.find_entry(resource_usage.can_start):
        return []  # the step has reached its limit of starts
    for lease, task in leases:
        if task and any(
            2 * counts[lease.pool, owner] > resource_usage.count_usable_builders(lease.pool, owner)
            for owner in (None, task.owner)
        ):
            resource_usage.reserve_builder(lease.pool, task.owner, -1)
            if pending_queue.find_entry(resource_usage.can_start):
                kept_builders.release_lease(lease, task, kept_builders.EVICTED)
                return [task.build_id]
            resource_usage.reserve_builder(lease.pool, task.owner)
    return []
