"""The digests of the files in a build's upload, which is a tar file that has been checked."""

import hashlib
import os
import tarfile
from bisect import bisect_left
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

from rpmsmith_backend.system.tarstream import iter_members

BLOCK_SIZE = 1 << 20


class UploadDigests:
    """`check_canceled` is called for each block, and may raise."""

    def __init__(self, archive: Path, check_canceled: Callable[[], None]) -> None:
        self.files: dict[str, str] = {}  # SHA-256 by normalized path
        self.links: dict[str, str] = {}  # the target of each symbolic link
        with archive.open("rb") as file:
            for member in iter_members(file):
                path = normalize_path(member.name)
                self.files.pop(path, None)  # as in unpacking, a later entry replaces an earlier one
                if member.issym():
                    self.links[path] = member.linkname
                elif member.islnk():
                    if digest := self.files.get(normalize_path(member.linkname)):
                        self.files[path] = digest
                elif not member.isdir():
                    sha256 = hashlib.sha256()
                    for block in _read_content(file, member):
                        check_canceled()
                        sha256.update(block)
                    self.files[path] = sha256.hexdigest()
        self._paths = sorted([*self.files, *self.links])

    def list_paths(self, directory: str) -> list[str]:
        """Return the files and the symbolic links at any depth below `directory`."""
        prefix = _get_prefix(directory)
        following = islice(self._paths, bisect_left(self._paths, prefix), None)
        return list(takewhile(lambda path: path.startswith(prefix), following))

    def hash_directory(self, directory: str) -> str:
        """Return in-toto's `dirHash`: the SHA-256 of sha256sum's output for the sorted regular files."""
        prefix = _get_prefix(directory)
        paths = sorted((path for path in self.list_paths(directory) if path in self.files), key=os.fsencode)
        lines = (os.fsencode(f"{self.files[path]}  {path.removeprefix(prefix)}\n") for path in paths)
        return hashlib.sha256(b"".join(lines)).hexdigest()


def normalize_path(path: str) -> str:
    return str(PurePosixPath(path))


def _get_prefix(directory: str) -> str:
    return f"{normalize_path(directory)}/".removeprefix("./")


def _read_content(file: BinaryIO, member: tarfile.TarInfo) -> Iterator[bytes]:
    """`file` is at the member's data. That of a sparse file omits its holes."""
    extents = cast(list[tuple[int, int]], member.sparse) if member.issparse() else [(0, member.size)]
    position = 0
    for offset, size in (*(extent for extent in extents if extent[1]), (member.size, 0)):
        for start in range(position, min(offset, member.size), BLOCK_SIZE):
            yield bytes(min(BLOCK_SIZE, offset - start))
        for start in range(0, min(size, member.size - offset), BLOCK_SIZE):
            yield file.read(min(BLOCK_SIZE, size - start))
        position = offset + size
