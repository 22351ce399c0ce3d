"""The provenance of the listed builds, which is published beside their packages under fixed keys."""

import hashlib
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rpmsmith_backend.layout import PROVENANCE, PROVENANCE_SIGNATURE
from rpmsmith_worker.results.publishing.generation import get_build_key


def read_versions(chroot_dir: Path, directory_names: Iterable[str]) -> dict[str, str]:
    """Return a digest of each statement's signature, which is the last file that a key change replaces."""
    versions = {}
    for name in directory_names:
        # Strings, because pathlib is slow and a repository may have thousands of builds.
        paths = [f"{chroot_dir}/{name}/{each}" for each in (PROVENANCE, PROVENANCE_SIGNATURE)]
        with suppress(FileNotFoundError):
            if all(stat.S_ISREG(os.lstat(path).st_mode) for path in paths):
                with open(paths[1], "rb") as file:
                    versions[name] = hashlib.sha256(file.read()).hexdigest()[:16]
    return versions


def list_files(chroot_dir: Path, directory_name: str) -> dict[str, Path]:
    """Return a statement's files by their keys."""
    names = (PROVENANCE, PROVENANCE_SIGNATURE)
    return {f"{get_build_key(directory_name)}/{name}": chroot_dir / directory_name / name for name in names}
