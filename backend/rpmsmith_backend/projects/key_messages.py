"""Announces a project's new key.

A key is a file, so it cannot change in a transaction. The previous fingerprint is stored before the change,
and replaced by the message after it. A repeated or resumed key change therefore sends the message once.
"""

from sqlalchemy.orm import Session

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.package_lists import select_delivery
from rpmsmith_backend.store.database import get_value, set_value
from rpmsmith_backend.store.tables import KeyValueEntry
from rpmsmith_backend.tasks import outbox

KEY_PREFIX = "previous key of "  # followed by the project's name


def store_previous_key(session: Session, project: Project, fingerprint: str | None) -> None:
    """A fingerprint that an interrupted change has stored is kept: it is the last that consumers know."""
    if fingerprint and not get_value(session, name := f"{KEY_PREFIX}{project}"):
        set_value(session, name, fingerprint)


def announce_key(session: Session, project: Project, fingerprint: str) -> None:
    if entry := session.get(KeyValueEntry, f"{KEY_PREFIX}{project}"):
        session.delete(entry)
        if entry.value != fingerprint and (delivery := select_delivery(session, project)):
            body = {
                "fingerprint": fingerprint,
                "previous_fingerprint": entry.value,
                "what": f"the key of {project} is now {fingerprint}",
            }
            outbox.enqueue_project_message(session, project, outbox.KEY_CHANGED, body, delivery)
