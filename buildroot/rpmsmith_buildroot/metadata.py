"""A repository's cached metadata: its expiry, and the files that are derived from it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Self
from xml.etree.ElementTree import ParseError

import yaml

from rpmsmith_buildroot.child_call import run_solver
from rpmsmith_buildroot.definition import Repository, compute_key
from rpmsmith_buildroot.download import CHUNK_SIZE, Downloader, Progress, RemoteFile
from rpmsmith_buildroot.errors import OutdatedMetadataError, RepositoryError
from rpmsmith_buildroot.repomd import REPOMD_HREF, parse_mirror_list, parse_repomd
from rpmsmith_buildroot.session import Session
from rpmsmith_osutil.compressed_files import DECOMPRESSION_ERRORS, open_decompressed
from rpmsmith_osutil.files import write_atomically
from rpmsmith_osutil.subprocesses import CommandError

FORMAT_ERRORS = (
    *DECOMPRESSION_ERRORS,
    *(ParseError, yaml.YAMLError, KeyError, TypeError, ValueError),
)
MAX_UNCOMPRESSED_SIZE = 8 * 2**30
MAX_COMPRESSION_RATIO, EXEMPT_SIZE = 500, 32 * 2**20  # the ratio applies above that uncompressed size
OFFLINE_RETRY_INTERVAL = 60  # seconds for which builds use the cache without retrying unreachable mirrors


@dataclass
class Snapshot:
    """A repository as one repomd.xml describes it."""

    session: Session
    repository: Repository
    downloader: Downloader
    records: dict[str, RemoteFile]
    checked_at: float
    is_offline: bool = False

    @classmethod
    def load(cls, session: Session, repository: Repository, *, checked_since: float | None = None) -> Self:
        """Return the cached snapshot, or fetch one if it has expired or is older than `checked_since`.

        If the mirrors are unreachable, an expired snapshot is used.
        """
        if repository.url.startswith("file:") and repository.kind == "baseurl":
            return cls._fetch(session, repository)
        path = session.pin_entry("metadata", f"{repository.cache_key}.json")
        oldest = checked_since or time.time() - repository.max_age
        if (cached := cls._read(session, repository, path)) and cached._is_current(oldest):
            return cached
        with session.lock_entry(path, f"updating the metadata of {repository.name}"):
            if (cached := cls._read(session, repository, path)) and cached._is_current(oldest):
                return cached
            try:
                try:
                    snapshot = cls._fetch(session, repository)
                    snapshot.get_solv_file()
                except OutdatedMetadataError:  # the repository may have changed between the two requests
                    snapshot = cls._fetch(session, repository)
                    snapshot.get_solv_file()
            except RepositoryError as error:
                if not cached or not repository.allows_stale_metadata:
                    raise
                session.report(f"Using cached metadata, since {error}")
                snapshot, cached.checked_at, cached.is_offline = cached, time.time(), True
            state = (snapshot.downloader.mirrors, snapshot.records, snapshot.checked_at, snapshot.is_offline)
            _write_json(path, state)
            return snapshot

    @property
    def cache_key(self) -> str:
        return compute_key(self.repository.cache_key, self.records)

    def get_solv_file(self) -> Path:
        """Return the primary metadata in libsolv's format."""

        def convert(path: Path) -> None:
            try:
                content = run_solver(
                    "convert_primary", self._read_record("primary"), self.session.check_canceled
                )
            except CommandError as error:
                raise RepositoryError(self.repository, f"invalid primary metadata: {error.stderr}") from None
            with write_atomically(path) as file:
                file.write(content)

        name = f"{compute_key(self.repository.cache_key, self.records['primary'])}.solv"
        return self.session.ensure_file(
            "metadata", name, convert, f"reading the metadata of {self.repository.name}"
        )

    def parse_record[T](self, record_type: str, parse: Callable[..., T], *arguments: object) -> T | None:
        """Return `parse(chunks, *arguments)` of a record, cached as JSON. None without such a record."""

        def create(path: Path) -> None:
            chunks = self._read_record(record_type)
            try:
                value = parse(chunks, *arguments)
            except FORMAT_ERRORS as error:
                raise RepositoryError(self.repository, f"invalid {record_type} metadata: {error}") from None
            _write_json(path, value)

        if not (record := self.records.get(record_type)):
            return None
        key = compute_key(self.repository.cache_key, record, parse.__name__, arguments)
        value: T = json.loads(self.session.ensure_file("metadata", f"{key}.json", create).read_bytes())
        return value

    @classmethod
    def _fetch(cls, session: Session, repository: Repository) -> Self:
        checked_at, mirrors = time.time(), [repository.expand_variables(repository.url)]
        checksums: list[str] = []
        if repository.kind != "baseurl":
            mirrors, checksums = Downloader(session, repository, mirrors).read_document("", parse_mirror_list)
        downloader = Downloader(session, repository, list(map(repository.expand_variables, mirrors)))
        records = downloader.read_document(REPOMD_HREF, partial(parse_repomd, checksums=checksums))
        return cls(session, repository, downloader, records, checked_at)

    @classmethod
    def _read(cls, session: Session, repository: Repository, path: Path) -> Self | None:
        with suppress(FileNotFoundError):
            mirrors, records, checked_at, is_offline = json.loads(path.read_bytes())
            records = {record_type: RemoteFile(*fields) for record_type, fields in records.items()}
            return cls(
                session, repository, Downloader(session, repository, mirrors), records, checked_at, is_offline
            )
        return None

    def _is_current(self, oldest: float) -> bool:
        if self.is_offline:
            oldest = max(oldest, time.time() - OFFLINE_RETRY_INTERVAL)
        return oldest <= self.checked_at <= time.time()

    def _read_record(self, record_type: str) -> Iterator[bytes]:
        """Download the record's file unless it is cached, and return its uncompressed chunks."""
        record = self.records[record_type]

        def download(path: Path) -> None:
            is_local = self.repository.url.startswith("file:")
            subject = f"{record_type} metadata of {self.repository.name}"
            self.downloader.download(
                record, path, Progress(self.session, subject, record.size, is_silent=is_local)
            )

        def read_chunks() -> Iterator[bytes]:
            limit = min(MAX_UNCOMPRESSED_SIZE, max(EXEMPT_SIZE, MAX_COMPRESSION_RATIO * path.stat().st_size))
            try:
                with open_decompressed(path, PurePosixPath(record.href).suffix) as file:
                    while chunk := file.read(CHUNK_SIZE):
                        self.session.check_canceled()
                        if file.tell() > limit:
                            raise ValueError(f"it expands to more than {limit} bytes")
                        yield chunk
            except FORMAT_ERRORS as error:
                raise RepositoryError(self.repository, f"cannot decompress {record.href}: {error}") from None

        path = self.session.ensure_file("metadata", compute_key(self.repository.cache_key, record), download)
        return read_chunks()


def _write_json(path: Path, value: object) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps(value).encode())
