"""The symbolic links `devel/NAME -> ../NAME`, through which the devel repository's locations resolve.

zypper ignores `xml:base` and rejects a location with `..`, so each package must be reachable below `devel/`.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rpmsmith_osutil.files import create_directory, sync_path

DEVEL = "devel"


def create_links(directory: Path, names: Collection[str]) -> None:
    """Durably link each of `names`, which are entries of the repository's `directory`."""
    if names:
        create_directory(directory / DEVEL)
        for name in names:
            with suppress(FileExistsError):
                (directory / DEVEL / name).symlink_to(f"../{name}")
        sync_path(directory / DEVEL)


def is_link(directory: Path, name: str) -> bool:
    path = directory / DEVEL / name
    return path.is_symlink() and os.readlink(path) == f"../{name}"


def remove_link(directory: Path, name: str) -> None:
    """Remove the link to `name` if its target no longer exists."""
    if is_link(directory, name) and not (directory / DEVEL / name).exists():
        (directory / DEVEL / name).unlink(missing_ok=True)
