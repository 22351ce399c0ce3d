"""Reconciles a restored database with a results tree that has changed since the backup."""

import dataclasses
from typing import cast

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from rpmsmith_backend.builds.submission import LAST_ID
from rpmsmith_backend.layout import find_highest_build_id
from rpmsmith_backend.responses import PackageInfo
from rpmsmith_backend.states import ACTIVE, CANCELED, UNFINISHED, Stage, State, aggregate_states
from rpmsmith_backend.store.database import get_installation, get_value, set_value
from rpmsmith_backend.store.tables import Action, PackageListRow, ProjectUsage, Task, Worker
from rpmsmith_backend.tasks import lifecycle, outbox
from rpmsmith_createrepo.repository import MARKER
from rpmsmith_signer.header import read_nevra


def reconcile_database(session: Session) -> None:
    installation = get_installation(session)
    highest_id = find_highest_build_id(installation.layout.find_all_chroot_entries())
    set_value(session, LAST_ID, max(highest_id, get_value(session, LAST_ID, 0)))
    session.execute(delete(Worker))
    session.execute(update(ProjectUsage).values(measured_at=0))
    outbox.skip_lost_sequence_numbers(session)
    # Consumers may have seen later changes, so each repository is announced in full again.
    session.execute(update(PackageListRow).values(delivery=None))
    # Repeating a deletion that has run since the backup would delete newer builds.
    session.execute(delete(Action).where(Action.state.in_(UNFINISHED)))
    for task in session.scalars(select(Task).where(Task.state.in_(UNFINISHED))).all():
        result_dir = installation.layout.get_result_dir(task)
        if task.is_internal:  # a part has the result_dir of its parent, which builds the variants alone
            lifecycle.finish_task(session, task, CANCELED)
        elif (result_dir / MARKER).exists():
            _reset_task(session, task, State.RUNNING, Stage.CREATEREPO)  # so it is not built a second time
            nevras = map(read_nevra, sorted(result_dir.glob("*.rpm")))
            task.packages = [cast(PackageInfo, dataclasses.asdict(nevra)) for nevra in nevras]
            task.summary, task.cancel_requested, task.after, task.is_committed = [], False, None, True
            task.attempt, task.started_at = task.attempt or 1, task.started_at or result_dir.stat().st_mtime
        elif task.state in ACTIVE:
            _reset_task(session, task, State.PENDING, Stage.ALLOCATE)
            task.needs_queueing, task.started_at, task.attempt, task.stages = True, None, 0, {}


def _reset_task(session: Session, task: Task, state: State, stage: Stage) -> None:
    """Its builder and its staged files were not in the backup."""
    lifecycle.detach_lease(session, task)
    task.state, task.stage, task.reason = state, stage, None
    task.worker_id = task.slot = task.pool = task.staging = task.stage_started_at = None
    task.build.state = aggregate_states([sibling.state for sibling in task.build.tasks])
