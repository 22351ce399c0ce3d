"""An evaluation asks each chroot's rpm about some specs. It is stored as an internal build."""

import dataclasses

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from rpmsmith_backend.builds import submission
from rpmsmith_backend.builds.internal_builds import reserve_internal_id
from rpmsmith_backend.builds.views import Views, describe_reason
from rpmsmith_backend.errors import BadRequest, Conflict, NotFound
from rpmsmith_backend.request import BuildRequest
from rpmsmith_backend.responses import ChrootEvaluation, EvaluationInfo
from rpmsmith_backend.states import FINAL, UNFINISHED, Origin
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.tables import Build, Task

RANK = -1000  # before every priority
BASE_TIMEOUT, TIMEOUT_PER_SPEC = 900, 1  # seconds; mock may have to install its root first
MAX_UNFINISHED_TASKS_PER_OWNER = 1000


def submit_evaluation(session: Session, request: BuildRequest, caller: Permissions) -> Build:
    if request.rpms:
        raise BadRequest("rpms cannot be evaluated: expected variants")
    request = dataclasses.replace(
        request,
        variants=submission.name_variants(request.variants),
        labels={},
        scratch=False,
        keep=False,
        keep_time=None,
    )
    build = submission.create_build(session, reserve_internal_id(session), request, caller)
    owner = build.target.owner
    unfinished = select(func.count()).where(Task.state.in_(UNFINISHED), Task.origin == Origin.EVALUATION)
    if (session.scalar(unfinished.where(Task.owner == owner)) or 0) >= MAX_UNFINISHED_TASKS_PER_OWNER:
        raise Conflict(f"{owner} has {MAX_UNFINISHED_TASKS_PER_OWNER} unfinished evaluations")
    for task in build.tasks:
        task.origin, task.rank, task.key = Origin.EVALUATION, RANK, f"evaluation{task.key}"
        task.timeout = min(task.timeout, BASE_TIMEOUT + TIMEOUT_PER_SPEC * len(request.variants))
    session.add(build)
    session.flush()
    return build


def get_evaluation(session: Session, evaluation_id: int, caller: Permissions) -> Build:
    """Only its submitter finds it, since its results may contain the values of `environment`."""
    build = session.get(Build, -evaluation_id)
    if not build or build.tasks[0].origin != Origin.EVALUATION or not _is_submitter(caller, build):
        raise NotFound(f"there is no evaluation {evaluation_id}")
    return build


def _is_submitter(caller: Permissions, build: Build) -> bool:
    """A new token, with fewer permissions, can have the name of a revoked one."""
    return caller.token_name == build.token_name and caller.has_owner(build.owner) and not caller.is_read_only


def describe_evaluation(views: Views, build: Build) -> EvaluationInfo:
    chroots = [
        ChrootEvaluation(
            chroot=task.chroot,
            waiting=views.get_waiting_reason(task),
            reason=describe_reason(task.reason) if task.reason and task.state in FINAL else None,
            specs=task.record.get("specs", []) if build.state in FINAL else [],
        )
        for task in build.tasks
    ]
    return EvaluationInfo(id=-build.id, state=build.state, chroots=chroots)
