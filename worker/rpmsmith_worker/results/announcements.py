"""Passes each new package list from the repodata's index to the database and the outbox."""

from collections.abc import Callable
from functools import partial

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import destination_messages, list_reconciliation, package_lists
from rpmsmith_backend.projects.package_lists import PackageList
from rpmsmith_backend.projects.published_repodata import RepositoryId, Rpm
from rpmsmith_backend.responses import PublishedChroot
from rpmsmith_backend.store.database import Database
from rpmsmith_createrepo.change import Publication


class Announcer:
    def __init__(self, database: Database, notify_progress: Callable[[str], None]) -> None:
        self._database, self._wake_readers = database, partial(notify_progress, "events")

    def announce_publication(
        self, project: Project, chroot: str, devel: bool, publication: Publication
    ) -> None:
        current = convert_publication(project, chroot, devel, publication)
        self._database.write_with_retry(partial(package_lists.record_publication, current=current))
        self._wake_readers()

    def announce_switch(self, project: Project, published: PublishedChroot) -> None:
        self._database.write_with_retry(
            partial(destination_messages.announce_switch, project=project, published=published)
        )
        self._wake_readers()

    def reconcile_project(self, project: Project) -> None:
        """Announce the changes that were no publish, such as a deletion, and those that a crash has left."""
        directories = self._database.read_with_retry(
            partial(list_reconciliation.list_stored_directories, project=project)
        )
        directories.update(self._database.installation.layout.list_project_directories(project))
        for directory in sorted(directories, key=str):
            self.reconcile_directory(directory)

    def reconcile_directory(self, directory: Project) -> None:
        for _ in list_reconciliation.reconcile_directory(self._database, directory):
            self._wake_readers()


def convert_publication(project: Project, chroot: str, devel: bool, publication: Publication) -> PackageList:
    return PackageList(
        RepositoryId(project, chroot, devel),
        publication.checksum,
        lambda hrefs: [Rpm.parse(fields) for fields in publication.list_packages(hrefs)],
        publication.previous_checksum,
        publication.changed_hrefs,
    )
