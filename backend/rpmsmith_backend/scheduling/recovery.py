"""Releases a dead worker's tasks and actions, so that other slots resume them."""

from sqlalchemy import event, select
from sqlalchemy.orm import Session

from rpmsmith_backend.scheduling.resource_usage import SELECT_WORKERS
from rpmsmith_backend.states import UNFINISHED, Stage, State
from rpmsmith_backend.store import hosts
from rpmsmith_backend.store.database import get_database_time, get_installation
from rpmsmith_backend.store.tables import Action, Task, Worker
from rpmsmith_osutil.locks import is_locked

# A task whose `crash_score` reaches this runs in a process of its own, where only it can cause a crash.
ISOLATION_THRESHOLD = 4
MAX_ACTION_CRASH_COUNT = 10


def list_lost_workers(session: Session, *, expire: bool) -> list[Worker]:
    """Return the workers that have exited on this host and, with `expire`, all with an old heartbeat."""
    installation = get_installation(session)
    oldest_valid_heartbeat = get_database_time(session) - installation.config.workers.lease_seconds
    return [
        worker
        for worker in session.scalars(SELECT_WORKERS)
        if (expire and worker.heartbeat_at < oldest_valid_heartbeat)
        or _has_exited_on_this_host(session, worker)
    ]


def _has_exited_on_this_host(session: Session, worker: Worker) -> bool:
    lock = get_installation(session).get_worker_lock(worker.id)
    return lock.exists() and not is_locked(lock)


def deregister_worker(session: Session, worker_id: str, *, crashed: bool) -> None:
    worker = session.get(Worker, worker_id)
    if not worker:
        return
    # From `orphaned_at`, its host has one lease period to resume the tasks whose builders only it can reach.
    has_expired = crashed and not _has_exited_on_this_host(session, worker)
    orphaned_at = worker.heartbeat_at if has_expired else get_database_time(session)
    for task in session.scalars(select(Task).where(Task.worker_id == worker_id)):
        if crashed and task.slot:
            # Most tasks are waiting for their build, and are the least likely cause.
            task.crash_score += 1 if task.stage is Stage.BUILD else 2
        task.worker_id, task.slot, task.outage, task.orphaned_at = None, None, None, orphaned_at
    unfinished = select(Action).where(Action.state.in_(UNFINISHED), Action.worker_id == worker_id)
    for action in session.scalars(unfinished):
        action.worker_id, action.slot, action.state = None, None, State.PENDING
        action.crash_count += crashed
        if action.crash_count >= MAX_ACTION_CRASH_COUNT:
            action.state, action.outage = State.FAILED, None
            action.error = f"its worker died {action.crash_count} times"
    session.delete(worker)
    if has_expired and not session.scalar(select(Worker.id).filter_by(host=worker.host).limit(1)):
        _record_lost_host(session, worker)
    # If the commit fails, as on a full disk, the lock must still show that the worker has exited.
    lock = get_installation(session).get_worker_lock(worker_id)
    event.listen(session, "after_commit", lambda _: lock.unlink(missing_ok=True))


def _record_lost_host(session: Session, worker: Worker) -> None:
    """Its local pools would otherwise just disappear from `rpmsmith builders`."""
    if local_pools := [pool for pool in worker.pools if pool["name"].endswith(f"@{worker.host}")]:
        hosts.record_error(session, worker.host, "its worker sent no heartbeat within workers.lease_seconds")
        hosts.mark_down(session, worker.host)
        hosts.ensure_row(session, worker.host).lost_pools = local_pools
