"""Reading a task's log, which is plain while it grows and gzipped once the task has ended."""

import os
from contextlib import suppress
from io import BufferedIOBase, BufferedReader, FileIO
from pathlib import Path

from zlib_ng import gzip_ng

# Each reader of a compressed log holds this buffer, whose default is 512 KiB.
gzip_ng.READ_BUFFER_SIZE = 32 * 2**10
FILE_BUFFER_SIZE = 4096


class _GzipLog(gzip_ng.GzipNGFile):
    """Unlike its base class, it closes the file that it is given."""

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file
        super().__init__(fileobj=file, mode="rb")  # type: ignore[no-untyped-call]

    def close(self) -> None:
        with self._file:
            super().close()


def open_log_at(path: Path, offset: int) -> BufferedIOBase | None:
    """Open the plain or the gzipped log at `offset`. An open plain file stays readable after compression."""
    for suffix in ("", ".gz"):
        with suppress(FileNotFoundError):
            file: BufferedIOBase = BufferedReader(FileIO(f"{path}{suffix}"), FILE_BUFFER_SIZE)
            file = _GzipLog(file) if suffix else file
            file.seek(min(offset, 2**40))
            return file
    return None


def get_log_size(path: Path) -> int:
    """Return the uncompressed size. For a gzipped log it is modulo 4 GiB, as in gzip's trailer."""
    with suppress(FileNotFoundError):
        return path.stat().st_size
    with suppress(FileNotFoundError), open(f"{path}.gz", "rb") as file:
        file.seek(-4, os.SEEK_END)
        return int.from_bytes(file.read(), "little")
    return 0
