"""What the Pulp repositories of one process share: the client, the upload threads, and batches of updates."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rpmsmith_backend.store.database import Database
from rpmsmith_createrepo.batching import Request, RequestBatcher
from rpmsmith_osutil.locks import lock_file
from rpmsmith_worker.errors import ClaimLost
from rpmsmith_worker.results.pulp.client import PulpClient
from rpmsmith_worker.results.pulp.distributions import ChrootObjects
from rpmsmith_worker.results.pulp.errors import PulpError, RequestFailed
from rpmsmith_worker.results.pulp.references import ReferenceTable
from rpmsmith_worker.results.pulp.updates import ChrootUpdater, Update

TRANSFER_COUNT = 4  # concurrent uploads or downloads of one task or action
MAX_BATCH_DELAY = 3  # seconds for which an update waits for the uploads of other builds


class PulpConnection:
    def __init__(self, database: Database) -> None:
        self.database, self._batcher = database, RequestBatcher[Update]()
        self._uploading_names, self._upload_ended = list[str](), threading.Condition()
        config = database.installation.config.pulp
        self._client = PulpClient(config) if config else None

    @property
    def client(self) -> PulpClient:
        if not self._client:
            raise PulpError("the project is stored in Pulp, but the configuration has no [pulp] table")
        return self._client

    def run_transfers[T, R](self, transfer: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """After an exception, no further transfer starts."""
        with ThreadPoolExecutor(TRANSFER_COUNT) as executor:
            return list(executor.map(transfer, items))

    @contextmanager
    def track_uploads(self, name: str) -> Iterator[None]:
        """An update of the repository `name` follows the block, so the next batch waits briefly for it."""
        with self._upload_ended:
            self._uploading_names.append(name)
        try:
            yield
        finally:
            with self._upload_ended:
                self._uploading_names.remove(name)
                self._upload_ended.notify_all()

    @contextmanager
    def lock_chroot(self, name: str, path: Path) -> Iterator[ChrootUpdater]:
        """Readers need the lock too, because Pulp deletes a version once it has a successor."""
        client, cache_dir = self.client, self.database.installation.cache
        with lock_file(lock_path := cache_dir / f"pulp-{hashlib.sha256(name.encode()).hexdigest()}.lock"):
            try:
                table = ReferenceTable(self.database, name)
                yield ChrootUpdater(client, ChrootObjects(client, name), table, path)
            finally:
                lock_path.unlink(missing_ok=True)

    def apply_update(self, name: str, path: Path, update: Update) -> None:
        """The updates that wait for one repository in this process share a version and a publication."""
        self._batcher.submit(name, update, partial(self._apply_batch, name, path))

    def _apply_batch(self, name: str, path: Path, queue: Iterator[Request[Update]]) -> None:
        with self._upload_ended:
            self._upload_ended.wait_for(lambda: name not in self._uploading_names, MAX_BATCH_DELAY)
        requests: list[Request[Update]] = []
        try:
            self._apply_requests(name, path, queue, requests)
        except PulpError, RequestFailed:
            if len(requests) < 2:
                raise
            for request in requests:  # so that one update cannot fail the others
                try:
                    self._apply_requests(name, path, [request], [])
                except (PulpError, RequestFailed) as error:
                    request.error = error

    def _apply_requests(
        self, name: str, path: Path, queue: Iterable[Request[Update]], accepted: list[Request[Update]]
    ) -> None:
        with self.lock_chroot(name, path) as updater:
            for request in queue:
                try:
                    request.item.verify_claim()
                    accepted.append(request)
                except ClaimLost as error:
                    request.error = error
            if accepted:
                updater.apply([request.item for request in accepted])
