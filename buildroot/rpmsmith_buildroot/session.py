"""One holder's use of the cache: its pins, its progress messages and its cancellation."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from rpmsmith_buildroot.cache import Cache, Kind
from rpmsmith_buildroot.errors import CanceledError
from rpmsmith_osutil.locks import lock_file
from rpmsmith_osutil.subprocesses import run_command

COMMAND_TIMEOUT = 3600


@dataclass
class Session:
    cache: Cache
    holder: str
    """Letters and digits. What the session uses stays in the cache while `holder` is active."""
    report: Callable[[str], None] = lambda _: None
    """Receives progress messages, from any thread."""
    uid: int | None = None
    """The user that installs and owns layers, in place of root."""
    download_timeout: float = 30
    """Seconds for which a mirror may stall."""
    _canceled: threading.Event = field(default_factory=threading.Event, init=False)

    def cancel(self) -> None:
        self._canceled.set()

    def sleep(self, seconds: float) -> None:
        if self._canceled.wait(seconds):
            raise CanceledError

    def check_canceled(self) -> None:
        if self._canceled.is_set():
            raise CanceledError

    def pin_entry(self, kind: Kind, name: str) -> Path:
        return self.cache.pin_entry(self.holder, kind, name)

    @contextmanager
    def lock_entry(self, entry: Path, activity: str | None = None) -> Iterator[None]:
        """Exclude other creators of `entry`. A wait is reported as one for `activity`."""

        def sleep(seconds: float) -> None:
            nonlocal activity
            if activity:
                self.report(f"Waiting while another build is {activity}")
                activity = None
            self.sleep(seconds)

        path = self.cache.directory / "locks" / entry.name
        with lock_file(path, sleep=sleep):
            try:
                yield
            finally:
                path.unlink()

    def ensure_file(
        self, kind: Kind, name: str, create: Callable[[Path], None], activity: str | None = None
    ) -> Path:
        """Return the entry. If it is missing, one session calls `create`, which must write it atomically."""
        path = self.pin_entry(kind, name)
        if not path.exists():
            with self.lock_entry(path, activity):
                if not path.exists():
                    create(path)
        return path

    def run_command(self, argv: Sequence[str | Path], stdin: Iterable[bytes] = ()) -> bytes:
        return run_command(argv, timeout=COMMAND_TIMEOUT, stdin=stdin, check_canceled=self.check_canceled)
