"""Enqueues the next resign action of each unfinished key change: after a grace period, or after a failure.

A resign action is safe at any time, so the deadlines are only in memory. A new daemon resumes immediately.
"""

import time
from dataclasses import dataclass
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.action_queue import enqueue_action
from rpmsmith_backend.projects.action_types import Resign
from rpmsmith_backend.states import ACTIVE, UNFINISHED, State
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Action, ProjectRow, Task

POLL_INTERVAL = 1
MIN_RETRY_DELAY, MAX_RETRY_DELAY = 2, 300
# The action is exclusive, so new builds would wait behind it for the running ones. For this many seconds
# after its deadline, it is enqueued only while the project has no running task.
IDLE_TIMEOUT = 3600
SELECT_RESIGN_ACTIONS = select(Action).where(Action.state.in_(State), Action.kind == Resign.kind)
SELECT_RESIGNING_PROJECTS = select(ProjectRow).where(ProjectRow.is_resigning)


@dataclass(frozen=True)
class _Deadline:
    action_id: int | None  # the project's last resign action
    due_at: float
    retry_delay: float = 0  # 0 unless that action failed


class KeyChangeResumer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._deadlines: dict[Project, _Deadline] | None = None

    def run(self) -> None:
        while True:
            self.enqueue_due_actions(time.monotonic())
            time.sleep(POLL_INTERVAL)

    def enqueue_due_actions(self, now: float) -> None:
        last_actions = self._database.read_with_retry(_find_last_actions)
        self._deadlines = {
            project: self._get_deadline(project, action, now) for project, action in last_actions.items()
        }
        for project, deadline in self._deadlines.items():
            action, overdue = last_actions[project], now - deadline.due_at
            if overdue < 0 or (action and action.state in UNFINISHED):
                continue
            if overdue >= IDLE_TIMEOUT or self._database.read_with_retry(partial(_is_idle, project)):
                self._database.write_with_retry(partial(_enqueue_resign, project))

    def _get_deadline(self, project: Project, action: Action | None, now: float) -> _Deadline:
        previous = (self._deadlines or {}).get(project, _Deadline(None, now))
        if not action or action.state in UNFINISHED or action.id == previous.action_id:
            return previous
        if self._deadlines is None:
            return _Deadline(action.id, now)
        if action.state is State.SUCCEEDED:
            return _Deadline(action.id, now + self._database.installation.config.signing.grace_period)
        delay = min(max(2 * previous.retry_delay, MIN_RETRY_DELAY), MAX_RETRY_DELAY)
        return _Deadline(action.id, now + delay, delay)


def _find_last_actions(session: Session) -> dict[Project, Action | None]:
    """Return the last resign action of each project whose key change is unfinished."""
    return {
        row.project: session.scalar(
            SELECT_RESIGN_ACTIONS.where(Action.scope == str(row.project)).order_by(Action.id.desc()).limit(1)
        )
        for row in session.scalars(SELECT_RESIGNING_PROJECTS).all()
    }


def _is_idle(project: Project, session: Session) -> bool:
    query = select(Task.id).where(Task.state.in_(ACTIVE), Task.scope == str(project))
    return session.scalar(query.limit(1)) is None


def _enqueue_resign(project: Project, session: Session) -> None:
    enqueue_action(session, Resign(project, rotate=False, is_resumed=True), project, exclusive=True)
