"""Reading a directory of a builder that is on this host, while its build may still be changing it.

The build controls every name below its work directory. So each is opened relative to its parent, as O_PATH
and without following a link, and only then is its type trusted. Even opening a FIFO could block forever.
"""

import os
import stat
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rpmsmith_worker.errors import BuilderLost

MAX_CHUNK_SIZE = 2 * 2**20


class Entry(NamedTuple):
    """An entry of a builder's directory. It is valid until the next one is read."""

    name: str  # relative to that directory
    size: int
    is_directory: bool
    # Of a regular file: `write_chunk(target_fd, max_size)` copies its next bytes, and returns their number.
    write_chunk: Callable[[int, int], int] | None


def iter_entries(
    work_directory: Path, directory: str, should_enter: Callable[[str], bool]
) -> Generator[Entry]:
    """Yield all entries below the relative path `directory`, in the directories that pass `should_enter`."""
    try:
        with ExitStack() as stack:
            descriptor = stack.enter_context(_open_descriptor(str(work_directory), os.O_PATH))
            for name in directory.split("/"):
                descriptor = stack.enter_context(
                    _open_descriptor(name, os.O_PATH | os.O_NOFOLLOW, descriptor)
                )
            yield from _walk_directory(descriptor, "", should_enter)
    except (FileNotFoundError, NotADirectoryError, PermissionError, BlockingIOError) as error:
        raise BuilderLost(f"its results cannot be read: {error.strerror}") from None


def _walk_directory(parent: int, prefix: str, should_enter: Callable[[str], bool]) -> Iterator[Entry]:
    with (
        _open_descriptor(".", os.O_RDONLY | os.O_DIRECTORY, parent) as directory_fd,
        os.scandir(directory_fd) as children,
    ):
        for child in children:
            with ExitStack() as stack:
                try:
                    descriptor = stack.enter_context(
                        _open_descriptor(child.name, os.O_PATH | os.O_NOFOLLOW, parent)
                    )
                except FileNotFoundError:
                    yield Entry(prefix + child.name, 0, False, None)  # so that it counts towards the limit
                    continue
                name, status = prefix + child.name, os.fstat(descriptor)
                if stat.S_ISREG(status.st_mode):
                    # With O_NONBLOCK, a lease that the build holds on the file is an error and not a delay.
                    source = stack.enter_context(
                        _open_descriptor(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
                    )
                    yield Entry(name, status.st_size, False, partial(_copy_chunk, source))
                elif stat.S_ISDIR(status.st_mode) and should_enter(name):
                    yield Entry(name, 0, True, None)
                    yield from _walk_directory(descriptor, f"{name}/", should_enter)
                else:
                    yield Entry(name, 0, False, None)


def _copy_chunk(source: int, target: int, size: int) -> int:
    """A file that has shrunk is padded with zeros, as tar does."""
    size = min(size, MAX_CHUNK_SIZE)
    return os.sendfile(target, source, None, size) or os.write(target, bytes(size))


@contextmanager
def _open_descriptor(name: str, flags: int, parent: int | None = None) -> Iterator[int]:
    descriptor = os.open(name, flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
