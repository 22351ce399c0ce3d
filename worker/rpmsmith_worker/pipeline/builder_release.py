"""Releasing a task's builder. The lease is detached first, so a cleanup job takes over after a crash."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from copy import copy

from rpmsmith_backend.store.tables import Lease
from rpmsmith_worker.context.task_context import TaskContext


def release_builder(context: TaskContext, *, keep_reservation: bool = False) -> None:
    """Release the task's builder, if any. With `keep_reservation`, the task still counts towards its pool."""
    if context.task.pool:
        _release_lease(context, _detach_lease(context))
        if not keep_reservation:
            context.claim.leave_pool()


@contextmanager
def release_builder_concurrently(context: TaskContext) -> Iterator[None]:
    """As `release_builder`, in a thread that the end of the block waits for."""
    if not context.task.pool:
        yield
        return
    # The thread's write must not replace the slot's copy of the row by an older one.
    lease, claim = _detach_lease(context), copy(context.claim)

    def finish_release() -> None:
        _release_lease(context, lease)
        claim.leave_pool()

    with ThreadPoolExecutor(1, "release") as executor:
        future = executor.submit(copy_context().run, finish_release)  # with the log labels
        yield
    future.result()


def _detach_lease(context: TaskContext) -> Lease | None:
    if lease := context.claim.find_lease():
        context.log.info("Releasing VM back to pool")
        context.claim.detach_lease()
    return lease


def _release_lease(context: TaskContext, lease: Lease | None) -> None:
    if lease and (pool := context.services.pools.get(lease.pool)):
        try:
            pool.release_and_delete(lease)
        except Exception as error:
            context.log.warning(f"Releasing the builder failed, and will be tried again: {error}")
