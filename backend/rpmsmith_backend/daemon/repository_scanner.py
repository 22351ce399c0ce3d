"""Announces the package lists that an upgrade, a restore, a new URL or another program has left outdated."""

import logging
import time
from itertools import batched

from sqlalchemy.orm import Session

from rpmsmith_backend.projects.list_reconciliation import list_stored_directories, reconcile_directory
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.tasks import deliveries

log = logging.getLogger(__name__)

MIN_INTERVAL = 60  # seconds between two scans
PAUSE_FACTOR = 4  # each step, and each scan, is followed by a pause of this multiple of its duration
MIN_UPDATE_PAUSE, MAX_STEP_PAUSE = 0.1, 30
MAX_BACKLOG = 20  # waiting messages; a build's messages would wait behind them


class RepositoryScanner:
    def __init__(self, database: Database) -> None:
        self._database, self._step_started_at = database, time.monotonic()

    def run(self) -> None:
        while True:
            started_at = time.monotonic()
            try:
                self.scan_repositories()
            except Exception as error:
                log.warning(
                    "Cannot scan the repositories: %s", error, exc_info=not isinstance(error, OSError)
                )
            time.sleep(min(MIN_INTERVAL + PAUSE_FACTOR * (time.monotonic() - started_at), 3600))

    def scan_repositories(self) -> None:
        self._step_started_at = time.monotonic()
        directories = self._database.read_with_retry(list_stored_directories)
        for batch in batched(self._database.installation.layout.list_all_directories(), 1000, strict=False):
            directories.update(batch)
            self._pause()
        for directory in sorted(directories, key=str):
            try:
                for _ in reconcile_directory(self._database, directory):
                    self._pause(MIN_UPDATE_PAUSE)
                    while self._database.read_with_retry(_has_backlog):
                        self._pause(1)
            except OSError as error:
                log.warning("Cannot scan the repositories of %s: %s", directory, error)
            self._pause()

    def _pause(self, min_seconds: float = 0) -> None:
        duration = time.monotonic() - self._step_started_at
        time.sleep(max(min_seconds, min(PAUSE_FACTOR * duration, MAX_STEP_PAUSE)))
        self._step_started_at = time.monotonic()


def _has_backlog(session: Session) -> bool:
    return deliveries.is_every_queue_longer(session, MAX_BACKLOG)
