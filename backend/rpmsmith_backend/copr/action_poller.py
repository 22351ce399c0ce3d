"""Fetches a Copr frontend's actions, and reports their results.

The frontend lists an action until it has received the result.
"""

import logging
from collections import Counter
from dataclasses import dataclass
from functools import partial

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import select

from rpmsmith_backend.copr import action_rows
from rpmsmith_backend.copr.action_parser import ActionRequest, parse_action
from rpmsmith_backend.copr.frontend import FrontendClient, FrontendError, RequestRejectedError
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.request import Id
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_backend.store.tables import Action
from rpmsmith_backend.system.daemon_log import escape_control_characters

log = logging.getLogger(__name__)

MAX_QUEUED_ACTIONS = 500  # branching a distribution creates tens of thousands; the rest wait in the frontend
MAX_FETCH_ATTEMPTS = 9  # per action, counted only while the frontend responds to the listing


@dataclass(frozen=True)
class PendingAction:
    id: Id
    priority: int | None = None
    project_owner: str | None = None

    @property
    def rank(self) -> int:
        return max(-100, min(self.priority or 0, 100))


_listing_adapter = TypeAdapter(list[PendingAction])


class ActionPoller:
    def __init__(self, database: Database, redis_client: RedisClient, frontend: FrontendClient) -> None:
        self.database, self.redis_client, self.frontend = database, redis_client, frontend
        self._failed_attempts = Counter[int]()

    def poll(self) -> None:
        finished = self.database.read_with_retry(action_rows.list_finished_actions)
        error = self._send_results(finished) if finished else None
        self._fetch_new_actions()
        # The listing succeeded, so the frontend is up and may be failing on only one of the results.
        if error and len(finished) > 1:
            errors = [self._send_results([action]) for action in finished]
            error = next(filter(None, errors), None)
        if error:
            raise error

    def _send_results(self, actions: list[action_rows.FinishedAction]) -> FrontendError | None:
        try:
            self.frontend.post("update", {"actions": [action.update for action in actions]})
        except FrontendError as error:
            return error
        self.database.write_with_retry(partial(action_rows.mark_reported, actions))
        return None

    def _fetch_new_actions(self) -> None:
        try:
            listing = _listing_adapter.validate_python(self.frontend.get("pending-actions"))
        except ValidationError:
            raise FrontendError("cannot parse the frontend's list of actions") from None
        query = select(Action.frontend_id).where(action_rows.IS_UNREPORTED)
        queued_ids = self.database.read_with_retry(lambda session: set(session.scalars(query)))
        # A blocked owner's actions never run, but would count towards MAX_QUEUED_ACTIONS.
        blocked_owners = self.database.installation.config.scheduling.blocked_owners
        new_actions = [
            action
            for action in listing
            if action.id not in queued_ids and action.project_owner not in blocked_owners
        ]
        deferred_owners: set[str | None] = set()  # an owner's actions keep their order
        for action in _select_actions(new_actions, MAX_QUEUED_ACTIONS - len(queued_ids)):
            if action.project_owner not in deferred_owners and not self._fetch_action(action):
                deferred_owners.add(action.project_owner)

    def _fetch_action(self, action: PendingAction) -> bool:
        """Store the action, as failed if it is invalid. Return False if the next poll must try again."""
        try:
            requests = parse_action(self.frontend.get(f"action/{action.id}"), self.frontend)
            self._store_action(action, requests)
        except (BadRequest, FrontendError) as error:
            self._failed_attempts[action.id] += 1
            is_permanent = isinstance(error, (BadRequest, RequestRejectedError))
            if not is_permanent and self._failed_attempts[action.id] < MAX_FETCH_ATTEMPTS:
                log.warning("Cannot fetch the frontend's action %s yet: %s", action.id, error)
                return False
            log.error("Rejecting the frontend's action %s: %s", action.id, error)
            self._store_action(action, [], escape_control_characters(str(error)))
        self._failed_attempts.pop(action.id, None)
        self.redis_client.notify_change()
        return True

    def _store_action(
        self, action: PendingAction, requests: list[ActionRequest], error: str | None = None
    ) -> None:
        self.database.write_with_retry(
            lambda session: action_rows.store_action(session, action.id, action.rank, requests, error)
        )


def _select_actions(actions: list[PendingAction], free_capacity: int) -> list[PendingAction]:
    """Select the oldest. An urgent action, as for a new project, precedes the actions of other owners."""
    urgent, regular, waiting_owners = [], [], set()
    for action in sorted(actions, key=lambda action: action.id):
        if action.rank < 0 and action.project_owner not in waiting_owners:
            urgent.append(action)
        else:
            regular.append(action)
            waiting_owners.add(action.project_owner)
    return urgent[:MAX_QUEUED_ACTIONS] + regular[: max(0, free_capacity)]
