"""Files to and from a builder, each way as one tar stream. A sandbox's files are read directly."""

import io
import os
import shlex
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

from rpmsmith_backend.config.settings import Limits
from rpmsmith_backend.states import Code
from rpmsmith_backend.system.tarstream import (
    ForwardStream,
    InvalidArchiveError,
    generate_archive,
    iter_members,
)
from rpmsmith_worker.errors import BuilderLost, ConnectionLost, TaskEnded
from rpmsmith_worker.remote import local_files
from rpmsmith_worker.remote.local_files import Entry
from rpmsmith_worker.remote.ssh import PACKET_SIZE, SshConnection

MAX_DEPTH, MAX_PATH_LENGTH = 16, 1000
FLUSH_SIZE, FINAL_FLUSH_SIZE = 2 * 2**20, 128 * 2**10
# tar stops at the end marker, and what follows it is drained.
UNPACK_UPLOAD_COMMAND = "mkdir -p in && tar -xpf - --no-same-owner -C in && cat >/dev/null"


def send_files(
    connection: SshConnection,
    files: Mapping[str, str | Path],
    *,
    upload: Path | None = None,
    then: str = "true",
) -> None:
    """Create each file from a text or a local file, and run the command `then`.

    With `upload`, `files` have to fit in memory, and that archive is unpacked into the directory `in`.
    """
    members = (
        (name, content.open("rb") if isinstance(content, Path) else io.BytesIO(content.encode()))
        for name, content in files.items()
    )
    command, chunks = f"tar -xmf - --no-same-owner && {then}", generate_archive(members, PACKET_SIZE)
    if not upload:
        connection.run(command, chunks)
        return
    archive = b"".join(chunks)
    # Unlike tar, dd reads nothing past the first archive.
    dd_command = f"dd bs=64K count={len(archive)} iflag=count_bytes,fullblock status=none"
    with upload.open("rb") as file:
        connection.run(
            f"{dd_command} | {command} && {UNPACK_UPLOAD_COMMAND}",
            chain([archive], iter(partial(file.read, PACKET_SIZE), b"")),
        )


def download_directory(
    connection: SshConnection,
    directory: str,
    target: Path,
    limits: Limits,
    admit_file: Callable[[str, int], bool] = lambda name, size: True,
) -> list[str]:
    """Download the regular files of `directory` on the builder, if `admit_file(name, size)` is true.

    Return the names of the entries that were skipped for their type or their name.
    """
    skipped_names, total_size = [], 0
    with closing(_iter_entries(connection, directory)) as entries:
        for entry_count, entry in enumerate(entries, 1):
            connection.check_open()
            total_size += entry.size
            check_limits(entry_count, total_size, limits)
            if entry.write_chunk and _is_safe_name(entry.name):
                if admit_file(entry.name, entry.size):
                    # As text: pathlib costs more than a small file does.
                    _save_file(connection, entry.write_chunk, entry.size, f"{target}/{entry.name}")
            elif not entry.is_directory:
                skipped_names.append(entry.name[:200])
    return skipped_names


def _iter_entries(connection: SshConnection, directory: str) -> Generator[Entry]:
    if connection.local_directory and not os.path.isabs(directory):
        yield from local_files.iter_entries(connection.local_directory, directory, _is_safe_name)
        connection.ping()  # the files of a builder that was stopped may have been removed meanwhile
    else:
        yield from _iter_archive_entries(connection, directory)


def _iter_archive_entries(connection: SshConnection, directory: str) -> Iterator[Entry]:
    with connection.start(f"tar -cf - --hard-dereference -b 512 -C {shlex.quote(directory)} .") as process:
        stream = ForwardStream(process.read)

        def write_chunk(descriptor: int, size: int) -> int:
            data = remainder = stream.read_available(size)
            while remainder:
                remainder = remainder[os.write(descriptor, remainder) :]
            return len(data)

        try:
            for index, member in enumerate(iter_members(stream)):
                if index or not member.isdir():  # the first is the directory itself
                    is_file = member.isreg() and not member.issparse()
                    name = member.name.removeprefix("./")
                    yield Entry(name, member.size, member.isdir(), write_chunk if is_file else None)
        except InvalidArchiveError as error:
            process.connection.ping()
            raise BuilderLost(f"its results are not a tar stream: {process.read_stderr() or error}") from None
        stream.read(2**20)  # tar's padding
        # Status 1 only means that a file changed meanwhile. An RPM that did fails its digests.
        if process.wait_for_exit() > 1:
            raise BuilderLost(f"its results cannot be read: {process.read_stderr()}")


def check_limits(member_count: int, size: int, limits: Limits) -> None:
    if member_count > limits.result_files:
        message = f"The results have more than {limits.result_files} files (limits.result_files)"
        raise TaskEnded(Code.RESULTS_TOO_LARGE, message)
    if size > limits.result_size:
        message = f"The results are larger than {limits.result_size} bytes (limits.result_size)"
        raise TaskEnded(Code.RESULTS_TOO_LARGE, message)


def _is_safe_name(name: str) -> bool:
    """Whether `name` stays inside the directory and is not hidden, as markers and temporary files are."""
    parts = name.split("/")
    has_safe_parts = name.isprintable() and all(
        0 < len(part.encode()) < 250 and part[0] != "." for part in parts
    )
    return has_safe_parts and len(parts) <= MAX_DEPTH and len(name.encode()) <= MAX_PATH_LENGTH


def _save_file(
    connection: SshConnection, write_chunk: Callable[[int, int], int], size: int, path: str
) -> None:
    descriptor, offset, flushed_size = _create_file(path), 0, 0
    try:
        if size > 2**20:
            os.posix_fallocate(descriptor, 0, size)  # so that concurrent downloads see the space as taken
        while offset < size:
            connection.check_open()  # a stopped sandbox's space is free only once its file is closed
            if not (chunk_size := write_chunk(descriptor, size - offset)):
                raise ConnectionLost("SSH connection failed: the download ended early")
            offset += chunk_size
            if offset - flushed_size >= (FLUSH_SIZE if offset < size else FINAL_FLUSH_SIZE):
                # This starts the write to disk, which then overlaps the rest of the download.
                os.posix_fadvise(descriptor, flushed_size, offset - flushed_size, os.POSIX_FADV_DONTNEED)
                flushed_size = offset
    finally:
        os.close(descriptor)


def _create_file(path: str) -> int:
    create = partial(os.open, path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        try:
            return create()
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path))
            return create()
    except FileExistsError, NotADirectoryError:
        raise BuilderLost(f"two entries of its results have the name {os.path.basename(path)}") from None
