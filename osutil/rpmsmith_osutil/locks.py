"""File locks. The kernel releases a lock when its holder exits, so none is ever stale."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

POLL_INTERVAL = 0.02


def lock_file(
    path: Path, *, mode: int = 0o600, shared: bool = False, sleep: Callable[[float], None] | None = None
) -> AbstractContextManager[int]:
    """Lock the file at `path`, creating it with `mode`, and yield its descriptor.

    The lock excludes other threads, processes and, on a shared filesystem, hosts. The holder of an exclusive
    lock may rename or remove the file. With `sleep`, the wait polls, and `sleep` may raise to cancel it.
    """
    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
    return _lock(path, lambda: os.open(path, flags, mode), fcntl.LOCK_SH if shared else fcntl.LOCK_EX, sleep)


def lock_directory(path: Path) -> AbstractContextManager[int]:
    """Lock an existing directory. The lock excludes only this host's threads and processes."""
    return _lock(path, lambda: os.open(path, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_EX, None)


def try_lock(path: Path) -> BinaryIO | None:
    """Return the locked file, or None if the lock is taken. Closing the file releases the lock."""
    file = path.open("ab")
    if not _try_flock(file.fileno(), fcntl.LOCK_EX):
        file.close()
        return None
    return file


def is_locked(path: Path) -> bool:
    file = try_lock(path)
    if file:
        file.close()
    return file is None


@contextmanager
def _lock(
    path: Path, open_path: Callable[[], int], operation: int, sleep: Callable[[float], None] | None
) -> Iterator[int]:
    while True:
        descriptor = open_path()
        try:
            if not sleep:
                fcntl.flock(descriptor, operation)
            while sleep and not _try_flock(descriptor, operation):
                sleep(POLL_INTERVAL)
            if _is_same_file(path, descriptor):
                yield descriptor
                return
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child that was forked meanwhile shares the descriptor
            os.close(descriptor)


def _try_flock(descriptor: int, operation: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
        return True
    return False


def _is_same_file(path: Path, descriptor: int) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    return False
