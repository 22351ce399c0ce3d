"""File operations that are atomic, and durable after a power failure."""

import errno
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rpmsmith_osutil.locks import lock_file
from rpmsmith_osutil.subprocesses import CommandError, run_command

REMOVAL_TIMEOUT = 6 * 3600
MAX_SYNC_THREAD_COUNT, MIN_PATHS_PER_THREAD = 16, 8


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(root: Path) -> None:
    """Concurrent calls of fsync share the file system's journal commits."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import for a client command

    def sync_paths(start: int) -> None:
        for path in paths[start::thread_count]:
            sync_path(path)

    paths = [*root.rglob("*"), root, root.parent]
    thread_count = min(MAX_SYNC_THREAD_COUNT, len(paths) // MIN_PATHS_PER_THREAD) or 1
    if thread_count == 1:
        sync_paths(0)
        return
    with ThreadPoolExecutor(thread_count, "sync") as executor:
        list(executor.map(sync_paths, range(thread_count)))


@contextmanager
def write_atomically(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path`, synced, if the block succeeds. The umask applies to `mode`."""
    # The name is fixed, so the next attempt reuses the temporary file that a crash leaves.
    temporary = path.with_name(f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.part")
    with lock_file(temporary, mode=mode) as descriptor:
        try:
            os.ftruncate(descriptor, 0)
            with open(descriptor, "wb", closefd=False) as file:
                yield file
            os.fsync(descriptor)
            temporary.replace(path)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
    sync_path(path.parent)


def remove_abandoned_writes(directory: Path) -> None:
    """Remove the temporary files that killed callers of `write_atomically` have left in `directory`.

    It is needed wherever the same path may never be written again. A write in progress holds its lock.
    """

    def skip_locked_file(_: float) -> None:
        raise BlockingIOError

    for path in directory.glob(f".{'[0-9a-f]' * 16}.part"):
        with suppress(OSError), lock_file(path, sleep=skip_locked_file):
            path.unlink()


def ensure_text(path: Path, text: str) -> None:
    if not path.exists() or path.read_bytes() != text.encode():
        with write_atomically(path) as file:
            file.write(text.encode())


def create_file(path: Path, content: bytes) -> None:
    """Write and sync a new file. Its name is durable once its directory is synced."""
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def link_or_copy(source: Path, destination: Path) -> None:
    """Create `destination` as a hard link to `source` or, if the kernel refuses that, as a synced copy."""
    try:
        os.link(source, destination)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EMLINK, errno.EXDEV):  # EPERM: another user's file
            raise
        shutil.copyfile(source, destination)
        sync_path(destination)


def copy_tree(source: Path, target: Path, copy_file: Callable[[Path, Path], object] = shutil.copy2) -> None:
    """Unlike shutil.copytree, raise the first error with its errno, by which a full disk is recognized."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_symlink():
            path.copy_into(target, follow_symlinks=False)
        elif path.is_dir():
            copy_tree(path, target / path.name, copy_file)
        else:
            copy_file(path, target / path.name)
    shutil.copystat(source, target)


def create_directory(directory: Path, mode: int = 0o777) -> None:
    """Durably create `directory` and its parents, unless it exists. Only `directory` gets `mode`."""
    if not directory.is_dir():
        create_directory(directory.parent)
        directory.mkdir(mode, exist_ok=True)
        sync_path(directory.parent)


def remove_tree(path: Path) -> None:
    """Unlike shutil.rmtree, remove directories of any depth and mode. Symbolic links are not followed."""
    remove: list[str | Path] = ["rm", "-rf", "--", path]
    with suppress(CommandError):
        run_command(remove, timeout=REMOVAL_TIMEOUT)
        return
    with suppress(CommandError):
        run_command(["chmod", "-R", "u+rwX", "--", path], timeout=REMOVAL_TIMEOUT)
    try:
        run_command(remove, timeout=REMOVAL_TIMEOUT)
    except CommandError as error:
        raise OSError(error.stderr[-500:] or str(error)) from None


@contextmanager
def shorten_socket_path(socket_path: Path) -> Iterator[str]:
    """Yield an address for `socket_path` that fits the kernel's limit of 107 bytes."""
    directory = os.open(socket_path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{socket_path.name}"
    finally:
        os.close(directory)
