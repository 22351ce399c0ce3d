"""The list of projects whose requests the results tree's web server redirects to Pulp."""

import os
import stat
from pathlib import Path

from rpmsmith_backend.names import Project
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_osutil.files import write_atomically
from rpmsmith_osutil.locks import lock_file


def set_redirect(path: Path | None, project: Project, *, is_listed: bool) -> None:
    """Add or remove the line of `project`. A site without the file uses no redirects."""
    try:
        if path and path.exists():
            _set_line(path, str(project).encode(), is_listed)
    except OSError as error:
        raise DependencyUnavailable(
            f"pulp.redirect_file cannot be updated: {path}: {error.strerror}"
        ) from None


def _set_line(path: Path, line: bytes, is_listed: bool) -> None:
    if (line in path.read_bytes().splitlines()) == is_listed:
        return
    with lock_file(path := path.resolve()):
        lines = [each for each in path.read_bytes().splitlines() if each != line] + [line] * is_listed
        with write_atomically(path) as file:
            os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.writelines(each + b"\n" for each in lines)
