"""Finds the repositories whose stored package list is out of date, and reads their repodata."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import product

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.layout import ResultsLayout
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import package_lists
from rpmsmith_backend.projects.package_lists import PackageList
from rpmsmith_backend.projects.published_repodata import RepositoryId, find_primary_file, read_packages
from rpmsmith_backend.store.database import Database, get_installation
from rpmsmith_backend.store.tables import PackageListRow

log = logging.getLogger(__name__)


def list_repositories(session: Session, directory: Project) -> dict[RepositoryId, PackageListRow | None]:
    """Return each repository that a project directory may have or has had, with its stored list."""
    chroots = get_installation(session).layout.list_chroots(directory)
    rows = session.scalars(select(PackageListRow).filter_by(project=str(directory)))
    return {
        **{RepositoryId(directory, chroot, devel): None for chroot, devel in product(chroots, (False, True))},
        **{RepositoryId(directory, row.chroot, row.devel): row for row in rows},
    }


def is_outdated(session: Session, repository: RepositoryId, row: PackageListRow | None) -> bool:
    installation = get_installation(session)
    revision = find_primary_file(installation.layout, repository).revision
    if not row:
        return bool(revision)
    chroot_url = package_lists.get_chroot_url(installation, repository)
    delivery = package_lists.select_delivery(session, repository.project)
    return row.revision != revision or package_lists.needs_reset(row, chroot_url, delivery)


def read_list(layout: ResultsLayout, repository: RepositoryId) -> PackageList:
    """Raise Conflict if the repodata is unreadable."""
    primary = find_primary_file(layout, repository)
    rpms = read_packages(repository, primary)
    return PackageList(repository, primary.revision, lambda _: rpms)


def reconcile_directory(database: Database, directory: Project) -> Iterator[RepositoryId]:
    """Update the outdated lists of a project directory, and yield each repository after its update.

    An unreadable repository is logged, and keeps its stored list.
    """

    def list_tracked(session: Session) -> dict[RepositoryId, PackageListRow | None]:
        is_announced = package_lists.select_delivery(session, directory)
        return {key: row for key, row in list_repositories(session, directory).items() if row or is_announced}

    for repository, row in database.read_with_retry(list_tracked).items():
        try:
            if database.read_with_retry(partial(is_outdated, repository=repository, row=row)):
                current = read_list(database.installation.layout, repository)
                database.write_with_retry(partial(package_lists.store_list, current=current))
                yield repository
        except Conflict as error:
            log.warning("The package list is not announced: %s", error)


def list_stored_directories(session: Session, project: Project | None = None) -> set[Project]:
    """Return the directories of `project`, or of all projects, that have a stored list."""
    query = select(PackageListRow.project).distinct()
    return set(map(Project.parse, session.scalars(query.filter_by(scope=str(project)) if project else query)))
