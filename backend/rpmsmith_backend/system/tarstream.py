"""Tar streams in bounded memory: writing one, and reading an untrusted one."""

import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, Protocol

MAX_HEADER_SIZE = 64 * 1024
MIN_READ_SIZE = 64 * 1024  # paramiko is slow at small reads


class InvalidArchiveError(Exception):
    pass


class SeekableStream(Protocol):
    def read(self, size: int, /) -> bytes: ...
    def seek(self, offset: int, /) -> int: ...
    def tell(self) -> int: ...


class ForwardStream:
    """A file that seeks only forwards. `read_chunk` may return more or less than its size argument."""

    def __init__(self, read_chunk: Callable[[int], bytes]) -> None:
        self._read_chunk = read_chunk
        self._buffer = memoryview(b"")
        self._position = 0

    def read_available(self, size: int) -> memoryview:
        if not self._buffer:
            self._buffer = memoryview(self._read_chunk(max(size, MIN_READ_SIZE)))
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        self._position += len(data)
        return data

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size and (chunk := self.read_available(size - len(data))):
            data += chunk
        return bytes(data)

    def seek(self, offset: int) -> int:
        while self._position < offset and self.read_available(offset - self._position):
            pass
        return self._position

    def tell(self) -> int:
        return self._position


class _HeaderReader:
    """Limits tarfile's reads, since it would load a long name or a sparse map of any size into memory."""

    def __init__(self, source: SeekableStream) -> None:
        self.source, self.seek, self.tell = source, source.seek, source.tell
        self.remaining_size = MAX_HEADER_SIZE

    def read(self, size: int) -> bytes:
        self.remaining_size -= size
        if size < 0 or self.remaining_size < 0:
            raise InvalidArchiveError(f"an entry's header is larger than {MAX_HEADER_SIZE} bytes")
        data = self.source.read(size)
        if len(data) < size:
            raise InvalidArchiveError("it is truncated")
        return data


def iter_members(source: SeekableStream) -> Iterator[tarfile.TarInfo]:
    """Yield each entry, with `source` positioned at the start of its content, which the caller may read."""
    reader: Any = _HeaderReader(source)
    try:
        archive: Any = tarfile.TarFile(fileobj=reader, stream=True)  # which keeps no list of members
        while member := archive.next():
            if member.size < 0:
                raise InvalidArchiveError("an entry has a negative size")
            reader.remaining_size = MAX_HEADER_SIZE
            archive.pax_headers.clear()
            yield member
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidArchiveError(str(error)) from None


def generate_archive(files: Iterable[tuple[str, BinaryIO]], chunk_size: int) -> Iterator[bytes]:
    """Yield an archive of `files`, which it closes, in chunks of about `chunk_size` bytes."""
    buffer = bytearray()
    for name, file in files:
        with file:
            member = tarfile.TarInfo(name)
            member.size = file.seek(0, os.SEEK_END)
            buffer += member.tobuf()
            file.seek(0)
            while chunk := file.read(chunk_size):
                buffer += chunk
                if len(buffer) >= chunk_size:
                    chunk = bytes(buffer)
                    buffer.clear()
                    yield chunk
            buffer += bytes(-member.size % tarfile.BLOCKSIZE)
    yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)
