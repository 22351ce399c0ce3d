"""The implementation of `DiskRepository.resign`.

A file and its checksum in the repodata cannot change atomically, and a client may hold earlier repodata. So a
key change has three steps, with a grace period between them:

1. The RPMs are signed as copies, and both repositories switch to the copies.
2. The originals are replaced, and the repositories switch back.
3. The copies are deleted.

Each run derives the next step from the files, so it can follow a crash or any other update.
"""

import errno
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from rpmsmith_createrepo.repository import Change, Repository
from rpmsmith_osutil.files import link_or_copy
from rpmsmith_signer.signer import Key
from rpmsmith_signer.trusted_keys import TrustedKeys
from rpmsmith_worker.results.chroot_repository import ResignResult
from rpmsmith_worker.results.results_tree import ResultsTree
from rpmsmith_worker.results.signed_copies import SignedCopies, get_original_href, include_copies

RESERVED_SPACE = 4 << 20  # bytes that the copies leave free, for the repodata and the database


class ChrootResigner:
    def __init__(
        self,
        tree: ResultsTree,
        chroot_dir: Path,
        repositories: Sequence[Repository],
        apply: Callable[[Repository, Change], None],
        verify_claim: Callable[[], None],
    ) -> None:
        self._signer, self._chroot_dir, self._repositories = tree.signer, chroot_dir, repositories
        self._apply, self._verify_claim = apply, verify_claim
        self._copies = SignedCopies(chroot_dir, tree.installation.config.signing.grace_period)

    def run(self, key: Key, originals: set[str], staging_dir: Path, *, check_all: bool) -> ResignResult:
        """`originals` are the hrefs of the RPMs to sign, each of which is listed or has a listed copy."""
        if self._copies.is_grace_period_over():
            self._delete_unlisted_copies()  # first, in case a killed run's copies fill the disk
        trusted = TrustedKeys(key.armored.encode())
        sources, outdated = self._select_sources(trusted, originals)
        self._require_free_space([sources[href] for href in outdated], staging_dir)
        selected = sources if check_all else {href: sources[href] for href in outdated}
        changed, rejections = self._sign_copies(key, selected, staging_dir, outdated)
        try:
            for repository in self._repositories:
                if rejections:
                    self._apply(repository, Change(remove=include_copies(self._chroot_dir, rejections)))
                listed = [href for href in _list_hrefs(repository) if get_original_href(href) in originals]
                replaced = {href for href in listed if get_original_href(href) in changed}
                kept = [href for href in listed if href not in replaced] if check_all else []
                added = [*kept, *map(self._copies.get_new_href, replaced)]
                if replaced or not trusted.is_file_signed(repository.repomd_file):
                    self._switch(repository, added, replaced, partial(self._copies.move_in, staging_dir))
                elif check_all:
                    self._apply(repository, Change(add=added, resign=True))
        except Exception:
            self._delete_unlisted_copies(only_new=True)
            raise
        if self._copies.is_grace_period_over():
            self._restore_originals(originals)
        if is_complete := self._copies.is_grace_period_over():
            self._delete_unlisted_copies()
            self._copies.end_key_change()
        return ResignResult(len(originals) - len(rejections), list(rejections.values()), is_complete)

    def _select_sources(self, trusted: TrustedKeys, originals: set[str]) -> tuple[dict[str, Path], set[str]]:
        """Return a listed file for each of `originals`, and the originals that need a new copy."""
        versions = defaultdict[str, set[str]](set)
        for href in self._list_all_hrefs():
            if (original := get_original_href(href)) in originals:
                versions[original].add(href)
        sources, outdated = {}, set()
        for original, hrefs in versions.items():
            paths = [self._chroot_dir / href for href in hrefs]
            signed_path = next(filter(trusted.is_rpm_signed, paths), None)
            sources[original] = signed_path or self._chroot_dir / original
            if not signed_path or len(paths) > 1:  # the latter: only one repository has switched
                outdated.add(original)
        return sources, outdated

    def _require_free_space(self, paths: Collection[Path], staging_dir: Path) -> None:
        size, free = sum(path.stat().st_size for path in paths), shutil.disk_usage(staging_dir).free
        if paths and size + RESERVED_SPACE > free:
            raise OSError(
                errno.ENOSPC,
                f"No space left on device: re-signing {self._chroot_dir} needs "
                f"{(size + RESERVED_SPACE) / 2**20:.1f} MiB, and {free / 2**20:.1f} MiB are free; "
                "the daemon retries until there is enough",
            )

    def _sign_copies(
        self, key: Key, sources: dict[str, Path], staging_dir: Path, outdated: set[str]
    ) -> tuple[set[str], dict[str, str]]:
        """Return the hrefs whose copies are left in `staging_dir`, and the error of each rejected href."""
        hrefs = {staging_dir / href: href for href in sources}
        for copy, href in hrefs.items():
            copy.parent.mkdir(exist_ok=True)
            link_or_copy(sources[href], copy)
        # The signer replaces a link by a new file, unless the RPM already has the signature.
        errors = self._signer.sign_rpms(key, list(hrefs), in_place=False)
        changed = set()
        for copy, href in hrefs.items():
            if copy not in errors and (href in outdated or not copy.samefile(sources[href])):
                changed.add(href)
            else:
                copy.unlink()
        for directory in {copy.parent for copy in hrefs} - {(staging_dir / href).parent for href in changed}:
            directory.rmdir()
        return changed, {
            hrefs[copy]: str(error).replace(str(staging_dir), str(self._chroot_dir))
            for copy, error in errors.items()
        }

    def _restore_originals(self, originals: set[str]) -> None:
        for repository in self._repositories:
            # Not a full run, which would publish the builds that only devel lists.
            hrefs = {href: get_original_href(href) for href in _list_hrefs(repository)}
            if copies := [
                href for href, original in hrefs.items() if href != original and original in originals
            ]:
                added = [hrefs[href] for href in copies]
                self._switch(repository, added, copies, partial(self._copies.replace_originals, copies))

    def _switch(
        self, repository: Repository, add: list[str], remove: Collection[str], move_files: Callable[[], None]
    ) -> None:
        def prepare() -> None:
            self._copies.start_grace_period()  # in case the process is killed right after the switch
            move_files()

        self._apply(repository, Change(add=add, remove=list(remove), resign=True, prepare=prepare))
        self._copies.start_grace_period()

    def _delete_unlisted_copies(self, *, only_new: bool = False) -> None:
        listed_hrefs = self._list_all_hrefs()
        self._verify_claim()
        self._copies.delete_unlisted(listed_hrefs, only_new=only_new)

    def _list_all_hrefs(self) -> list[str]:
        return [href for repository in self._repositories for href in _list_hrefs(repository)]


def _list_hrefs(repository: Repository) -> list[str]:
    return [entry.href for entry in repository.listed()]
