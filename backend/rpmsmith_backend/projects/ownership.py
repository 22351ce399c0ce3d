"""Keeps native builds and a Copr frontend's builds in separate projects and separate id ranges."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import ConfigError, Conflict
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog
from rpmsmith_backend.states import Origin
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import IS_LISTED, Build, ProjectRow, Storage, Task

FIRST_NATIVE_ID = 1_000_000_000  # if a frontend is configured; lower build ids are the frontend's


def get_origin(session: Session, project: Project) -> Origin:
    """Return who manages an existing project. A frontend manages all that are not stored as native."""
    has_frontend = bool(get_installation(session).config.copr)
    return Origin.COPR if has_frontend and not _is_stored_as_native(session, project) else Origin.NATIVE


def claim_native(session: Session, project: Project, *, is_private: bool | None = None) -> ProjectRow:
    """Store the project as native, before a native build or action writes to it.

    `is_private` applies only to a new project, and defaults to `private_by_default`.
    """
    main = project.main
    if get_origin(session, main) is Origin.COPR and (
        catalog.find_row(session, main)
        or get_installation(session).layout.get_project_dir(main).exists()
        or session.scalar(select(Build.id).filter_by(project=str(main)).where(IS_LISTED).limit(1)) is not None
    ):
        raise Conflict(f"{main} is a project of the Copr frontend: use the frontend, or another name")
    installation, is_new = get_installation(session), not catalog.find_row(session, main)
    row = catalog.ensure_row(session, main)
    row.origin = Origin.NATIVE
    if is_new:
        is_private = installation.config.private_by_default if is_private is None else is_private
        if is_private and not installation.layout.list_project_directories(main):
            installation.layout.set_private(main, True)
        row.is_private = installation.layout.is_private(main)
    return row


def claim_for_frontend(session: Session, project: Project, storage: Storage | None = None) -> None:
    """Store the project as the frontend's, before one of its tasks or actions writes to it."""
    reject_native(session, project)
    row = catalog.ensure_row(session, project)
    row.origin = Origin.COPR
    if storage:
        row.storage = storage


def reject_native(session: Session, project: Project) -> None:
    if _is_stored_as_native(session, project):
        raise Conflict(f"{project.main} is a native project of this backend")


def check_ids(session: Session) -> None:
    """Raise ConfigError if a frontend is configured and a native build has an id in its range."""
    query = select(Task.build_id).where(Task.origin == Origin.NATIVE, Task.build_id < FIRST_NATIVE_ID)
    if get_installation(session).config.copr and (build_id := session.scalar(query.limit(1))) is not None:
        raise ConfigError(
            f"native build {build_id} has an id that the Copr frontend may use too: "
            "delete the native builds first, or use a new state directory"
        )


def _is_stored_as_native(session: Session, project: Project) -> bool:
    row = catalog.find_row(session, project)
    return row is not None and row.origin is Origin.NATIVE
