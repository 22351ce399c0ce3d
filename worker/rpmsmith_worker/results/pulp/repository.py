"""Repositories in Pulp, which stores the RPMs and generates unsigned repodata. The logs stay on disk."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING

from rpmsmith_backend.layout import COMPS, DEVEL, list_subdirectories, parse_result_directory_name
from rpmsmith_backend.names import SOURCE_BUILDS, Project
from rpmsmith_backend.projects.pulp_paths import get_base_path
from rpmsmith_backend.store.database import Database
from rpmsmith_createrepo.package import Package
from rpmsmith_createrepo.repository import PackageEntry
from rpmsmith_osutil.files import remove_tree
from rpmsmith_worker.results.chroot_repository import (
    ChrootRepository,
    PackagesByDirectory,
    RepositoryStorage,
    ResignResult,
    VerifyClaim,
)
from rpmsmith_worker.results.disk_repository import DiskStorage
from rpmsmith_worker.results.pulp import comps, distributions, packages
from rpmsmith_worker.results.pulp.connection import PulpConnection
from rpmsmith_worker.results.pulp.distributions import ChrootObjects, ServedPublication
from rpmsmith_worker.results.pulp.packages import Unit
from rpmsmith_worker.results.pulp.redirects import set_redirect
from rpmsmith_worker.results.pulp.references import Reference, ReferenceTable, delete_references
from rpmsmith_worker.results.pulp.updates import References, Update
from rpmsmith_worker.results.results_tree import ResultsTree

if TYPE_CHECKING:
    from rpmsmith_signer.signer import Key

BUILDS_PER_UPDATE = 500  # Pulp times out on a request with tens of thousands of units


@dataclass(frozen=True)
class PulpEntry(PackageEntry):
    unit: Unit
    base_path: str  # of a distribution that serves it


class PulpStorage(RepositoryStorage):
    def __init__(self, tree: ResultsTree, database: Database) -> None:
        self._tree, self._connection, self._disk = tree, PulpConnection(database), DiskStorage(tree)

    def check_configured(self) -> None:
        self._connection.client  # noqa: B018

    def open_repository(
        self, project: Project, chroot: str, verify_claim: VerifyClaim, *, appstream: bool = False
    ) -> ChrootRepository:
        if chroot == SOURCE_BUILDS:
            return self._disk.open_repository(project, chroot, verify_claim)
        return PulpRepository(self._tree, project, chroot, verify_claim, self._connection)

    def delete_external_data(self, project: Project, chroot: str | None, verify_claim: VerifyClaim) -> None:
        client, name = self._connection.client, f"{project}/{chroot or ''}"
        verify_claim()
        distributions.delete_objects(client, name, is_prefix=not chroot)
        delete_references(self._connection.database, name, is_prefix=not chroot)
        if not chroot and not project.suffix:
            set_redirect(client.config.redirect_file, project, is_listed=False)
        self._disk.delete_external_data(project, chroot, verify_claim)  # from before a migration


class PulpRepository(ChrootRepository):
    def __init__(
        self,
        tree: ResultsTree,
        project: Project,
        chroot: str,
        verify_claim: VerifyClaim,
        connection: PulpConnection,
    ) -> None:
        super().__init__(tree, project, chroot, verify_claim)
        self._connection, self._name = connection, f"{project}/{chroot}"
        self._table = ReferenceTable(connection.database, self._name)
        self._lock = partial(connection.lock_chroot, self._name, self.path)

    def exists(self, *, devel: bool = False) -> bool:
        base_path = get_base_path(self.project, self.chroot, devel=devel)
        return distributions.fetch_revision(self._connection.client, base_path) is not None

    def list_builds(self, *, include_devel: bool, read_only: bool = False) -> PackagesByDirectory:
        return self._find_entries(list_subdirectories(self.path), list_all=True, include_devel=include_devel)

    def find_builds(self, directory_names: Collection[str]) -> PackagesByDirectory:
        return self._find_entries(directory_names, list_all=False, include_devel=True)

    def list_hrefs(self) -> set[str]:
        return {rpm.href for rpms in self.list_builds(include_devel=True).values() for rpm in rpms}

    def may_list(self, directory_name: str) -> bool:
        return bool(self._table.find_by_builds([_get_build_id(directory_name)]))

    def copy_rpms(self, rpms: Sequence[PackageEntry], destination_dir: Path) -> list[Path]:
        def download_rpm(rpm: PulpEntry) -> Path:
            return packages.download_rpm(self._connection.client, rpm.base_path, rpm.unit, destination_dir)

        return self._connection.run_transfers(download_rpm, map(_require_entry, rpms))

    def create(self, *, devel: bool = False) -> None:
        if self.exists(devel=devel):
            self._write_pubkey()
            self._replace_local_repodata()
        else:
            self._update_objects(lambda _: None, devel=devel)

    def add_packages(self, directory_name: str, rpms: Sequence[Package], /, *, devel: bool) -> None:
        """A repeated call uploads only the files that Pulp lacks."""
        self._write_pubkey()
        found = packages.find_units(self._connection.client, "pkgId", (rpm.checksum for rpm in rpms))
        stored = {unit.checksum: unit for unit in found}
        with self._connection.track_uploads(self._name):
            added = self._upload(self.path / rpm.href for rpm in rpms if rpm.checksum not in stored)
        added |= {Reference.create(_get_build_id(directory_name), unit): unit for unit in stored.values()}
        self._apply(Update(self._verify_claim, added, {} if devel else added, devel=devel))

    def delete_redundant_rpms(self, directory_name: str) -> None:
        for rpm in (self.path / directory_name).glob("*.rpm"):
            rpm.unlink(missing_ok=True)

    def add_builds(self, directory_names: Sequence[str], staging_dir: Path) -> None:
        # An earlier run has added these, and may have been killed before they were public.
        unstaged = self.find_builds([name for name in directory_names if not (staging_dir / name).exists()])
        added = self._upload(rpms := sorted(staging_dir.glob("*/*.rpm")))
        for rpm in rpms:
            rpm.unlink()
        self._add_references(added | _get_references(unstaged), staging_dir)

    def share_builds(self, source_chroot: str, builds: PackagesByDirectory, staging_dir: Path) -> None:
        self._add_references(_get_references(builds), staging_dir)

    def regenerate(self, *, devel: bool, ends_devel_mode: bool = False) -> None:
        release = partial(ChrootObjects.release, unpin=ends_devel_mode)
        self._update_objects(ChrootObjects.pin if devel else release, devel=devel)

    def update_urls(self, *, devel: bool) -> None:
        """Pulp's repodata has only relative URLs."""

    def unlist(self, paths: Sequence[str]) -> None:
        for batch in batched(paths, BUILDS_PER_UPDATE, strict=False):
            self._apply(Update(self._verify_claim, removed=batch))

    def resign(self, key: Key, staging_dir: Path, *, check_all: bool = True) -> ResignResult:
        """One update replaces all units. A file keeps its URL, so there can be no grace period."""
        from rpmsmith_worker.results.pulp.resigning import UnitResigner  # imports the signer, which is slow

        with self._lock() as updater:
            if not (objects := updater.objects).exists:
                return ResignResult(0, [], is_complete=True)
            objects.create(devel=False)
            objects.publish()
            resigner = UnitResigner(self._connection, self._tree.signer, key, self.chroot, staging_dir)
            latest, pinned = (
                resigner.resign_units(updater.find_references(version, None), objects.get_base_path(version))
                if version
                else {}
                for version in (objects.latest_version, objects.pinned_version)
            )
            self._verify_claim()
            # A shadowed unit has the old signature, so it must never be listed again.
            listed = {reference[:2] for reference in latest | pinned}
            self._table.delete([each for each in self._table.list_all() if each[:2] not in listed])
            update = Update(self._verify_claim, latest, pinned, removed=list(resigner.rejections))
            updater.apply([update])
        self._wait_until_served(update.served)
        return ResignResult(len(latest | pinned), list(resigner.rejections.values()), is_complete=True)

    def _publish_comps(self) -> None:
        client, path = self._connection.client, self.path / COMPS
        hrefs = comps.upload_comps(client, path) if path.exists() else set()
        self._update_objects(partial(comps.replace_comps, client, hrefs), devel=False)

    def _find_entries(
        self, directory_names: Collection[str], *, list_all: bool, include_devel: bool
    ) -> PackagesByDirectory:
        """With `list_all`, this includes the builds whose result directories copr-backend has pruned."""
        names = {build_id: name for name in directory_names if (build_id := _get_build_id(name))}
        if not names and not list_all:
            return {}
        entries: dict[str, PulpEntry] = {}
        with self._lock() as updater:
            if not (objects := updater.objects).exists:
                return {}
            public_version = objects.pinned_version or objects.latest_version
            for version in dict.fromkeys([public_version, *[objects.latest_version] * include_devel]):
                for reference, unit in updater.find_references(version, None if list_all else names).items():
                    href = f"{names.get(reference.build_id, f'{reference.build_id:08}')}/{unit.file_name}"
                    entries.setdefault(href, _create_entry(href, unit, objects.get_base_path(version)))
        builds: PackagesByDirectory = {}
        for href in sorted(entries):
            builds.setdefault(href.partition("/")[0], []).append(entries[href])
        return builds

    def _upload(self, rpms: Iterable[Path]) -> References:
        """Each of `rpms` is in a directory with the name of its result directory."""

        def upload_rpm(rpm: Path) -> tuple[Reference, Unit]:
            build_id = _get_build_id(rpm.parent.name)
            unit = packages.upload_rpm(self._connection.client, rpm, build_id, self.chroot)
            return Reference.create(build_id, unit), unit

        return dict(self._connection.run_transfers(upload_rpm, rpms))

    def _add_references(self, references: References, staging_dir: Path) -> None:
        self._write_pubkey()
        self.move_in(staging_dir)
        build_ids = sorted({reference.build_id for reference in references})
        for batch in map(set, list(batched(build_ids, BUILDS_PER_UPDATE, strict=False)) or [()]):
            added = {reference: unit for reference, unit in references.items() if reference.build_id in batch}
            self._apply(Update(self._verify_claim, added, added))

    def _apply(self, update: Update) -> None:
        self._connection.apply_update(self._name, self.path, update)
        self._wait_until_served(update.served)

    def _update_objects(self, change: Callable[[ChrootObjects], None], *, devel: bool) -> None:
        self._write_pubkey()
        with self._lock() as updater:
            self._verify_claim()
            updater.objects.create(devel=devel)
            change(updater.objects)
            served = updater.objects.publish()
        self._wait_until_served(served)

    def _wait_until_served(self, publications: Sequence[ServedPublication]) -> None:
        if publications:
            self._replace_local_repodata()
        for publication in publications:
            publication.wait_until_served(self._connection.client)

    def _write_pubkey(self) -> None:
        self._tree.write_pubkey(self.project)
        self.path.mkdir(exist_ok=True)  # so that the project's chroots can be listed without Pulp

    def _replace_local_repodata(self) -> None:
        """A project that was migrated from disk still has repodata there, which would hide Pulp's."""
        set_redirect(self._connection.client.config.redirect_file, self.project.main, is_listed=True)
        for path in filter(Path.exists, (self._get_repodata_dir(devel=False), self.path / DEVEL)):
            remove_tree(path)
        repo_file = self._layout.get_repo_file(self.project, self.chroot, devel=False)
        for path in (repo_file, repo_file.with_name(self.project.short_repo_file)):
            path.unlink(missing_ok=True)


def _get_build_id(directory_name: str) -> int:
    return parse_result_directory_name(directory_name)[0]


def _create_entry(href: str, unit: Unit, base_path: str) -> PulpEntry:
    nevra = unit.name, unit.epoch, unit.version, unit.release, unit.arch
    return PulpEntry(href, *nevra, unit.build_time, unit.source_rpm, False, unit, base_path)


def _require_entry(rpm: PackageEntry) -> PulpEntry:
    assert isinstance(rpm, PulpEntry)
    return rpm


def _get_references(builds: Mapping[str, Sequence[PackageEntry]]) -> References:
    entries = ((_get_build_id(name), _require_entry(rpm)) for name in builds for rpm in builds[name])
    return {Reference.create(build_id, rpm.unit): rpm.unit for build_id, rpm in entries}
