"""Reads the daemon's log from a cursor, which stays valid across restarts and rotations.

A cursor is "FILE-OFFSET". FILE is a hash of the file's first line, which neither a rename nor gzip changes.
"""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple, get_args

from rpmsmith_backend.names import Project
from rpmsmith_backend.responses import LogEntry, LogLevel, LogPage
from rpmsmith_backend.system.daemon_log import parse_line
from rpmsmith_backend.system.logfiles import open_log_at

CURSOR_PATTERN = "^[0-9a-f]{16}-[0-9]{1,15}$"
START_CURSOR = f"{0:016}-0"  # names no file, so reading starts at the oldest
PAGE_SIZE = 256 * 2**10  # bytes of the log, before filtering
LEVELS = get_args(LogLevel)
# EOFError: a compressed file is truncated.
READ_ERRORS = (OSError, EOFError)


@dataclass(frozen=True)
class LogFilter:
    """A `project` without a suffix includes its side directories. One with a suffix includes its actions."""

    level: LogLevel = "info"
    project: Project | None = None
    chroot: str | None = None

    def matches(self, entry: LogEntry) -> bool:
        task, project = entry["task"] or "", entry["project"] or ""
        expected = self.project and (self.project.main if task.startswith("action-") else self.project)
        return (
            entry["level"] in LEVELS[LEVELS.index(self.level) :]
            and (not expected or str(expected) in (project, project.partition(":")[0]))
            and (not self.chroot or task.partition("-")[2] == self.chroot)
        )


class _LogFile(NamedTuple):
    id: str
    file: BufferedIOBase


def find_tail_cursor(path: Path, size: int) -> str:
    """Return the cursor of the first line that starts in the last `size` bytes of the newest file."""
    with ExitStack() as stack:
        if not (newest := next(_open_newest_first(path, stack), None)):
            return START_CURSOR
        if offset := max(0, newest.file.seek(0, 2) - size):
            newest.file.seek(offset - 1)
            offset += len(newest.file.readline()) - 1
        return f"{newest.id}-{offset}"


def read_page(path: Path, cursor: str, log_filter: LogFilter) -> LogPage:
    """Return the entries after `cursor`. If its file has been deleted, start at the oldest that remains."""
    file_id, _, offset_text = cursor.partition("-")
    entries, remaining_size = list[LogEntry](), PAGE_SIZE
    with ExitStack() as stack:
        for log_file in _open_files_since(path, file_id, stack):
            offset = int(offset_text) if log_file.id == file_id else 0
            with suppress(*READ_ERRORS):
                log_file.file.seek(min(offset, 2**40))
                while remaining_size > 0 and (line := log_file.file.readline()).endswith(b"\n"):
                    offset, remaining_size = offset + len(line), remaining_size - len(line)
                    if (entry := parse_line(line[:-1])) and log_filter.matches(entry):
                        entries.append(entry)
            cursor = f"{log_file.id}-{offset}"
            if remaining_size <= 0:
                break
    return LogPage(entries=entries, next_after=cursor, has_more=remaining_size <= 0)


def _open_files_since(path: Path, file_id: str, stack: ExitStack) -> list[_LogFile]:
    """Return the file `file_id` and all newer ones, oldest first."""
    for _ in range(2):  # a concurrent rotation can hide a file from one pass
        files: dict[str, _LogFile] = {}
        for log_file in _open_newest_first(path, stack):
            files.setdefault(log_file.id, log_file)
            if log_file.id == file_id:
                return list(reversed(files.values()))
    return list(reversed(files.values()))


def _open_newest_first(path: Path, stack: ExitStack) -> Iterator[_LogFile]:
    """Yield each file that has a complete line."""
    for each in _list_paths(path):
        with suppress(*READ_ERRORS):
            if file := open_log_at(each, 0):
                first_line = stack.enter_context(file).readline()
                if first_line.endswith(b"\n"):
                    yield _LogFile(hashlib.sha256(first_line).hexdigest()[:16], file)


def _list_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, and then logrotate's NAME.1, NAME.2, ... or NAME-DATE, newest first and without .gz."""
    yield path
    pattern = re.compile(rf"({re.escape(path.name)}([.-])([0-9][0-9-]*))(\.gz)?")
    matches = filter(None, (pattern.fullmatch(each.name) for each in path.parent.iterdir()))
    ages = {match[1]: int(match[3].replace("-", "")) * (1 if match[2] == "." else -1) for match in matches}
    yield from (path.with_name(name) for name in sorted(ages, key=ages.__getitem__))
