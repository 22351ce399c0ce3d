"""`backend.log`, which is public, and the compression of a task's logs at its end."""

import logging
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from zlib_ng import gzip_ng

from rpmsmith_backend.system.daemon_log import PREFIX, escape_control_characters
from rpmsmith_osutil.files import write_atomically

daemon_logger = logging.getLogger("rpmsmith_worker.task")
FORMAT = logging.Formatter(f"{PREFIX} %(message)s")


class TaskLog:
    """Writes to `backend.log` and to the daemon's log. Only the latter gets tracebacks."""

    def __init__(self, path: Path, task_key: str) -> None:
        self.path, self._key = path, task_key

    def info(self, message: str) -> None:
        self._write_line(logging.INFO, message)

    def write_details(self, messages: Iterable[str]) -> None:
        """Write a line for each of many items. The daemon's log omits them."""
        self._append_lines(logging.INFO, messages)

    def warning(self, message: str) -> None:
        self._write_line(logging.WARNING, message)

    def error(self, message: str, cause: BaseException | None = None) -> None:
        self._write_line(logging.ERROR, message, cause)

    def _write_line(self, level: int, message: str, cause: BaseException | None = None) -> None:
        daemon_logger.log(level, "%s", message, exc_info=cause, extra={"task": self._key})
        self._append_lines(level, [message])

    def _append_lines(self, level: int, messages: Iterable[str]) -> None:
        prefix = FORMAT.format(logging.LogRecord(daemon_logger.name, level, "", 0, "", None, None))
        # Indented, so that a build's own text cannot imitate a log line.
        texts = (escape_control_characters(message).replace("\n[", "\n [") for message in messages)
        # Never created here: a slot that has lost its claim must not recreate a finished log.
        with suppress(OSError), open(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.write("".join(f"{prefix}{text}\n" for text in texts).encode())


def compress_log(path: Path) -> None:
    with suppress(FileNotFoundError), path.open("rb") as uncompressed:
        with (
            write_atomically(_get_gzip_path(path)) as file,
            gzip_ng.GzipFile(path.name, "wb", 3, file) as compressed,
        ):
            shutil.copyfileobj(uncompressed, compressed, 2**20)
        path.unlink()


def reopen_log(path: Path) -> None:
    """Create the uncompressed log, from the compressed one if a slot died in the last stage."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists() and _get_gzip_path(path).exists():
        with gzip_ng.GzipFile(_get_gzip_path(path)) as compressed, write_atomically(path) as file:
            shutil.copyfileobj(compressed, file)
    path.touch()
    _get_gzip_path(path).unlink(missing_ok=True)


def _get_gzip_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.gz")
