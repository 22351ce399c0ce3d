"""Keeping the host's cache of clean roots within its limits."""

import shutil
import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import GiB
from rpmsmith_backend.states import ACTIVE
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Action, Lease, Task
from rpmsmith_backend.system.storage_health import get_min_free_disk
from rpmsmith_buildroot.cache import KINDS, Cache
from rpmsmith_buildroot.layers import sync_layers

DEFAULT_CACHE_SIZE = 20 * GiB
EVICTION_INTERVAL = 60  # seconds between scans of a cache that has no new layer


def get_cache_size_limit(installation: Installation) -> int:
    configured = installation.config.build_roots.cache_size
    return (
        min(DEFAULT_CACHE_SIZE, shutil.disk_usage(installation.state_dir).total // 4)
        if configured is None
        else configured
    )


class CacheMaintainer:
    """Releases the pins of ended leases, evicts, and syncs new layers. One process of each host runs it."""

    def __init__(self, database: Database) -> None:
        self._database, self._installation = database, database.installation
        self._scanned_version, self._next_scan_at = 0, 0.0

    def run(self) -> None:
        if not self._installation.build_roots.exists():
            return
        cache = Cache(self._installation.build_roots)
        cache.release_inactive_holders(lambda: self._database.read_with_retry(_list_holders))
        version = max((cache.directory / kind).stat().st_mtime_ns for kind in KINDS if kind != "metadata")
        if version != self._scanned_version or time.monotonic() > self._next_scan_at:
            # With less free space than that, no task would start.
            min_free_space = 2 * get_min_free_disk(self._installation, cache.directory)
            is_within_limits = cache.evict_entries(get_cache_size_limit(self._installation), min_free_space)
            sync_layers(cache)
            self._scanned_version, self._next_scan_at = (
                version,
                time.monotonic() + EVICTION_INTERVAL * is_within_limits,
            )


def _list_holders(session: Session) -> set[str]:
    """A lease pins its roots, and a slot the metadata that it checks packages against."""
    queries = (select(table.slot).where(table.state.in_(ACTIVE)) for table in (Task, Action))
    slots = {slot for query in queries for slot in session.scalars(query) if slot}
    return {*session.scalars(select(Lease.id)), *slots}
