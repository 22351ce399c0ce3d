"""The packages that a project's repositories list."""

import threading
from typing import Annotated

from fastapi import APIRouter, Query
from sqlalchemy.orm import Session

from rpmsmith_backend.api.authentication import Reader
from rpmsmith_backend.api.context import Context, Search, SharedContext
from rpmsmith_backend.api.projects import AnyProject
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.projects import catalog, list_reconciliation, operations, package_lists, package_query
from rpmsmith_backend.projects.published_repodata import RepositoryId
from rpmsmith_backend.projects.repository_messages import select_publishing_tasks
from rpmsmith_backend.responses import PackagePage
from rpmsmith_backend.states import Stage
from rpmsmith_backend.store.tables import PackageListRow

router = APIRouter(tags=["projects"])

_read_lock = threading.Lock()  # so that concurrent requests do not each parse the same repodata


@router.get("/projects/{owner}/{name}/packages")
def list_packages(
    project: AnyProject,
    context: SharedContext,
    reader: Reader,
    chroot: str | None = None,
    devel: Annotated[bool, Query(description="List the devel repositories instead")] = False,
    package: Annotated[
        str | None, Query(alias="name", pattern="^[^\\x00]*$", description="An RPM's name")
    ] = None,
    search: Search = "",
    latest: Annotated[bool, Query(description="Only the highest version of each name and arch")] = False,
    after: Annotated[str | None, Query(description="A page's `next_after`")] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> PackagePage:
    """List the RPMs that clients see, ordered by chroot, name, architecture and version."""

    def list_selected(session: Session) -> dict[RepositoryId, PackageListRow | None]:
        repositories = list_reconciliation.list_repositories(session, project).items()
        return {key: row for key, row in repositories if key.devel == devel and chroot in (None, key.chroot)}

    with context.database.begin_read() as session:
        # A project whose visibility has been set needs no build.
        if project.suffix or not (
            catalog.find_row(session, project) and reader.can_read(session, str(project))
        ):
            operations.require_project(session, project, reader)
        catalog.require_disk_storage(session, project)
        if chroot is not None and chroot not in context.installation.layout.list_chroots(project):
            raise NotFound(f"{project} has no chroot {chroot!r}")
        outdated = [key for key, row in list_selected(session).items() if _needs_reading(session, key, row)]
    for repository in outdated:
        _store_list(context, repository)
    with context.database.begin_read() as session:
        lists = [row for row in list_selected(session).values() if row]
        return package_query.list_packages(
            session, lists, name=package, search=search, latest=latest, after=after, limit=limit
        )


def _needs_reading(session: Session, repository: RepositoryId, row: PackageListRow | None) -> bool:
    """A task that has switched the repodata is about to store the list, and needs no parsing for that."""
    publishing = select_publishing_tasks(repository).filter_by(stage=Stage.CREATEREPO).limit(1)
    return list_reconciliation.is_outdated(session, repository, row) and not (
        row and session.scalar(publishing)
    )


def _store_list(context: Context, repository: RepositoryId) -> None:
    with _read_lock:
        with context.database.begin_read() as session:
            if not _needs_reading(session, repository, package_lists.find_row(session, repository)):
                return
        current = list_reconciliation.read_list(context.installation.layout, repository)
        with context.database.begin_write() as session:
            package_lists.store_list(session, current)
    context.redis_client.notify_progress("events")
