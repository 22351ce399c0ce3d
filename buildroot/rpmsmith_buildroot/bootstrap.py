"""A temporary tree in which the target distribution's own rpm runs, to install the base."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import rpm_rs

from rpmsmith_buildroot.errors import InstallError
from rpmsmith_buildroot.session import Session

MERGED_DIRECTORIES = ("bin", "sbin", "lib", "lib64")
MOUNT_POINTS = ("dev", "proc", "run", "target", "tmp", "var/tmp")
UNNEEDED_PREFIXES = tuple(f"/usr/share/{name}/" for name in ("doc", "info", "licenses", "locale", "man"))


def unpack_packages(session: Session, rpm_paths: Iterable[Path], directory: Path) -> None:
    """Unpack regular files and symlinks, readable by all. No scriptlet runs."""
    for name in (*MOUNT_POINTS, *(f"usr/{name}" for name in MERGED_DIRECTORIES)):
        (directory / name).mkdir(parents=True)
    for name in MERGED_DIRECTORIES:
        (directory / name).symlink_to(f"usr/{name}")
    root, symlinks = os.path.realpath(directory), dict[str, str]()
    for rpm_path in rpm_paths:
        session.check_canceled()
        try:
            symlinks |= _unpack_files(rpm_path, root)
        except RuntimeError as error:
            raise InstallError(f"cannot unpack {rpm_path.name}: {error}") from None
    # Symlinks come last, so that no file is written through one.
    for path, target in symlinks.items():
        parent = os.path.realpath(os.path.dirname(path))
        if Path(parent).is_relative_to(root):
            with suppress(FileExistsError, NotADirectoryError):
                os.makedirs(parent, exist_ok=True)
                os.symlink(target, path)


def _unpack_files(rpm_path: Path, root: str) -> dict[str, str]:
    """Return the package's symlinks, which are not created."""
    symlinks, hard_links, paths_by_digest = {}, {}, {}
    for entry in rpm_rs.PackageReader.open(str(rpm_path)):
        metadata = entry.metadata
        name = os.path.normpath(f"/{metadata.path}".replace("//", "/"))
        path, file_type = root + name, metadata.mode.file_type
        if name.startswith(UNNEEDED_PREFIXES):
            continue
        if file_type == rpm_rs.FileType.SymbolicLink and metadata.linkto:
            symlinks[path] = metadata.linkto
        elif file_type == rpm_rs.FileType.Regular and metadata.digest:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            content = entry.content or b""
            if len(content) < metadata.size:  # of hard links, only the last has the content
                hard_links[path] = str(metadata.digest)
                continue
            mode = 0o755 if metadata.permissions & 0o111 else 0o644
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(content)
            paths_by_digest[str(metadata.digest)] = path
    for path, digest in hard_links.items():
        with suppress(KeyError, FileExistsError):
            os.link(paths_by_digest[digest], path)
    return symlinks
