"""Each transition of a task's state, with the other writes that belong in its transaction."""

import time
from collections import Counter
from contextlib import nullcontext

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session, object_session

from rpmsmith_backend.states import (
    ACTIVE,
    CANCELED,
    FINAL,
    TRANSITIONS,
    UNFINISHED,
    Code,
    Origin,
    Reason,
    Stage,
    State,
    aggregate_states,
)
from rpmsmith_backend.store.database import get_value, set_value
from rpmsmith_backend.store.hosts import get_lease_host
from rpmsmith_backend.store.tables import Build, Lease, Task
from rpmsmith_backend.tasks import outbox, usage
from rpmsmith_backend.tasks.origins import POLICIES
from rpmsmith_backend.tasks.stages import STAGES

TOTALS = "totals"
SELECT_LEASE = select(Lease).where(Lease.task_id == bindparam("task_id"))
SELECT_DEPENDENTS = select(Task).where(Task.after == bindparam("build_id"))


def change_state(task: Task, state: State) -> None:
    if state not in TRANSITIONS.get(task.state, ()):
        raise ValueError(f"task {task.key} cannot go from {task.state} to {state}")
    task.state = state
    session = object_session(task)
    with session.no_autoflush if session else nullcontext():  # or the task's row is updated twice
        task.build.state = aggregate_states([sibling.state for sibling in task.build.tasks])


def enter_stage(task: Task, stage: Stage) -> None:
    timestamp = time.time()
    task.stages = get_stage_durations(task, timestamp)
    task.stage, task.stage_started_at, task.crash_score = stage, timestamp, 0
    task.outage = None
    task.is_committed = task.is_committed or STAGES[stage].is_commit_point


def get_stage_durations(task: Task, timestamp: float) -> dict[str, float]:
    if task.stage_started_at is None or task.stage is Stage.FINISH:
        return task.stages
    duration = task.stages.get(task.stage, 0) + max(0, timestamp - task.stage_started_at)
    return {**task.stages, task.stage.value: round(duration, 4)}


def mark_running(session: Session, task: Task) -> None:
    change_state(task, State.RUNNING)
    if task.is_internal:
        return
    outbox.enqueue_frontend_update(session, task)
    outbox.enqueue_bus_message(session, task, outbox.BUILD_START)
    outbox.enqueue_bus_message(session, task, outbox.CHROOT_START)


def find_lease(session: Session, task: Task) -> Lease | None:
    return session.scalar(SELECT_LEASE, {"task_id": task.id})


def record_builder(session: Session, task: Task) -> None:
    """Copy the builder's pool and host from the lease, which is deleted at its release."""
    if lease := find_lease(session, task):
        task.builder_pool = lease.pool.partition("@")[0]
        task.builder_host = get_lease_host(lease.pool, lease.handle)


def detach_lease(session: Session, task: Task) -> None:
    """A lease without a task is released by a cleanup job, even if this process dies. A kept one stays."""
    lease = find_lease(session, task)
    if lease and (lease.kept_until is None or task.state is not State.FAILED):
        lease.detach(time.time())


def finish_task(session: Session, task: Task, reason: Reason | None) -> None:
    # Iteration and not recursion, since a chain of builds linked by `after` may be long.
    pending_endings = [(task, reason)]
    while pending_endings:
        task, reason = pending_endings.pop()
        _end_task(session, task, reason)
        if task.build.state not in FINAL or task.is_internal:
            continue
        outbox.enqueue_build_finished(session, task)
        for dependent in session.scalars(SELECT_DEPENDENTS, {"build_id": task.build_id}).all():
            dependent.after = None
            if task.build.state is State.SUCCEEDED:
                dependent.needs_queueing = True
            else:
                pending_endings.append((dependent, create_dependency_reason(task.build)))


def create_dependency_reason(build: Build) -> Reason:
    return Reason(Code.DEPENDENCY_FAILED, f"It waited for build {build.id}, which ended as {build.state}")


def cancel_task(session: Session, task: Task) -> None:
    """End a pending task now, or request that the slot of an active task ends it."""
    if task.state is State.PENDING:
        finish_task(session, task, CANCELED)
    elif task.state in ACTIVE and STAGES[task.stage].is_cancelable:
        task.cancel_requested = True


def list_unfinished_parts(session: Session, task: Task) -> list[Task]:
    if not (part_ids := task.record.get("part_ids")):
        return []
    return list(session.scalars(select(Task).where(Task.id.in_(part_ids), Task.state.in_(UNFINISHED))))


def _end_task(session: Session, task: Task, reason: Reason | None) -> None:
    change_state(task, reason.code.state if reason else State.SUCCEEDED)
    enter_stage(task, Stage.FINISH)
    task.reason, task.ended_at = reason, time.time()
    if not task.is_internal:
        outbox.enqueue_frontend_update(session, task)
        if POLICIES[task.origin].is_end_announced(task):
            outbox.enqueue_bus_message(session, task, outbox.BUILD_END)
        _update_totals(session, task)
    if task.origin != Origin.EVALUATION:
        usage.record_ended_task(session, task)
    for part in list_unfinished_parts(session, task):
        cancel_task(session, part)
    detach_lease(session, task)
    task.worker_id = task.slot = task.pool = task.after = None


def _update_totals(session: Session, task: Task) -> None:
    """Update the running totals, so that metrics read no history and survive restarts and deletions."""
    totals = Counter(get_value(session, TOTALS, {}))
    totals[f"outcome {task.state} {task.reason_code.blame if task.reason_code else 'none'}"] += 1
    for stage, seconds in task.stages.items():
        totals.update({f"seconds {stage}": seconds, f"runs {stage}": 1})
    set_value(session, TOTALS, dict(totals))
