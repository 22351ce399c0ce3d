"""Repositories in the results tree, with signed repodata. Beyond the interface's rules:

- The `.repo` files are written after the repodata.
- An RPM that no build or fork has signed is listed only if it has the signature of a published key.
- A file is unlisted a grace period before it is replaced.
- Each new package list is announced under the repository lock.
"""

import dataclasses
import os
import re
import shlex
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rpmsmith_backend.errors import BadRequest, Conflict
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.client_files import write_client_files
from rpmsmith_buildroot.records import list_provided_names
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.package import Package, get_mtime
from rpmsmith_createrepo.repository import DEFAULT_GRACE, MARKER, Change, PackageEntry, Repository
from rpmsmith_createrepo.rpm_scanner import is_below, scan_published_rpms
from rpmsmith_osutil.files import link_or_copy, sync_path
from rpmsmith_worker.results.chroot_repository import (
    ChrootRepository,
    PackagesByDirectory,
    RepositoryStorage,
    ResignResult,
    VerifyClaim,
)
from rpmsmith_worker.results.results_tree import ResultsTree
from rpmsmith_worker.results.signed_copies import get_original_href, include_copies

if TYPE_CHECKING:
    from rpmsmith_signer.signer import Key


class DiskStorage(RepositoryStorage):
    def __init__(self, tree: ResultsTree) -> None:
        self._tree = tree

    def check_configured(self) -> None:
        """Every key has a default."""

    def open_repository(
        self, project: Project, chroot: str, verify_claim: VerifyClaim, *, appstream: bool = False
    ) -> DiskRepository:
        return DiskRepository(self._tree, project, chroot, verify_claim, appstream=appstream)

    def delete_external_data(self, project: Project, chroot: str | None, verify_claim: VerifyClaim) -> None:
        for name in [chroot] if chroot else self._tree.layout.list_chroots(project):
            with suppress(Conflict):  # a link inside the chroot does not prevent its deletion
                self.open_repository(project, name, verify_claim).delete_cache()


class DiskRepository(ChrootRepository):
    def __init__(
        self,
        tree: ResultsTree,
        project: Project,
        chroot: str,
        verify_claim: VerifyClaim = lambda: None,
        *,
        appstream: bool = False,
    ) -> None:
        super().__init__(tree, project, chroot, verify_claim)
        self._appstream = appstream

    def exists(self, *, devel: bool = False) -> bool:
        return self._layout.get_repomd_file(self.project, self.chroot, devel=devel).exists()

    def list_builds(self, *, include_devel: bool, read_only: bool = False) -> PackagesByDirectory:
        """Without `read_only`, this adds markers to a tree from copr-backend."""
        repositories = self._open_existing() if include_devel else [self._open(devel=False)]
        if read_only:
            repositories = [Repository(self.path, cache_dir=self._tree.installation.cache)]
        return self._group_by_directory(entry for repository in repositories for entry in repository.listed())

    def find_builds(self, directory_names: Collection[str]) -> PackagesByDirectory:
        published = self.list_builds(include_devel=True)
        return {name: published[name] for name in directory_names if name in published}

    def list_hrefs(self) -> set[str]:
        """A re-signed copy counts as its original."""
        return {get_original_href(entry.href) for each in self._open_existing() for entry in each.listed()}

    def may_list(self, directory_name: str) -> bool:
        if not (self.path / directory_name / MARKER).exists():
            return False
        try:
            entries = (entry for repository in self._open_existing() for entry in repository.listed())
            return any(entry.href.startswith(f"{directory_name}/") for entry in entries)
        except RepoError:
            return True

    def copy_rpms(self, rpms: Sequence[PackageEntry], destination_dir: Path) -> list[Path]:
        return [shutil.copyfile(self.path / rpm.href, destination_dir / Path(rpm.href).name) for rpm in rpms]

    def create(self, *, devel: bool = False) -> None:
        if self.exists(devel=devel):
            self._tree.write_pubkey(self.project)
        else:
            self._publish(Change(), devel)

    def add_packages(self, directory_name: str, packages: Sequence[Package], *, devel: bool) -> None:
        self._publish(Change(packages=packages, prepare=partial(self._mark_published, directory_name)), devel)

    def delete_redundant_rpms(self, directory_name: str) -> None:
        """The repository serves the result directory's own files."""

    def add_builds(self, directory_names: Sequence[str], staging_dir: Path) -> None:
        self._publish(Change(add=directory_names, prepare=partial(self.move_in, staging_dir)), devel=False)

    def share_builds(self, source_chroot: str, builds: PackagesByDirectory, staging_dir: Path) -> None:
        source_dir = self._layout.get_chroot_dir(self.project, source_chroot)
        for directory in staging_dir.iterdir():
            for rpm in builds[directory.name]:
                link_or_copy(source_dir / rpm.href, staging_dir / rpm.href)
        self.add_builds(list(builds), staging_dir)

    def update(self, add: Sequence[str], remove: Sequence[str], *, devel: bool) -> None:
        """List `add` in one repository, and unlist `remove` from both. A path is a directory or an href."""
        added = (scan_published_rpms(self.path, path) for path in add if (self.path / path).exists())
        self._reject_unsigned([href for hrefs in added for href in hrefs if not is_below(href, set(remove))])
        self._publish(Change(add=add, remove=include_copies(self.path, remove)), devel)
        if remove and self._get_repodata_dir(not devel).exists():
            self._apply(self._open(devel=not devel), Change(remove=include_copies(self.path, remove)))

    def regenerate(self, *, devel: bool, ends_devel_mode: bool = False) -> None:
        """Index all marked directories in one repository, and unlist missing files from the other."""
        if self.path.exists() and (marked := scan_published_rpms(self.path)):
            repomd_files = filter(Path.exists, (each.repomd_file for each in self._open_existing()))
            indexed_at = max((path.stat().st_mtime_ns for path in repomd_files), default=0)
            unchanged = {href for href, stamp in marked.items() if get_mtime(stamp) <= indexed_at}
            self._reject_unsigned(sorted(marked.keys() - (unchanged & self.list_hrefs())))
        self._publish(Change(full=True), devel)
        other = self._open(devel=not devel)
        if missing := [entry.href for entry in other.listed() if not (self.path / entry.href).exists()]:
            self._apply(other, Change(remove=missing))

    def update_urls(self, *, devel: bool) -> None:
        self._publish(Change(), devel)

    def unlist(self, paths: Sequence[str]) -> None:
        for repository in self._open_existing() if paths else ():
            self._apply(repository, Change(remove=include_copies(self.path, paths)))

    def resign(self, key: Key, staging_dir: Path, *, check_all: bool = True) -> ResignResult:
        from rpmsmith_worker.results.provenance.signed_statement import StatementUpdater
        from rpmsmith_worker.results.resigning import ChrootResigner  # imports the signer, which is slow

        originals = {entry.href for rpms in self.list_builds(include_devel=True).values() for entry in rpms}
        resigner = ChrootResigner(
            self._tree, self.path, self._open_existing(), self._apply, self._verify_claim
        )
        result = resigner.run(key, originals, staging_dir, check_all=check_all)
        updater = StatementUpdater(self._tree, key, self.project)
        self._verify_claim()
        for name in sorted({href.partition("/")[0] for href in originals}):
            updater.update_original(self.path / name)
        return result

    def delete_cache(self) -> None:
        self._open(devel=False).forget()

    def _publish_comps(self) -> None:
        for repository in self._open_existing():
            self._apply(repository, Change())

    def _reject_unsigned(self, hrefs: Sequence[str]) -> None:
        """Raise BadRequest unless clients would accept each RPM, also after a key change."""
        if not hrefs:
            return
        from rpmsmith_signer.trusted_keys import TrustedKeys

        trusted = TrustedKeys(self._tree.write_pubkey(self.project).read_bytes())
        for href in hrefs:
            if href.count("/") != 1 or (rpm := self.path / href).is_symlink() or rpm.parent.is_symlink():
                raise BadRequest(f"{href} must be a regular file directly in a subdirectory of {self.path}")
            if not trusted.is_rpm_signed(rpm) and rpm.exists():
                raise BadRequest(
                    f"{href} is not signed by the key of {self.project.main}, so dnf would reject it: "
                    f"remove it, or run `rpmsmith sign -p {self.project.main} {shlex.quote(str(rpm))}`"
                )

    def _group_by_directory(self, entries: Iterable[PackageEntry]) -> PackagesByDirectory:
        """Omit symbolic links and RPMs in subdirectories, which copr-backend lists but does not sign."""
        builds: PackagesByDirectory = {}
        for href, entry in sorted({get_original_href(entry.href): entry for entry in entries}.items()):
            if match := re.fullmatch(r"([^./][^/]*)/[^/]+\.rpm", href):
                rpm = f"{self.path}/{href}"
                if os.path.isfile(rpm) and not os.path.islink(rpm):
                    original = entry if entry.href == href else dataclasses.replace(entry, href=href)
                    builds.setdefault(match[1], []).append(original)
        return {name: entries for name, entries in builds.items() if not (self.path / name).is_symlink()}

    def _publish(self, change: Change, devel: bool) -> None:
        """Apply `change`, creating the repository and its client files if they are missing."""
        self._tree.write_pubkey(self.project)
        self._apply(self._open(devel=devel), change)
        if change.add or change.full:
            self.provided_names.add(include_listed=True)
        write_client_files(self._tree.installation, self.project, self.chroot, devel=devel)

    def _apply(self, repository: Repository, change: Change) -> None:
        def prepare() -> None:
            self._verify_claim()
            if change.prepare:
                change.prepare()
            self.provided_names.add(list_provided_names(package.xml[0] for package in change.packages))

        repository.apply(dataclasses.replace(change, prepare=prepare))

    def _mark_published(self, directory_name: str) -> None:
        (self.path / directory_name / MARKER).touch()
        sync_path(self.path / directory_name)

    def _open(self, *, devel: bool) -> Repository:
        installation, announce = self._tree.installation, self._tree.announce
        return Repository(
            self.path,
            cache_dir=installation.cache,
            devel=devel,
            baseurl=installation.get_url(self.path) if devel and installation.config.results_url else None,
            sign=lambda data: self._tree.signer.sign_detached(self._tree.get_key(self.project), data),
            marked_only=True,
            describe_all=self._tree.describe_all,
            appstream_origin=str(self.project) if self._appstream else None,
            grace=max(DEFAULT_GRACE, self._grace_period),
            on_publish=partial(announce, self.project, self.chroot, devel) if announce else None,
        )

    def _open_existing(self) -> list[Repository]:
        return [self._open(devel=devel) for devel in (False, True) if self._get_repodata_dir(devel).exists()]
