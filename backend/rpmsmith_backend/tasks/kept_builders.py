"""The builders that `--keep` retains. Such a lease still names its failed task, and has `kept_until`."""

from sqlalchemy import select
from sqlalchemy.orm import Session, lazyload

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.states import FINAL, State
from rpmsmith_backend.store.database import get_database_time
from rpmsmith_backend.store.tables import Lease, Task
from rpmsmith_backend.tasks.lifecycle import find_lease

EXPIRED, REQUESTED, EVICTED = "its time was over", "that was requested", "a waiting build needed it"
SELECT_KEPT_LEASES = (
    select(Lease, Task)
    .outerjoin(Task, Task.id == Lease.task_id)
    .where(Lease.kept_until.is_not(None), Task.id.is_(None) | Task.state.in_(FINAL))
    .order_by(Lease.changed_at)
    .options(lazyload(Task.build))  # its eager inner join would drop the leases of deleted tasks
)


def keep_lease(session: Session, task: Task) -> None:
    if lease := find_lease(session, task):
        lease.kept_until = get_database_time(session) + task.record["keep_time"]


def find_kept_lease(session: Session, task: Task) -> Lease | None:
    if task.state is not State.FAILED or "keep_time" not in task.record:
        return None
    return find_lease(session, task)


def get_kept_lease(session: Session, task: Task) -> Lease:
    """Raise Conflict with the reason why `task` has no kept builder."""
    if lease := find_kept_lease(session, task):
        return lease
    if "keep_time" not in task.record:
        cause = "it was built without --keep"
    elif task.state is not State.FAILED:
        cause = f"its state is {task.state}, and only the builder of a failed build is kept"
    elif release_cause := task.record.get("release_cause"):
        cause = f"the builder was released, since {release_cause}"
    else:
        cause = "the builder was gone when the build failed; backend.log has the cause"
    raise Conflict(f"build {task.build_id} has no kept builder for {task.chroot}: {cause}")


def list_kept_leases(session: Session) -> list[tuple[Lease, Task | None]]:
    """Return each with its ended task, or None if that was deleted. The least recently used comes first."""
    return [(lease, task) for lease, task in session.execute(SELECT_KEPT_LEASES)]


def release_lease(lease: Lease, task: Task | None, cause: str) -> None:
    """Leave the builder to the cleanup job, without the grace period in which a slot would release it."""
    lease.detach(changed_at=0)
    if task:
        task.record = task.record | {"release_cause": cause}
