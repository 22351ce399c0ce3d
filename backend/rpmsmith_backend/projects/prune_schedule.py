"""The time at which each project's pruned RPMs are due for deletion."""

import time

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.action_queue import enqueue_action
from rpmsmith_backend.projects.action_types import DeletePruned
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_backend.store.database import Database, get_installation, set_value
from rpmsmith_backend.store.tables import Action, KeyValueEntry

KEY_PREFIX = "pruned RPMs of "  # followed by the project's name; the value is the due time
RETRY_DELAY = 300


def schedule_deletion(session: Session, project: Project, delay: float | None) -> None:
    """With `delay=None`, `project` has no pruned RPM left."""
    key = f"{KEY_PREFIX}{project.main}"
    if delay is None:
        session.execute(delete(KeyValueEntry).filter_by(name=key))
    else:
        set_value(session, key, time.time() + delay)


def enqueue_due_deletions(database: Database) -> None:
    def enqueue_deletions(session: Session) -> None:
        unfinished = select(Action.scope).where(
            Action.state.in_(UNFINISHED), Action.kind == DeletePruned.kind
        )
        queued_scopes = set(session.scalars(unfinished))
        for project in _list_due_projects(session):
            schedule_deletion(session, project, RETRY_DELAY)  # a successful action replaces this
            if str(project) not in queued_scopes:
                enqueue_action(session, DeletePruned(project), project)

    if database.read_with_retry(_list_due_projects):
        database.write_with_retry(enqueue_deletions)


def _list_due_projects(session: Session) -> list[Project]:
    """A due time beyond the longest delay means that the clock or the grace period has been changed."""
    max_delay = max(get_installation(session).config.signing.grace_period, RETRY_DELAY)
    entries = session.scalars(select(KeyValueEntry).where(KeyValueEntry.name.startswith(KEY_PREFIX))).all()
    return [
        Project.parse(entry.name.removeprefix(KEY_PREFIX))
        for entry in entries
        if not 0 < entry.value - time.time() <= max_delay
    ]
