"""Keeps each automatic destination current where no task or action does.

That is after a new `[[publish]]` table, a change by another program, a failure, and a grace period.
Publishing is safe at any time, so the state is only in memory, and a new daemon checks every destination.
"""

import logging
import time
from dataclasses import dataclass
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.config.destination_selection import is_withheld
from rpmsmith_backend.config.destinations import Destination
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.action_queue import BACKGROUND_RANK, enqueue_action
from rpmsmith_backend.projects.action_types import SyncDestination
from rpmsmith_backend.states import UNFINISHED, State
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Action

log = logging.getLogger(__name__)

POLL_INTERVAL = 5
RETRY_INTERVAL, CLEANUP_INTERVAL = 60, 3600


@dataclass(frozen=True)
class _Run:
    action_id: int
    started_at: float
    modification_times: dict[str, int]


class PublishScheduler:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._last_runs: dict[Destination, _Run] = {}

    def run(self) -> None:
        while True:
            try:
                self.enqueue_due_actions(time.monotonic())
            except OSError as error:
                log.warning("Cannot check the published projects for changes: %s", error)
            time.sleep(POLL_INTERVAL)

    def enqueue_due_actions(self, now: float) -> None:
        installation = self._database.installation
        for destination in installation.config.publish:
            if destination.automatic and not is_withheld(installation, destination):
                times = self._read_modification_times(Project.parse(destination.project))
                if self._is_due(self._last_runs.get(destination), times, now) and (
                    action_id := self._database.write_with_retry(partial(_enqueue_sync, destination))
                ):
                    self._last_runs[destination] = _Run(action_id, now, times)

    def _is_due(self, run: _Run | None, modification_times: dict[str, int], now: float) -> bool:
        if not run or run.modification_times != modification_times:
            return True
        query = select(Action.state).filter_by(id=run.action_id)
        has_failed = self._database.read_with_retry(lambda session: session.scalar(query)) is State.FAILED
        return now - run.started_at >= (RETRY_INTERVAL if has_failed else CLEANUP_INTERVAL)

    def _read_modification_times(self, project: Project) -> dict[str, int]:
        layout = self._database.installation.layout
        paths = [layout.get_repomd_file(project, each, devel=False) for each in layout.list_chroots(project)]
        return {
            str(path): path.stat().st_mtime_ns
            for path in (*paths, layout.get_pubkey_file(project))
            if path.exists()
        }


def _enqueue_sync(destination: Destination, session: Session) -> int | None:
    """The action has a queue of its own, so that an outage of `destination` delays no other action."""
    arguments = SyncDestination(destination.destination)
    scope = f"{arguments.kind} {destination.destination}"
    if session.scalar(select(Action.id).where(Action.state.in_(UNFINISHED), Action.scope == scope).limit(1)):
        return None
    action = enqueue_action(session, arguments, None, rank=BACKGROUND_RANK)
    action.scope = scope
    return action.id
