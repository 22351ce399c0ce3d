"""The interface to the public and the devel repository of one chroot. All changes to them go through it.

Every implementation enforces five rules for its callers:

- No write passes through a symbolic link, which could lead to another project's files.
- The caller's claim is verified under the repository lock, so a replaced worker cannot publish.
- `pubkey.gpg` is written before the packages that need it are listed.
- A method that lists or unlists packages returns once clients see the change, and is safe to repeat.
- A file is unlisted before it is deleted, and a pruned one a grace period before.

The result directories are in the results tree for every storage, and this class manages them. An href is
`DIRECTORY/FILE.rpm`, wherever the file is stored.
"""

import os
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.layout import BUILD_INFO, COMPS, PRUNE_LOG, REPODATA
from rpmsmith_backend.names import Project
from rpmsmith_buildroot.local_repository import LocalRepository
from rpmsmith_createrepo import comps, devel_links
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.package import Package
from rpmsmith_createrepo.repository import PackageEntry
from rpmsmith_osutil.files import remove_tree, sync_path, write_atomically
from rpmsmith_worker.results.provided_names import ProvidedNames
from rpmsmith_worker.results.pruned_rpms import PrunedRpms
from rpmsmith_worker.results.results_tree import ResultsTree
from rpmsmith_worker.results.signed_copies import SignedCopies

if TYPE_CHECKING:
    from rpmsmith_signer.signer import Key

PackagesByDirectory = dict[str, list[PackageEntry]]
type VerifyClaim = Callable[[], None]


@dataclass(frozen=True)
class ResignResult:
    rpm_count: int
    rejections: list[str]  # these RPMs are unlisted, because each would fail every transaction that has it
    is_complete: bool  # no client needs a file that another key signed


class RepositoryStorage(ABC):
    """Where the RPMs and the repodata of a project are stored."""

    @abstractmethod
    def check_configured(self) -> None:
        """Raise RepoError if the configuration lacks what the storage needs."""

    @abstractmethod
    def open_repository(
        self, project: Project, chroot: str, verify_claim: VerifyClaim, *, appstream: bool = False
    ) -> ChrootRepository:
        """Raise Conflict if a symbolic link leads to the repository."""

    @abstractmethod
    def delete_external_data(self, project: Project, chroot: str | None, verify_claim: VerifyClaim) -> None:
        """Delete what is stored outside the directory of `chroot` or `project`, before that is deleted."""


class ChrootRepository(ABC):
    def __init__(self, tree: ResultsTree, project: Project, chroot: str, verify_claim: VerifyClaim) -> None:
        self.project, self.chroot = project, chroot
        self._tree, self._layout, self._verify_claim = tree, tree.layout, verify_claim
        self.path = self._layout.get_chroot_dir(project, chroot)
        self._grace_period = tree.installation.config.signing.grace_period
        self._pruned = PrunedRpms(self.path, self._grace_period)
        self.provided_names = ProvidedNames(self.path, self.list_metadata)
        for devel in (False, True):
            self._layout.reject_symlinks(self._get_repodata_dir(devel))

    @abstractmethod
    def exists(self, *, devel: bool = False) -> bool: ...

    @abstractmethod
    def list_builds(self, *, include_devel: bool, read_only: bool = False) -> PackagesByDirectory:
        """Return the published RPMs. Without `read_only`, this may take over copr-backend's repository."""

    @abstractmethod
    def find_builds(self, directory_names: Collection[str]) -> PackagesByDirectory:
        """Return the RPMs that either repository lists for each of `directory_names` that has any."""

    @abstractmethod
    def list_hrefs(self) -> set[str]:
        """Return the hrefs that either repository lists."""

    @abstractmethod
    def may_list(self, directory_name: str) -> bool:
        """Return False only if it is certain that no RPM of the result directory is listed."""

    @abstractmethod
    def copy_rpms(self, rpms: Sequence[PackageEntry], destination_dir: Path) -> list[Path]:
        """Write a copy of each listed RPM into `destination_dir`, and return the copies' paths."""

    @abstractmethod
    def create(self, *, devel: bool = False) -> None:
        """Publish the key, and an empty repository unless one exists."""

    @abstractmethod
    def add_packages(self, directory_name: str, packages: Sequence[Package], /, *, devel: bool) -> None:
        """List a task's signed RPMs, which are already in its result directory."""

    @abstractmethod
    def delete_redundant_rpms(self, directory_name: str) -> None:
        """Delete a result directory's RPMs if the storage has copies. `add_packages` cannot follow."""

    @abstractmethod
    def add_builds(self, directory_names: Sequence[str], staging_dir: Path) -> None:
        """Move every directory in `staging_dir` into the chroot, and list `directory_names` publicly."""

    @abstractmethod
    def share_builds(self, source_chroot: str, builds: PackagesByDirectory, staging_dir: Path) -> None:
        """Like `add_builds`, for RPMs that another chroot of the project lists. They are not copied."""

    @abstractmethod
    def regenerate(self, *, devel: bool, ends_devel_mode: bool = False) -> None:
        """List every published build in one repository. For the public one, this releases devel builds."""

    @abstractmethod
    def update_urls(self, *, devel: bool) -> None:
        """Publish the same packages again, after the project's URL has changed."""

    @abstractmethod
    def unlist(self, paths: Sequence[str]) -> None:
        """Unlist result directories or hrefs from both repositories. Their local files stay."""

    @abstractmethod
    def resign(self, key: Key, staging_dir: Path, *, check_all: bool = True) -> ResignResult:
        """Sign what is listed with `key`. Call it again until the result is complete.

        With `check_all`, the RPMs that already have the signature are checked too.
        """

    @abstractmethod
    def _publish_comps(self) -> None:
        """Make both repositories serve the chroot directory's `comps.xml`, or no groups if it is absent."""

    def find_metadata(self, *, devel: bool) -> LocalRepository | None:
        """Return the repodata for a solver, or None if the results tree has none."""
        return LocalRepository.find(self._get_repodata_dir(devel).parent)

    def list_metadata(self) -> list[LocalRepository]:
        return [metadata for devel in (False, True) if (metadata := self.find_metadata(devel=devel))]

    def set_comps(self, content: bytes | None) -> None:
        """Publish the package groups, or remove them if `content` is None. No package list changes."""
        self._verify_claim()
        if content is None:
            (self.path / COMPS).unlink(missing_ok=True)
        else:
            _validate_comps(content)
            self.path.mkdir(parents=True, exist_ok=True)
            with write_atomically(self.path / COMPS) as file:
                file.write(content)
        self._publish_comps()

    def move_in(self, staging_dir: Path) -> None:
        """Move every directory in `staging_dir` into the chroot, unlisted, replacing one of that name."""
        self._verify_claim()
        self.path.mkdir(parents=True, exist_ok=True)
        directories = list(staging_dir.iterdir())
        for directory in directories:
            sync_path(directory)
        for directory in directories:
            _replace_directory(directory, self.path / directory.name)
        for parent in (self.path, *self.path.parents[:3]):
            sync_path(parent)

    def remove(self, directory_names: Sequence[str]) -> None:
        """Delete result directories without a grace period, because a deleted build may contain a secret."""
        self.unlist(directory_names)
        delete_unlisted_files(self.path, directory_names, ())

    def prune(self, directory_names: Sequence[str], hrefs: Sequence[str]) -> None:
        """Delete result directories. Unlist `hrefs`, which `delete_pruned` deletes after the grace period."""
        self._verify_claim()
        self._pruned.add(hrefs)  # first, so that a failure leaves no unlisted RPM without a record
        self.unlist([*directory_names, *hrefs])
        self._pruned.add(hrefs)  # the grace period starts now
        if hrefs:
            SignedCopies(self.path, self._grace_period).restart_grace_period()
        delete_unlisted_files(self.path, directory_names, ())

    def list_pruned_directories(self) -> set[str]:
        """Return the names of the result directories that contain pruned RPMs."""
        return set(self._pruned.get_remaining_times())

    def delete_pruned(self) -> float | None:
        """Delete the pruned RPMs whose grace period is over. Return the seconds until the next are due."""
        remaining_times = self._pruned.get_remaining_times()
        if expired := [name for name, seconds in remaining_times.items() if not seconds]:
            listed_hrefs = self.list_hrefs()  # these include the RPMs that a failed prune did not unlist
            self._verify_claim()
            for name in expired:
                delete_unlisted_files(self.path, (), sorted(self._pruned.list_hrefs(name) - listed_hrefs))
                self._pruned.delete_list(name)
        return min(filter(None, remaining_times.values()), default=None)

    def _get_repodata_dir(self, devel: bool) -> Path:
        return self._layout.get_repository_dir(self.project, self.chroot, devel=devel) / REPODATA


def delete_unlisted_files(chroot_dir: Path, directory_names: Iterable[str], hrefs: Iterable[str]) -> None:
    """Delete result directories and RPMs. Each RPM gets a line in the prune log of its result directory."""
    for name in directory_names:
        remove_tree(chroot_dir / name)
        devel_links.remove_link(chroot_dir, name)
    for href in hrefs:
        rpm = chroot_dir / href
        if os.path.lexists(rpm):
            rpm.unlink()
            devel_links.remove_link(chroot_dir, href)
            if (rpm.parent / BUILD_INFO).exists() and not (rpm.parent / PRUNE_LOG).is_symlink():
                timestamp = time.strftime("%F %T", time.gmtime())
                with (rpm.parent / PRUNE_LOG).open("a") as log:
                    log.write(f"{href} pruned on {timestamp}, by PID {os.getpid()}\n")


def _replace_directory(source: Path, destination: Path) -> None:
    if os.path.lexists(destination):
        remove_tree(destination)
    source.rename(destination)


def _validate_comps(content: bytes) -> None:
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, COMPS).write_bytes(content)
        try:
            comps.read_comps(Path(directory), {})
        except RepoError as error:
            raise BadRequest(str(error).removeprefix(f"{directory}/")) from None
