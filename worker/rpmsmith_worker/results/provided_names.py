"""The names that the packages of a chroot directory provide, or have ever provided.

Where the distribution's packages are unknown, only a dependency on such a name can be called missing. The
names are the lines of a file, which only grows. An incomplete file makes a check report less, so a failure to
write it never fails a change of the repository.
"""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from rpmsmith_buildroot.local_repository import LocalRepository, read_chunks
from rpmsmith_buildroot.records import list_provided_names
from rpmsmith_osutil.files import write_atomically

log = logging.getLogger(__name__)

FILE_NAME = ".rpmsmith-provided"


class ProvidedNames:
    def __init__(self, chroot_dir: Path, list_metadata: Callable[[], Iterable[LocalRepository]]) -> None:
        """`list_metadata` returns the current metadata of the chroot's repositories."""
        self._path, self._list_metadata = chroot_dir / FILE_NAME, list_metadata

    def read(self) -> set[str]:
        if not self._has_file():
            return self._read_listed()
        return set(self._path.read_text(errors="replace").split("\n")) - {""}

    def add(self, names: Iterable[str] = (), *, include_listed: bool = False) -> None:
        """The first call records the listed packages, so make one before any is unlisted."""
        try:
            new_names = {*names, *(self._read_listed() if include_listed or not self._has_file() else ())}
            if not self._has_file():
                with write_atomically(self._path) as file:
                    file.write(_format_lines(new_names))
            elif new_names and (new_names := new_names - self.read()):
                with self._path.open("ab") as file:
                    file.write(_format_lines(new_names))
        except (OSError, ValueError) as error:
            log.warning("Cannot update %s: %s", self._path, error)

    def _has_file(self) -> bool:
        return self._path.is_file(follow_symlinks=False)

    def _read_listed(self) -> set[str]:
        return {
            name for each in self._list_metadata() for name in list_provided_names(read_chunks(each.primary))
        }


def _format_lines(names: set[str]) -> bytes:
    """Each line starts with its separator, since an interrupted write may have left a partial line."""
    return "".join(f"\n{name}" for name in sorted(names)).encode()
