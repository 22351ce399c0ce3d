"""Shows a running task's backend.log, with the builder's output at its place in it."""

import re
import sys
import threading
from contextlib import suppress

from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_cli.client import Client
from rpmsmith_cli.display import escape_log_text

# The lines of backend.log between which the builder writes.
BUILD_START = re.compile(rb"\] Downloading the builder-live\.log file")
BUILD_END = re.compile(
    rb"\] (Downloading results from builder|Re-try request for task|Build (failed|canceled))"
)
MAX_LINE_LENGTH = 2**16


class LogMerger:
    def __init__(self, client: Client, build_id: int, chroot: str) -> None:
        self._client, self._build_id, self._chroot = client, build_id, chroot
        self._lock = threading.RLock()
        self._builder_offset = 0  # of the next byte to show
        self._unfinished_line = b""

    def follow_task(self) -> None:
        """Write to stderr until the task has ended."""
        follower = threading.Thread(target=self._follow_builder_log, daemon=True)
        rest = b""
        try:
            for chunk in self._client.log(self._build_id, self._chroot, follow=True):
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if BUILD_END.search(line):
                        self._drain_builder_log()
                    self._write(line + b"\n")
                    if not follower.ident and BUILD_START.search(line):
                        follower.start()
            self._write(rest)
            self._drain_builder_log()
        finally:
            with self._lock:
                self._builder_offset = sys.maxsize  # the follower writes nothing more

    def _follow_builder_log(self) -> None:
        with suppress(RpmsmithError, OSError):  # the main thread meets the same error, and reports it
            self._copy_builder_log(follow=True)

    def _drain_builder_log(self) -> None:
        self._copy_builder_log(follow=False)
        with self._lock:
            if self._unfinished_line:
                self._write(self._unfinished_line + b"\n")
                self._unfinished_line = b""

    def _copy_builder_log(self, *, follow: bool) -> None:
        """Both threads may read the same bytes. The first to get them shows them."""
        offset = self._builder_offset
        for chunk in self._client.log(self._build_id, self._chroot, "builder", offset=offset, follow=follow):
            with self._lock:
                data = self._unfinished_line + chunk[min(self._builder_offset - offset, len(chunk)) :]
                offset += len(chunk)
                self._builder_offset = max(self._builder_offset, offset)
                end = data.rfind(b"\n") + 1
                end = len(data) if len(data) - end > MAX_LINE_LENGTH else end
                self._write(data[:end])
                self._unfinished_line = data[end:]

    def _write(self, data: bytes) -> None:
        with self._lock:
            if data:
                is_terminal = sys.stderr.isatty()
                sys.stderr.buffer.write(
                    escape_log_text(data.decode(errors="replace")) if is_terminal else data
                )
                sys.stderr.buffer.flush()
