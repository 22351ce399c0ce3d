"""Evaluations and parts are tasks of builds that no listing shows. Their ids are negative."""

import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.states import FINAL, UNFINISHED, Origin
from rpmsmith_backend.store.database import get_value, set_value
from rpmsmith_backend.store.tables import IS_LISTED, Build
from rpmsmith_backend.tasks import lifecycle

LAST_ID = "last internal build id"
RETENTION = 3600  # seconds


def reserve_internal_id(session: Session) -> int:
    build_id: int = get_value(session, LAST_ID, 0) - 1
    set_value(session, LAST_ID, build_id)
    return build_id


def delete_internal_build(session: Session, build: Build) -> None:
    """One that is running is canceled, and left to `delete_expired_builds`."""
    for task in build.tasks:
        lifecycle.cancel_task(session, task)
    if build.state in FINAL:
        session.delete(build)


def delete_expired_builds(session: Session) -> None:
    """A part is kept until its build has ended, whose provenance names the part's builder."""
    needed_uploads = select(Build.upload).where(
        IS_LISTED, Build.state.in_(UNFINISHED), Build.upload.is_not(None)
    )
    is_unneeded = Build.state.in_(FINAL) & Build.upload.not_in(needed_uploads.correlate(None))
    query = select(Build).where(~IS_LISTED, Build.submitted_at < time.time() - RETENTION)
    query = query.where(is_unneeded | Build.tasks.any(origin=Origin.EVALUATION))
    for build in session.scalars(query).all():
        delete_internal_build(session, build)
