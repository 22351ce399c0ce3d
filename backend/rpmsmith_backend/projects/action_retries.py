"""Listing the actions that have not succeeded, and running a failed one again."""

from sqlalchemy import select
from sqlalchemy.orm import Session, defer

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.projects import action_queue
from rpmsmith_backend.projects.action_types import ActionGroup, Refetch
from rpmsmith_backend.responses import ActionInfo
from rpmsmith_backend.states import UNFINISHED, State
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.permissions import LOCAL
from rpmsmith_backend.store.tables import Action


def list_open_actions(session: Session, limit: int) -> list[ActionInfo]:
    query = select(Action).where(Action.state.in_((*UNFINISHED, State.FAILED)))
    query = query.options(defer(Action.arguments)).order_by(Action.id.desc()).limit(limit)
    frontend_ids = _map_parts_to_frontend_ids(session)
    actions = []
    for row in session.scalars(query):
        actions.append(action := action_queue.describe_action(row))
        action["frontend_id"], action["result"] = frontend_ids.get(row.id, row.frontend_id), {}
    return actions[::-1]


def retry_action(session: Session, action_id: int) -> Action:
    """A native action continues from its stored result, as after a crash."""
    action = action_queue.get_action(session, action_id, LOCAL)
    if action.state is not State.FAILED:
        raise Conflict(f"action {action_id} has not failed: it is {action.state}")
    if frontend_id := action.frontend_id or _map_parts_to_frontend_ids(session).get(action.id):
        return refetch_action(session, frontend_id)
    action.state, action.error, action.crash_count, action.outage_count = State.PENDING, None, 0, 0
    # The RPMs that a pruning has selected may no longer be superseded.
    action.result = {key: value for key, value in action.result.items() if key != "removed"}
    return action


def refetch_action(session: Session, frontend_id: int) -> Action:
    if not get_installation(session).config.copr:
        raise Conflict("there is no frontend to fetch the action from: the configuration has no [copr] table")
    return action_queue.enqueue_action(session, Refetch(frontend_id), None)


def _map_parts_to_frontend_ids(session: Session) -> dict[int, int | None]:
    groups = session.execute(select(Action.frontend_id, Action.result).filter_by(kind=ActionGroup.kind))
    return {part_id: frontend_id for frontend_id, result in groups for part_id in result["parts"]}
