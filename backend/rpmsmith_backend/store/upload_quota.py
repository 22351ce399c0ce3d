"""Limits the disk space that uploads use, for each token and in total.

Every stored upload counts, or a build that fails at once would exempt its upload. To make space, the uploads
that only `retry` could still use are evicted. The accounting is in memory, and is loaded from the directory.
"""

import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import Conflict, NotFound, TooLarge, Unavailable
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_backend.store import uploads
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Build
from rpmsmith_backend.system import storage_health

MIN_CHARGED_SIZE = 64 * 2**10  # so that the quotas also limit the number of files
SMALL_UPLOAD_SIZE = 2**20
SUBMISSION_PERIOD = 3600  # seconds for which an upload without a build is not evicted


class _Entry(NamedTuple):
    size: int
    stored_at: float  # infinity while it is being received


class UploadQuota:
    """Uploads over the private socket have no quota, and are limited only by the free space."""

    def __init__(self, database: Database) -> None:
        self._database, self._installation = database, database.installation
        self._entries: dict[str, _Entry] = {}  # by upload id, oldest first
        self._usage = Counter[str]()  # by id prefix
        self._is_loaded = False
        self._lock = threading.Lock()  # never held during I/O, since the event loop takes it

    def load_usage(self) -> None:
        """Scan the directory. This also accounts for the files that others have deleted."""
        started_at, scanned = time.time(), dict[str, _Entry]()
        with os.scandir(self._installation.uploads) as files:
            for file in (file for file in files if file.name.endswith(".tar")):
                with suppress(FileNotFoundError):
                    status = file.stat()
                    scanned[file.name.removesuffix(".tar")] = _Entry(status.st_size, status.st_mtime)
        oldest_first = dict(sorted(scanned.items(), key=lambda item: item[1].stored_at))
        with self._lock:
            newer = {key: entry for key, entry in self._entries.items() if entry.stored_at >= started_at}
            self._entries, self._usage, self._is_loaded = {}, Counter(), True
            for upload_id, entry in (oldest_first | newer).items():
                self._set_entry(upload_id, entry)

    @contextmanager
    def track_upload(self, upload_id: str) -> Iterator[None]:
        """After the block, replace the upload's reservation by the size of its file, if there is one."""
        entry = None
        try:
            yield
            entry = _Entry(
                uploads.get_archive_path(self._installation, upload_id).stat().st_size, time.time()
            )
        finally:
            with self._lock:
                self._set_entry(upload_id, entry)

    def reserve_space(self, upload_id: str, size: int, written_size: int) -> None:
        """Let the upload grow to `size` bytes, or raise TooLarge or Unavailable."""
        installation, prefix = self._installation, uploads.get_prefix(upload_id)
        is_local = prefix == uploads.LOCAL_PREFIX
        if not self._is_loaded and not is_local:
            self.load_usage()
        reserve = storage_health.get_database_reserve(installation, installation.uploads)
        is_small = size <= SMALL_UPLOAD_SIZE and (is_local or self._usage[prefix] < reserve // 4)
        storage_health.require_free_space(
            installation, installation.uploads, size - written_size, is_small=is_small
        )
        if not is_local and self._try_reserve(upload_id, size):
            with self._database.begin_write() as session:
                self._evict_uploads(session, upload_id, size)
            if error := self._try_reserve(upload_id, size):
                raise error

    def delete_upload(self, upload_id: str) -> None:
        if not uploads.get_archive_path(self._installation, upload_id).exists():
            raise NotFound(f"upload {upload_id} does not exist")
        with self._database.begin_write() as session:
            if not uploads.list_build_states(session, upload_id).isdisjoint(UNFINISHED):
                raise Conflict(f"an unfinished build needs upload {upload_id}")
            self._delete_file(upload_id)

    def delete_unused_uploads(self, token_name: str) -> None:
        """Delete the uploads of a token that no build has used."""
        pattern = f"{uploads.derive_prefix(token_name)}*.tar"
        if upload_ids := [path.stem for path in self._installation.uploads.glob(pattern)]:
            with self._database.begin_write() as session:
                for upload_id in upload_ids:
                    if not uploads.list_build_states(session, upload_id):
                        self._delete_file(upload_id)

    def _get_quotas(self) -> tuple[int, int]:
        """Return the quota of each token, and that of all together."""
        limits = self._installation.config.limits
        total, per_token = limits.upload_quota, limits.upload_quota_per_token
        if total is None:
            total = storage_health.get_disk_size(self._installation.uploads) * 2 // 5
        return min(total, total // 4 if per_token is None else per_token), total

    def _get_excess(self, upload_id: str, size: int, quotas: tuple[int, int]) -> tuple[int, int]:
        """Return by how many bytes each of `quotas` is exceeded if the upload has `size`. Needs the lock."""
        growth = max(size, MIN_CHARGED_SIZE) - self._entries.get(upload_id, _Entry(0, 0)).size
        own_usage = self._usage[uploads.get_prefix(upload_id)]
        total_usage = self._usage.total() - self._usage[uploads.LOCAL_PREFIX]
        return own_usage + growth - quotas[0], total_usage + growth - quotas[1]

    def _try_reserve(self, upload_id: str, size: int) -> TooLarge | Unavailable | None:
        per_token, total = quotas = self._get_quotas()
        with self._lock:
            own_excess, total_excess = self._get_excess(upload_id, size, quotas)
            if own_excess > 0:
                return TooLarge(
                    f"this token's uploads would exceed {per_token} bytes (limits.upload_quota_per_token): "
                    "delete its unused uploads, or wait for its builds to end"
                )
            if total_excess > 0:
                return Unavailable(
                    f"the uploads of all tokens would exceed {total} bytes (limits.upload_quota)"
                )
            self._set_entry(upload_id, _Entry(size, math.inf))
        return None

    def _evict_uploads(self, session: Session, upload_id: str, size: int) -> None:
        """Delete the oldest evictable uploads, the token's own first, but none unless `size` then fits."""
        prefix, quotas = uploads.get_prefix(upload_id), self._get_quotas()
        with self._lock:
            (own_excess, total_excess), entries = (
                self._get_excess(upload_id, size, quotas),
                self._entries.copy(),
            )
        needed_ids = set(session.scalars(select(Build.upload).where(Build.state.in_(UNFINISHED))))
        evicted_ids, expired_before = [], time.time() - SUBMISSION_PERIOD
        for key in sorted(entries, key=lambda key: not key.startswith(prefix)):
            is_own, entry = key.startswith(prefix), entries[key]
            if max(own_excess, total_excess) <= 0 or (own_excess > 0 and not is_own):
                break
            if key in needed_ids or key.startswith(uploads.LOCAL_PREFIX) or entry.stored_at == math.inf:
                continue
            if entry.stored_at < expired_before or uploads.list_build_states(session, key):
                evicted_ids.append(key)
                own_excess, total_excess = own_excess - entry.size * is_own, total_excess - entry.size
        if max(own_excess, total_excess) <= 0:
            for key in evicted_ids:
                self._delete_file(key)

    def _delete_file(self, upload_id: str) -> None:
        """The caller has a write transaction, so no build that needs the upload is accepted meanwhile."""
        uploads.get_archive_path(self._installation, upload_id).unlink(missing_ok=True)
        with self._lock:
            self._set_entry(upload_id, None)

    def _set_entry(self, upload_id: str, entry: _Entry | None) -> None:
        prefix = uploads.get_prefix(upload_id)
        self._usage[prefix] -= self._entries.pop(upload_id, _Entry(0, 0)).size
        if entry:
            self._entries[upload_id] = entry = entry._replace(size=max(entry.size, MIN_CHARGED_SIZE))
            self._usage[prefix] += entry.size
