"""The public API: a dnf repository that is updated in place."""

import errno
import hashlib
import logging
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rpmsmith_createrepo.batching import Request, RequestBatcher
from rpmsmith_createrepo.change import Change, Publication, Settings
from rpmsmith_createrepo.errors import CorruptRepodataError, RepoError
from rpmsmith_createrepo.index import Index
from rpmsmith_createrepo.repodata import Repodata
from rpmsmith_createrepo.repodata_writer import RepodataWriter
from rpmsmith_createrepo.rpm_reader import DescribeAll
from rpmsmith_createrepo.rpm_scanner import MARKER
from rpmsmith_createrepo.transaction import UpdateTransaction
from rpmsmith_osutil.files import create_directory
from rpmsmith_osutil.locks import lock_directory, lock_file

__all__ = ["DEFAULT_GRACE", "MARKER", "Change", "PackageEntry", "Publication", "Repository"]


DEFAULT_GRACE = 600.0  # seconds for which superseded metadata is kept, for clients that are downloading it

log = logging.getLogger(__name__)
_batcher: RequestBatcher[Change] = RequestBatcher()


@dataclass(frozen=True)
class PackageEntry:
    href: str
    name: str
    epoch: str
    version: str
    release: str
    arch: str
    build_time: int
    source_rpm: str  # empty for a source package
    shadowed: bool  # a newer build has the same NEVRA, so clients do not see this one


class Repository:
    def __init__(
        self,
        directory: Path,
        *,
        cache_dir: Path,
        devel: bool = False,
        baseurl: str | None = None,
        sign: Callable[[bytes], bytes] | None = None,
        marked_only: bool = False,
        describe_all: DescribeAll | None = None,
        appstream_origin: str | None = None,
        grace: float = DEFAULT_GRACE,
        on_publish: Callable[[Publication], None] | None = None,
    ) -> None:
        """`on_publish` is called under the lock after each update, also one that changed nothing.

        Changes that share a publish cause one call, to the function of one of them.
        """
        self.directory = directory.resolve()
        self._settings = Settings(
            directory=self.directory,
            cache_dir=cache_dir,
            devel=devel,
            baseurl=baseurl,
            marked_only=marked_only,
            appstream_origin=appstream_origin,
            grace=grace,
            signed=sign is not None,
            sign=sign,
            describe_all=describe_all,
            on_publish=on_publish,
        )
        self._repodata = Repodata(self.directory / "devel" if devel else self.directory)
        key = hashlib.sha256(os.fsencode(self.directory)).hexdigest()[:32]
        self._lock_path = cache_dir / key[:2] / f"{key}.lock"
        self._cache_path = self._lock_path.with_suffix(".devel" if devel else ".public")

    @property
    def repomd_file(self) -> Path:
        return self._repodata.path / "repomd.xml"

    def apply(self, change: Change) -> None:
        """Publish `change`. It is durable when this method returns."""
        _batcher.submit(self._settings, change, self._process_batch)

    def listed(self) -> Iterator[PackageEntry]:
        """Return the repository's packages, including shadowed ones. This publishes nothing."""
        if not self._repodata.path.exists():
            return iter(())
        with self._lock_repository():
            rows = self._run_transaction(_list_packages)
        return (PackageEntry(*row[:-1], bool(row[-1])) for row in rows)

    def forget(self) -> None:
        """Delete the public and devel caches."""
        if not self._lock_path.parent.exists():
            return
        with lock_file(self._lock_path, mode=0o666):
            for path in self._lock_path.parent.glob(f"{self._lock_path.stem}.[dp]*"):
                path.unlink(missing_ok=True)
            self._lock_path.unlink(missing_ok=True)

    def _process_batch(self, requests: Iterator[Request[Change]]) -> None:
        prepared: list[Request[Change]] = []

        def prepare_requests() -> Iterator[Request[Change]]:
            for request in requests:
                try:
                    if request.item.prepare:
                        request.item.prepare()
                except Exception as error:
                    request.error = error
                else:
                    prepared.append(request)
                    yield request

        def apply_requests(transaction: UpdateTransaction) -> None:
            for request in chain(
                prepared.copy(), prepare_requests()
            ):  # a retry must not prepare a change twice
                self._stage_request(transaction, request)
            if any(request.error is None for request in prepared):
                self._publish(transaction, prepared)

        with self._lock_repository():
            self._remove_expired()  # first, to free space on a full disk
            try:
                self._run_transaction(apply_requests)
            finally:
                self._remove_expired()

    def _stage_request(self, transaction: UpdateTransaction, request: Request[Change]) -> None:
        try:
            transaction.stage_change(request.item)
        except sqlite3.Error:
            raise
        except OSError as error:
            request.error = self._create_error(error)
        except Exception as error:
            request.error = error

    def _publish(self, transaction: UpdateTransaction, requests: list[Request[Change]]) -> None:
        transaction.resolve_shadowing()
        writer = RepodataWriter(transaction)
        writer.publish()
        for request in requests:
            change = request.item
            # Builds, deletions and key changes succeed with the previous groups, modules and advisories.
            if not (change.packages or change.add or change.remove or change.resign):
                request.error = request.error or writer.metadata_error

    def _run_transaction[T](self, function: Callable[[UpdateTransaction], T]) -> T:
        """Call `function`. If the cache or the metadata is corrupt, retry once without the cache."""
        try:
            with Index(self._cache_path) as index:
                return function(UpdateTransaction(self._settings, index, trust_cache=True))
        except CorruptRepodataError as error:
            log.warning("%s", error)
        except sqlite3.DatabaseError as error:
            if _is_disk_full(error):
                raise
            log.warning("rebuilding the cache of %s: %s", self.directory, error)
            for path in self._cache_path.parent.glob(f"{self._cache_path.name}*"):
                path.unlink(missing_ok=True)
        with Index(self._cache_path) as index:
            return function(UpdateTransaction(self._settings, index, trust_cache=False))

    def _remove_expired(self) -> None:
        try:
            self._repodata.remove_expired(self._repodata.read_repomd().records.values(), self._settings.grace)
        except OSError as error:
            log.warning("cannot remove old metadata: %s", error)

    @contextmanager
    def _lock_repository(self) -> Iterator[None]:
        try:
            self._lock_path.parent.mkdir(parents=True, exist_ok=True)
            create_directory(self.directory)
            # The directory lock holds even if the lock file is deleted, or another cache is in use.
            with lock_file(self._lock_path, mode=0o666), lock_directory(self.directory):
                yield
        except (OSError, sqlite3.Error) as error:
            raise self._create_error(error) from error

    def _create_error(self, cause: Exception) -> RepoError:
        failure = RepoError(f"cannot update {self.directory}: {cause}")
        failure.errno = errno.ENOSPC if _is_disk_full(cause) else getattr(cause, "errno", None)
        failure.__cause__ = cause
        return failure


def _is_disk_full(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL


def _list_packages(
    transaction: UpdateTransaction,
) -> list[tuple[str, str, str, str, str, str, int, str, int]]:
    transaction.resolve_shadowing()
    return transaction.index.list_packages()
