"""Finds an RPM that cannot be installed because the RPMs of its build that it needs conflict on a file.

Repodata has no file digests, so dnf finds such a conflict only after the download. Packages that conflict
without requiring each other are alternatives, and are accepted.
"""

import stat
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rpmsmith_signer.errors import BadRpm
from rpmsmith_signer.header import RpmFile, open_package

DIRECTORY_INDEXES, BASENAMES, DIRECTORIES = 1116, 1117, 1118
MODES, DIGESTS, LINK_TARGETS, FLAGS, USERS, GROUPS, COLORS = 1030, 1035, 1036, 1037, 1039, 1040, 1140
GHOST = 1 << 6


class FileVersion(NamedTuple):
    """What rpm compares when two packages have one path. `color` is nonzero for an ELF file."""

    content: tuple[bytes, bytes]
    permissions: tuple[int, bytes, bytes]
    color: int


type VersionsByRpm = dict[Path, FileVersion]


def check_file_conflicts(*rpms: Path) -> None:
    """Raise BadRpm if one of `rpms` cannot be installed with those that it requires."""
    owners = defaultdict[bytes, list[Path]](list)
    for rpm in rpms:
        with open_package(rpm) as package:
            for path in _list_paths(package):
                owners[path].append(rpm)
    if not (conflicts := _find_conflicts(owners)):
        return
    from rpmsmith_worker.results.conflict_solver import find_unavoidable_conflict  # loads libsolv

    numbers = {path: _number_versions(versions) for path, versions in conflicts.items()}
    if conflict := find_unavoidable_conflict(rpms, owners, numbers):
        rpm, path, first, second = conflict
        is_same_content = conflicts[path][first].content == conflicts[path][second].content
        raise BadRpm(
            f"{rpm.name} cannot be installed with the packages that it requires: {first.name} and "
            f"{second.name} both have {path.decode(errors='replace')}, with different "
            + ("modes or owners" if is_same_content else "contents")
        )


def _list_paths(package: RpmFile) -> list[bytes]:
    header = package.header
    directories = header.list_strings(DIRECTORIES)
    try:
        pairs = zip(header.list_integers(DIRECTORY_INDEXES), header.list_strings(BASENAMES), strict=True)
        return [directories[index] + name for index, name in pairs]
    except IndexError, ValueError:
        raise package.create_error("its file list is corrupt") from None


def _iter_file_versions(package: RpmFile) -> Iterator[tuple[bytes, FileVersion]]:
    """Omit %ghost files, which never conflict."""
    header, paths = package.header, _list_paths(package)
    for path, mode, flags, color, digest, target, user, group in zip(
        paths,
        header.list_integers(MODES),
        header.list_integers(FLAGS),
        header.list_integers(COLORS) or [0] * len(paths),
        *map(header.list_strings, (DIGESTS, LINK_TARGETS, USERS, GROUPS)),
        strict=False,
    ):
        if not flags & GHOST:
            yield path, FileVersion((digest, target), (0 if stat.S_ISLNK(mode) else mode, user, group), color)


def _find_conflicts(owners: dict[bytes, list[Path]]) -> dict[bytes, VersionsByRpm]:
    """Return one path for each distinct way in which the RPMs conflict."""
    shared = {path: dict[Path, FileVersion]() for path, rpms in owners.items() if len(rpms) > 1}
    for rpm in sorted({rpm for path in shared for rpm in owners[path]}):
        with open_package(rpm) as package:
            for path, version in _iter_file_versions(package):
                if path in shared:
                    shared[path][rpm] = version
    paths_by_partition: dict[tuple[tuple[Path, int], ...], bytes] = {}
    for path, versions in shared.items():
        is_multilib = (
            len({version.color for version in versions.values()} - {0}) > 1
        )  # rpm picks one of those
        if len(set(versions.values())) > 1 and not is_multilib:
            paths_by_partition.setdefault(tuple(_number_versions(versions).items()), path)
    return {path: shared[path] for path in paths_by_partition.values()}


def _number_versions(versions: VersionsByRpm) -> dict[Path, int]:
    numbers: dict[FileVersion, int] = {}
    return {rpm: numbers.setdefault(version, len(numbers)) for rpm, version in versions.items()}
