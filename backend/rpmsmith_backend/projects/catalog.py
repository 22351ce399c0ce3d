"""The `projects` table, and the import of projects that are in the results tree but have no row."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import batched, groupby

from sqlalchemy import Select, insert, select, tuple_
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.layout import list_subdirectories
from rpmsmith_backend.names import Project
from rpmsmith_backend.states import UNFINISHED, Origin
from rpmsmith_backend.store.database import Database, get_installation
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.search import match_substring
from rpmsmith_backend.store.tables import Action, ProjectRow, Storage, Task

log = logging.getLogger(__name__)

BATCH_SIZE = 250  # rows per query or transaction
RECENT_PERIOD = 2 * 3600  # seconds; the daemon calls `import_projects` every hour
TIMESTAMP_MARGIN = 5  # seconds by which a filesystem's clock may be behind
PRIMARY_KEY = (ProjectRow.owner, ProjectRow.name)


def find_row(session: Session, project: Project) -> ProjectRow | None:
    return session.get(ProjectRow, (project.owner, project.name))


def get_storage(session: Session, project: Project) -> Storage:
    row = find_row(session, project)
    return row.storage if row else Storage.DISK


def require_disk_storage(session: Session, project: Project) -> None:
    if get_storage(session, project) is not Storage.DISK:
        raise Conflict(f"{project.main} is stored in Pulp, so the results tree has no repodata for it")


def ensure_row(session: Session, project: Project) -> ProjectRow:
    """Return the project's row. A missing one is created as an import would create it."""
    if not (row := find_row(session, project)):
        row = ProjectRow(owner=project.owner, name=project.name, origin=_get_import_origin(session))
        session.add(row)
    return row


def delete_unused_row(session: Session, project: Project, current_action_id: int = 0) -> None:
    """Delete the row unless the project has a directory, or unfinished work besides `current_action_id`.

    A private project keeps its row, so that its events stay hidden, and a later build is private too.
    """
    tasks = select(Task.id).where(Task.state.in_(UNFINISHED), Task.scope == str(project))
    actions = select(Action.id).where(
        Action.state.in_(UNFINISHED), Action.scope == str(project), Action.id != current_action_id
    )
    if (
        (row := find_row(session, project))
        and not row.is_private
        and not session.scalar(tasks.union_all(actions).limit(1))
        and not get_installation(session).layout.list_project_directories(project)
    ):
        session.delete(row)


def select_rows(after: Project | None) -> Select[ProjectRow]:
    """Return the query for the rows that follow `after`, ordered by owner and name."""
    query = select(ProjectRow).order_by(*PRIMARY_KEY)
    return query.where(tuple_(*PRIMARY_KEY) > (after.owner, after.name)) if after else query


def list_projects(
    session: Session, reader: Permissions, after: Project | None, search: str = ""
) -> Iterator[tuple[ProjectRow, list[Project]]]:
    """Yield each row that follows `after` with the project's directories, unless it has none yet."""
    layout = get_installation(session).layout
    full_name = ProjectRow.owner + "/" + ProjectRow.name
    conditions = reader.filter_readable(full_name), match_substring(full_name, search)
    while rows := session.scalars(select_rows(after).where(*conditions).limit(BATCH_SIZE)).all():
        for owner, owner_rows in groupby(rows, lambda row: row.owner):
            directories = defaultdict[str, list[Project]](list)
            for directory in layout.list_owner_directories(owner):
                directories[directory.name].append(directory)
            yield from ((row, directories[row.name]) for row in owner_rows if row.name in directories)
        after = rows[-1].project


def import_projects(database: Database) -> None:
    """Add and delete rows for the projects that another program, such as copr-backend, created or deleted."""
    with database.begin_read() as session:
        query = select(*PRIMARY_KEY).where(ProjectRow.origin.is_distinct_from(Origin.NATIVE))
        imported = {Project(owner, name) for owner, name in session.execute(query)}
    try:
        for project in imported - _import_owners(database, changed_after=0):
            with database.begin_write() as session:
                delete_unused_row(session, project)
    except OSError as error:
        log.warning("Cannot scan the results tree for projects: %s", error)


def import_recent_projects(database: Database, scanned_at: float = 0) -> None:
    """Add the rows that `import_projects`, and a call that began at `scanned_at`, may have missed.

    Unchanged owners are not scanned.
    """
    now = time.time()
    changed_after = scanned_at - TIMESTAMP_MARGIN if scanned_at <= now else 0
    _import_owners(database, max(changed_after, now - RECENT_PERIOD))


def _import_owners(database: Database, changed_after: float) -> set[Project]:
    """Insert the missing rows, and return the projects found. The scan may be slow, so it holds no lock."""
    layout, projects = database.installation.layout, set[Project]()
    for owner in list_subdirectories(layout.root):
        with suppress(PermissionError, FileNotFoundError):  # such as lost+found
            if (layout.root / owner).stat().st_ctime > changed_after:
                projects.update(directory.main for directory in layout.list_owner_directories(owner))
    for batch in batched(sorted(projects, key=str), BATCH_SIZE, strict=False):
        with database.begin_read() as session:
            if not _list_missing_rows(session, batch):
                continue
        with database.begin_write() as session:
            if rows := _list_missing_rows(session, batch):
                session.connection().execute(
                    insert(ProjectRow).values(origin=_get_import_origin(session)), rows
                )
    return projects


def _list_missing_rows(session: Session, projects: Sequence[Project]) -> list[dict[str, str]]:
    keys = {(project.owner, project.name) for project in projects}
    owners, names = zip(*keys, strict=True)
    query = select(*PRIMARY_KEY).where(ProjectRow.owner.in_(owners), ProjectRow.name.in_(names))
    return [
        {"owner": owner, "name": name} for owner, name in keys.difference(map(tuple, session.execute(query)))
    ]


def _get_import_origin(session: Session) -> Origin | None:
    return Origin.COPR if get_installation(session).config.copr else None
