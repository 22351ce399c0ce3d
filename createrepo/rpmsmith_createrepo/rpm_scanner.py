"""Find the RPMs below a repository's directory, and maintain the markers of published directories."""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from rpmsmith_createrepo import devel_links
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.package import format_stamp
from rpmsmith_osutil.files import sync_path

MARKER = ".rpmsmith-published"
PRUNED_LIST = ".rpmsmith-pruned"  # the NUL-separated names of a directory's RPMs that await deletion


def normalize_href(path: str) -> str:
    """Return `path` in the form that hrefs use. Raise RepoError if it is outside the repository."""
    parsed = PurePosixPath(path)
    if (
        parsed.is_absolute()
        or ".." in parsed.parts
        or not parsed.parts
        or re.search("[\0\ud800-\udfff]", path)
    ):
        raise RepoError(f"{path!r} is not a path inside the repository")
    return str(parsed)


def is_below(href: str, paths: set[str]) -> bool:
    while href and href not in paths:
        href = href.rpartition("/")[0]
    return bool(href)


def scan_rpms(directory: Path, path: str = "") -> dict[str, str]:
    """Return the href and stamp of every RPM at or below `path`."""
    start = directory / path
    if start.is_file():
        return {path: format_stamp(start.stat())}
    return dict(_walk_rpms(str(start), f"{path}/" if path else "", frozenset()))


def scan_published_rpms(directory: Path, path: str = "") -> dict[str, str]:
    """Return the href and stamp of every unpruned RPM directly in `path`, or else in a marked directory."""
    stamps = _scan_result_directories(directory, path)
    for subdirectory in {href.partition("/")[0] for href in stamps}:
        for name in read_pruned_names(directory / subdirectory):
            stamps.pop(f"{subdirectory}/{name}", None)
    return stamps


def read_pruned_names(subdirectory: Path) -> set[str]:
    with suppress(FileNotFoundError):
        if (path := subdirectory / PRUNED_LIST).is_file(follow_symlinks=False):
            return set(os.fsdecode(path.read_bytes()).split("\0"))
    return set()


def _scan_result_directories(directory: Path, path: str) -> dict[str, str]:
    if path:  # Only these files were signed. Deeper files are untrusted output of the builder.
        stamps = scan_rpms(directory, path)
        return {href: stamp for href, stamp in stamps.items() if href.count("/") == 1 or href == path}
    return {
        f"{subdirectory}/{entry.name}": format_stamp(entry.stat())
        for subdirectory in os.listdir(directory)
        if (directory / subdirectory / MARKER).exists() and _is_own_path(directory, subdirectory)
        for entry in _list_visible_entries(str(directory / subdirectory))
        if entry.name.endswith(".rpm") and entry.is_file(follow_symlinks=False)
    }


def add_markers(directory: Path, paths: Iterable[str], *, are_listed: bool = False) -> None:
    """Mark the top-level directory of each of `paths`. With `are_listed`, it keeps its publication time."""
    for name in {path.partition("/")[0] for path in paths} - {"", ".", ".."}:
        subdirectory = directory / name
        if (
            subdirectory.is_dir()
            and _is_own_path(directory, name)
            and not os.path.lexists(subdirectory / MARKER)
        ):
            published_at = get_publication_time(subdirectory) if are_listed else time.time()
            (subdirectory / MARKER).touch()
            os.utime(subdirectory / MARKER, (published_at, published_at))
            sync_path(subdirectory)


def get_publication_time(subdirectory: Path) -> float:
    """Return the time of the marker. Another program has left none, but signed the RPMs just before."""
    with suppress(FileNotFoundError):
        return (subdirectory / MARKER).lstat().st_mtime
    return max((rpm.lstat().st_mtime for rpm in subdirectory.glob("*.rpm")), default=time.time())


def remove_markers(directory: Path, subdirectories: Iterable[str]) -> None:
    for subdirectory in subdirectories:
        if _is_own_path(directory, subdirectory):
            with suppress(FileNotFoundError, NotADirectoryError):
                (directory / subdirectory / MARKER).unlink()
                sync_path(directory / subdirectory)


def _is_own_path(directory: Path, path: str) -> bool:
    """Whether the first component of `path` is no symbolic link, which could lead to another project."""
    return not (directory / path.partition("/")[0]).is_symlink()


def _walk_rpms(
    subdirectory: str, prefix: str, ancestors: frozenset[tuple[int, int]]
) -> Iterator[tuple[str, str]]:
    status = os.stat(subdirectory)
    identity = status.st_dev, status.st_ino
    if identity in ancestors:  # a symbolic link to an ancestor
        return
    is_devel = prefix == f"{devel_links.DEVEL}/"
    for entry in _list_visible_entries(subdirectory):
        try:
            if is_devel and devel_links.is_link(Path(subdirectory).parent, entry.name):
                continue
            if entry.name.endswith(".rpm") and entry.is_file():
                yield prefix + entry.name, format_stamp(entry.stat())
            elif entry.is_dir() and entry.name != "repodata":
                yield from _walk_rpms(entry.path, f"{prefix}{entry.name}/", ancestors | {identity})
        except FileNotFoundError:
            continue  # deleted during the scan


def _list_visible_entries(subdirectory: str) -> list[os.DirEntry[str]]:
    with os.scandir(subdirectory) as entries:
        return [entry for entry in entries if not entry.name.startswith(".")]
