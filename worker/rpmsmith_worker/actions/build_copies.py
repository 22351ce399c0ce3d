"""Copies published builds to another project, for a fork or a promotion. Only the RPMs' signatures change."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.layout import PRUNE_LOG, parse_result_directory_name
from rpmsmith_buildroot.local_repository import read_chunks
from rpmsmith_buildroot.records import list_required_names
from rpmsmith_createrepo.repository import MARKER, PackageEntry
from rpmsmith_createrepo.rpm_scanner import PRUNED_LIST
from rpmsmith_osutil.files import link_or_copy
from rpmsmith_signer.errors import BadRpm
from rpmsmith_signer.header import open_package
from rpmsmith_worker.actions.context import ActionContext
from rpmsmith_worker.results.chroot_repository import ChrootRepository, PackagesByDirectory
from rpmsmith_worker.results.provenance.signed_statement import StatementUpdater
from rpmsmith_worker.results.signed_copies import COPY_DIRECTORY_PREFIX

CopyNames = dict[str, str]  # maps the name of a result directory to that of its copy
COPY_NAMES_KEY = "folders"  # in the action's result


class SourceBuild(NamedTuple):
    repository: ChrootRepository
    rpms: list[PackageEntry]


type SourceBuilds = dict[str, SourceBuild]  # by the name of the result directory


@dataclass
class BuildCopier:
    """Copies `builds` to one chroot: call `stage`, `sign` and `publish`. Only the last lists anything."""

    context: ActionContext
    builds: SourceBuilds
    destination: ChrootRepository
    names: CopyNames
    staging_dir: Path
    staged_rpms: list[Path] = field(default_factory=list, init=False)

    @property
    def copies(self) -> PackagesByDirectory:
        return {self.names[name]: build.rpms for name, build in self.builds.items()}

    def stage(self) -> None:
        """Skip the builds that an earlier run of the action has published."""
        already_copied = self.destination.find_builds(self.copies)
        for name, (source, rpms) in self.builds.items():
            if self.names[name] not in already_copied:
                copy_build(source.path / name, self.staging_dir / self.names[name])
                self.staged_rpms += source.copy_rpms(rpms, self.staging_dir / self.names[name])

    def sign(self, operation: str) -> None:
        """Raise Conflict, whose message names `operation`, if an RPM does not match its digests."""
        tree = self.context.tree
        key = tree.get_key(self.destination.project)
        for error in tree.signer.sign_rpms(key, self.staged_rpms).values():
            raise Conflict(f"cannot {operation}: {str(error).replace(f'{self.staging_dir}/', '')}")
        get_updater = cache(partial(StatementUpdater, tree, key))
        for name, build in self.builds.items():
            if (copy := self.staging_dir / self.names[name]).exists():
                get_updater(build.repository.project).update_copy(copy)

    def publish(self) -> None:
        self.destination.add_builds(list(self.copies), self.staging_dir)
        # Only the names that the copies require are inherited, since a source may be private.
        if self.builds and (metadata := self.destination.find_metadata(devel=False)):
            required = list_required_names(read_chunks(metadata.primary))
            for source in {build.repository for build in self.builds.values()}:
                self.destination.provided_names.add(required and required & source.provided_names.read())


def find_existing_copies(
    builds: SourceBuilds, destination: ChrootRepository, ignored_names: Collection[str], *, visible: bool
) -> CopyNames:
    """Map each of `builds` whose RPMs `destination` has in its public repository to a directory with them.

    RPMs are equal if their headers are, which hold the payload's digest and no signature. With `visible`, an
    RPM that a later build shadows there is missing. The destination's `ignored_names` do not count.
    """
    listed = defaultdict[tuple[str, ...], list[PackageEntry]](list)
    for name, rpms in destination.list_builds(include_devel=False).items():
        for rpm in rpms if name not in ignored_names else ():
            listed[_get_nevra(rpm)].append(rpm)
    hash_header = cache(_hash_header)
    existing: CopyNames = {}
    # The directory of each NEVRA of the later builds, or None if it is yet to be copied.
    later: dict[tuple[str, ...], str | None] = {}

    def find_directory(source: ChrootRepository, rpm: PackageEntry) -> str | None:
        nevra = _get_nevra(rpm)
        for other in sorted(listed.get(nevra, ()), key=lambda each: each.shadowed):
            if (not (visible and other.shadowed) or nevra in later) and (
                hash_header(source.path / rpm.href) == hash_header(destination.path / other.href)
            ):
                return other.href.partition("/")[0]
        return later.get(nevra)  # a copy would get a higher id than that build's, and shadow it

    for name in sorted(builds, key=parse_result_directory_name, reverse=True):
        source, rpms = builds[name]
        directories = [find_directory(source, rpm) for rpm in rpms]
        if all(directories):
            existing[name] = max(filter(None, directories))
        for rpm in rpms:
            later.setdefault(_get_nevra(rpm), existing.get(name))
    return existing


def list_source_builds(source: ChrootRepository, builds: Mapping[str, list[PackageEntry]]) -> SourceBuilds:
    return {name: SourceBuild(source, rpms) for name, rpms in builds.items()}


def _get_nevra(rpm: PackageEntry) -> tuple[str, ...]:
    return rpm.name, rpm.epoch or "0", rpm.version, rpm.release, rpm.arch


def _hash_header(path: Path) -> bytes | Path:
    """An unreadable RPM equals no other."""
    try:
        with open_package(path) as package:
            return hashlib.sha256(package.header.raw).digest()
    except BadRpm:
        return path


def copy_build(original: Path, copy: Path) -> None:
    """Copy a published result directory without its RPMs. Only a storage's copies of them may be left."""
    if original.is_dir(follow_symlinks=False):
        copy_result_dir(original, copy)
    else:
        copy.mkdir()
    (copy / MARKER).touch()


def copy_result_dir(original: Path, copy: Path) -> None:
    """Omit the RPMs. Other regular files are immutable, so they are hard-linked."""
    stack = [(original, copy)]
    while stack:
        source_dir, destination_dir = stack.pop()
        destination_dir.mkdir()
        with os.scandir(source_dir) as entries:
            for entry in entries:
                paths = source_dir / entry.name, destination_dir / entry.name
                if entry.name.endswith((".rpm", MARKER, PRUNE_LOG, PRUNED_LIST)):
                    continue
                if entry.name.startswith(COPY_DIRECTORY_PREFIX):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    stack.append(paths)
                elif entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):  # a log that has just been compressed
                        link_or_copy(*paths)
