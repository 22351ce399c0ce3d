"""The rows of a Copr frontend's actions.

They are deleted once the frontend has the result. Those of a failed or a retried action are kept for the
operator, marked with `is_reported`.
"""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session, defer

from rpmsmith_backend.copr.action_parser import ActionRequest
from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.projects import action_queue, ownership
from rpmsmith_backend.projects.action_types import (
    ActionGroup,
    DeleteBuilds,
    DeleteChroot,
    DeleteProject,
    Fork,
)
from rpmsmith_backend.states import FINAL, UNFINISHED, Origin, State
from rpmsmith_backend.store.tables import Action, Task
from rpmsmith_backend.tasks import lifecycle

SUCCESS, FAILURE = 1, 2  # the frontend's result codes
MAX_MESSAGE_LENGTH = 1000
ACTIONS = select(Action).options(defer(Action.arguments))
IS_UNREPORTED = Action.frontend_id.is_not(None) & ~Action.is_reported
RETRY_KEY = "is_retry"  # in the result of the row that has the `frontend_id`


@dataclass(frozen=True)
class FinishedAction:
    update: dict[str, Any]  # for the frontend
    row_ids: list[int]
    is_kept: bool


def store_action(
    session: Session, frontend_id: int, rank: int, requests: list[ActionRequest], error: str | None = None
) -> Action | None:
    """Return the row that has `frontend_id`, or None if the action is already queued."""
    if previous := session.scalar(ACTIONS.filter_by(frontend_id=frontend_id)):
        if not previous.is_reported:
            return None
        _delete_rows(session, previous)
    rows = [_enqueue_request(session, request, rank) for request in requests]
    if len(rows) == 1:
        rows[0].frontend_id = frontend_id
        return rows[0]
    group = action_queue.enqueue_action(session, ActionGroup(), None)
    group.frontend_id, group.result = frontend_id, {"parts": [row.id for row in rows]}
    group.state, group.error = State.FAILED if error else State.SUCCEEDED, error
    return group


def store_retry(session: Session, frontend_id: int, requests: list[ActionRequest]) -> list[int]:
    """Queue an action that the frontend no longer lists, and return the ids of its rows."""
    previous = session.scalar(ACTIONS.filter_by(frontend_id=frontend_id))
    if previous and all(row.state in FINAL for row in _list_rows(session, previous)):
        previous.is_reported = True
    if not (action := store_action(session, frontend_id, 0, requests)):
        raise Conflict(f"the frontend's action {frontend_id} has not finished")
    action.result = {**action.result, RETRY_KEY: True}
    return [row.id for row in _list_rows(session, action)]


def list_finished_actions(session: Session) -> list[FinishedAction]:
    finished = []
    for action in session.scalars(ACTIONS.where(IS_UNREPORTED, Action.state.in_(FINAL))):
        rows = _list_rows(session, action)
        if all(row.state in FINAL for row in rows):
            error = next((row.error for row in rows if row.state is State.FAILED), None)
            body: dict[str, Any] = {"id": action.frontend_id, "result": FAILURE if error else SUCCESS}
            if message := error or "; ".join(filter(None, (row.result.get("warning") for row in rows))):
                body["message"] = message[:MAX_MESSAGE_LENGTH]
            is_kept = bool(error) or RETRY_KEY in action.result
            finished.append(FinishedAction(body, [row.id for row in rows], is_kept))
    return finished


def mark_reported(actions: list[FinishedAction], session: Session) -> None:
    for action in actions:
        statement = update(Action).values(is_reported=True) if action.is_kept else delete(Action)
        session.execute(statement.where(Action.id.in_(action.row_ids)))


def delete_unstarted_actions(session: Session) -> None:
    """Call this at startup: another backend may have run them, and the frontend lists the rest again."""
    for action in session.scalars(ACTIONS.where(IS_UNREPORTED)).all():
        states = {row.state for row in _list_rows(session, action)}
        if states & set(UNFINISHED) == {State.PENDING} and RETRY_KEY not in action.result:
            _delete_rows(session, action)


def _delete_rows(session: Session, action: Action) -> None:
    for row in _list_rows(session, action):
        session.delete(row)
    session.flush()


def _enqueue_request(session: Session, request: ActionRequest, rank: int) -> Action:
    project, arguments = request.project, request.arguments
    ownership.claim_for_frontend(session, project, request.storage)
    unfinished = select(Task).where(Task.state.in_(UNFINISHED), Task.origin == Origin.COPR)
    tasks = session.scalars(unfinished.filter_by(scope=str(project.main))).all()
    # An exclusive action delays all of the project's builds, so it is used only where a task is affected.
    exclusive, canceled_ids = False, set[int]()
    match arguments:
        case Fork():
            ownership.reject_native(session, arguments.source)
        case DeleteBuilds():
            canceled_ids = {task.build_id for task in tasks}.intersection(arguments.build_ids)
            exclusive = len(canceled_ids) > 1  # an action can wait for only one build
        case DeleteChroot():
            exclusive = any(task.chroot == arguments.chroot for task in tasks)
        case DeleteProject():
            exclusive = not {project, *(task.project for task in tasks)}.isdisjoint(
                arguments.directories or ()
            )
    for task in tasks:
        if task.build_id in canceled_ids:
            lifecycle.cancel_task(session, task)
    action = action_queue.enqueue_action(
        session, arguments, project, rank=rank, exclusive=exclusive, build_id=min(canceled_ids, default=None)
    )
    action.storage = request.storage
    return action


def _list_rows(session: Session, action: Action) -> list[Action]:
    """Return `action` and, if it is a group, its members."""
    if action.kind != ActionGroup.kind:
        return [action]
    return [action, *session.scalars(ACTIONS.where(Action.id.in_(action.result["parts"])))]
