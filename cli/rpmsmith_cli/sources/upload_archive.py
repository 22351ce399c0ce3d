"""The files of a request as one tar stream. A file or tree that several variants use is stored once."""

import io
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.sources.sparse_files import Extent, format_header, list_extents

CHUNK_SIZE = 2**20


class UploadArchive:
    def __init__(self, state_dir: Path, private_paths: Iterable[Path]) -> None:
        """Directory trees skip `state_dir` and `private_paths`. Any other way into the latter is rejected."""
        resolved_paths = {path.resolve() for path in private_paths}
        self._private_prefixes = tuple(os.path.join(path, "") for path in resolved_paths)
        self._skipped_paths = {state_dir.resolve(), *resolved_paths}
        self._members: dict[str, tuple[tarfile.TarInfo, Path, list[Extent]]] = {}
        self._trees: dict[tuple[Path, bool], str] = {}
        self._names_by_inode: dict[tuple[int, int], str] = {}

    @property
    def size(self) -> int:
        return sum(extent.size for _, _, extents in self._members.values() for extent in extents)

    def add_file(self, path: Path, name: str, *, linkable: bool) -> str:
        self._add_member(self._resolve_public_path(path), name, linkable=linkable)
        return name

    def add_tree(self, root: Path, *, as_sources: bool) -> str:
        """Add the directory `root`, and return its name in the archive.

        With `as_sources`, symbolic links to files are followed, because they usually point outside `root`.
        """
        if not root.is_dir():
            raise BadRequest(f"{root} is not a directory")
        root = self._resolve_public_path(root)
        if (root, as_sources) not in self._trees:
            name = self._trees[root, as_sources] = f"trees/{len(self._trees)}"
            pending = [(root, name)]
            while pending:
                directory, name = pending.pop()
                self._add_member(directory, name)
                for path in self._list_entries(directory):
                    if path in self._skipped_paths:
                        continue
                    if path.is_dir() and not path.is_symlink():
                        if not (as_sources and path.name == ".git"):
                            pending.append((path, f"{name}/{path.name}"))
                    elif as_sources and path.is_symlink() and path.is_file():
                        self._add_member(self._resolve_public_path(path), f"{name}/{path.name}")
                    else:
                        self._add_member(path, f"{name}/{path.name}")
        return self._trees[root, as_sources]

    def generate_chunks(self) -> Iterator[bytes]:
        buffer = bytearray()
        for block in self._generate_blocks():
            buffer += block
            if len(buffer) >= CHUNK_SIZE:
                yield bytes(buffer)
                buffer.clear()
        yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)

    def _generate_blocks(self) -> Iterator[bytes]:
        for member, path, extents in self._members.values():
            yield format_header(member, extents)
            if extents:
                yield from _read_extents(path, extents, member.size)
                yield bytes(-sum(extent.size for extent in extents) % tarfile.BLOCKSIZE)

    def _resolve_public_path(self, path: Path) -> Path:
        target = path.resolve()
        if f"{target}/".startswith(self._private_prefixes):
            subject = f"{path} is" if target == path.absolute() else f"{path} leads to {target},"
            raise BadRequest(f"{subject} one of rpmsmith's private files, which must not be uploaded")
        return target

    def _list_entries(self, directory: Path) -> list[Path]:
        try:
            return sorted(directory.iterdir())
        except OSError as error:
            raise BadRequest(f"{directory}: {error.strerror}") from None

    def _add_member(self, path: Path, name: str, *, linkable: bool = True) -> None:
        if name in self._members:
            return
        member = tarfile.TarFile(fileobj=io.BytesIO(), mode="w").gettarinfo(path, name)
        if member is None or member.isdev():
            raise BadRequest(f"{path} is not a regular file, a directory or a symbolic link")
        if member.isreg() and not os.access(path, os.R_OK):
            raise BadRequest(f"{path} cannot be read")
        if member.isreg() and linkable:
            status = path.stat()
            if (first_name := self._names_by_inode.setdefault((status.st_dev, status.st_ino), name)) != name:
                member.type, member.linkname, member.size = tarfile.LNKTYPE, first_name, 0
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        extents = [Extent(0, member.size)] if member.size else []
        self._members[name] = (
            member,
            path,
            list_extents(path, member.size) if extents and linkable else extents,
        )


def _read_extents(path: Path, extents: list[Extent], file_size: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        for offset, remaining_size in extents:
            file.seek(offset)
            while remaining_size and (data := file.read(min(remaining_size, CHUNK_SIZE))):
                remaining_size -= len(data)
                yield data
            if remaining_size or file.seek(0, os.SEEK_END) != file_size:
                raise BadRequest(f"{path} changed while it was being sent")
