"""Actions: waiting for one, listing them, and running a failed one again."""

from typing import Annotated

from fastapi import APIRouter, Query

from rpmsmith_backend.api.audit_draft import describe_change
from rpmsmith_backend.api.authentication import OPERATOR_ONLY, Reader
from rpmsmith_backend.api.context import RowId, SharedContext, WaitSeconds
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import action_queue, action_retries
from rpmsmith_backend.responses import ActionInfo
from rpmsmith_backend.states import FINAL

router = APIRouter(tags=["actions"])


@router.get("/actions", dependencies=OPERATOR_ONLY)
def list_actions(
    context: SharedContext, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000
) -> list[ActionInfo]:
    """List the newest unfinished and failed actions, oldest first and without their results."""
    with context.database.begin_read() as session:
        return action_retries.list_open_actions(session, limit)


@router.get("/actions/{action_id}")
async def get_action(
    action_id: RowId, context: SharedContext, reader: Reader, wait: WaitSeconds = 0
) -> ActionInfo:
    return await context.poll_until(
        f"action {action_id}",
        lambda session: action_queue.describe_action(action_queue.get_action(session, action_id, reader)),
        lambda action: action["state"] in FINAL,
        wait,
    )


@router.post("/actions/{action_id}/retry", status_code=202, dependencies=OPERATOR_ONLY)
def retry_action(action_id: RowId, context: SharedContext, frontend: bool = False) -> ActionInfo:
    """Run a failed action again. With `frontend`, `action_id` is the Copr frontend's id of any action.

    A frontend's action is fetched again, by an action whose `result.actions` lists those that do its work.
    """
    retry = action_retries.refetch_action if frontend else action_retries.retry_action
    with context.begin_change() as session:
        action = retry(session, action_id)
        describe_change(action=action, project=Project.parse(action.scope) if action.owner else None)
        return action_queue.describe_action(action)
