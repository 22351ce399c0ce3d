"""Queues a frontend's action again, at an operator's request."""

from sqlalchemy.orm import Session

from rpmsmith_backend.copr import action_rows
from rpmsmith_backend.copr.action_parser import parse_action
from rpmsmith_backend.copr.frontend import FrontendClient, FrontendError
from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.projects.action_types import Refetch
from rpmsmith_backend.store.tables import Action
from rpmsmith_worker.actions.context import ActionContext


def refetch_action(context: ActionContext, arguments: Refetch) -> None:
    if "actions" in context.result:
        return
    if not context.installation.config.copr:
        raise Conflict("this worker's configuration has no [copr] table")
    frontend = FrontendClient(context.installation.config.copr)
    try:
        with frontend.detect_outage():
            requests = parse_action(frontend.get(f"action/{arguments.frontend_id}"), frontend)
    except FrontendError as error:  # an unknown id gets status 500
        raise FrontendError(
            f"the frontend has no action {arguments.frontend_id}, or cannot return it: {error}"
        ) from None

    def store_rows(session: Session, action: Action) -> None:
        action.result = {"actions": action_rows.store_retry(session, arguments.frontend_id, requests)}

    context.claim.write(store_rows)
