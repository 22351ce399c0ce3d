"""The cache: a repository's packages, and the position of their XML in the published files.

It is one SQLite file, changed in one transaction that commits after the publish. It is valid only while
`Layout.files` matches the files that repomd.xml lists.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from rpmsmith_createrepo.chunks import Chunk, DeflateSegment
from rpmsmith_createrepo.errors import CorruptRepodataError
from rpmsmith_createrepo.package import Package, get_recency_key

_COLUMNS = ", ".join(Package._fields[:-1])
_NEVRA = "name, epoch, version, release, arch"
_INSERT = f"INSERT INTO packages ({_COLUMNS}, shadowed) VALUES ({', '.join('?' * len(Package._fields))})"
_SELECT = f"SELECT {_COLUMNS} FROM packages WHERE href = ?"
_BELOW = "(href = ?1 OR href > ?1 || '/' AND href < ?1 || '0')"  # '0' follows '/'
_UNASSIGNED = "chunk IS NULL AND NOT shadowed"
_SCHEMA = f"""
    PRAGMA synchronous = NORMAL;
    PRAGMA temp.page_size = 65536;
    PRAGMA temp.cache_size = -24000;
    PRAGMA journal_mode = TRUNCATE;
    BEGIN;
    CREATE TABLE IF NOT EXISTS layout (json, crc);
    CREATE TABLE IF NOT EXISTS packages ({_COLUMNS}, shadowed, chunk, position, PRIMARY KEY (href));
    CREATE INDEX IF NOT EXISTS by_nevra ON packages ({_NEVRA});
    CREATE INDEX IF NOT EXISTS by_chunk ON packages (chunk);
    CREATE INDEX IF NOT EXISTS by_source ON packages (source_rpm);
    CREATE INDEX IF NOT EXISTS with_appstream ON packages (source_rpm) WHERE has_appstream;
    CREATE TEMP TABLE new_xml (href PRIMARY KEY, primary_xml, filelists_xml, other_xml);
"""


class Layout(NamedTuple):
    files: str = ""  # identifies the published files that contain the chunks
    chunks: Sequence[Chunk] = ()
    repomd: str = ""  # the checksum of repomd.xml as it was written
    appstream: str = ""  # identifies the packages that the AppStream data was generated from


class Index:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._corruption_message = f"{path} does not match the published package list"
        self._db = sqlite3.connect(path, isolation_level=None)
        self.has_changes = self.was_cleared = False
        self.changed_hrefs: set[str] = set()  # added, removed or shadowed, even if rolled back
        self.stale_chunks = Counter[int]()  # the number of removed packages, by chunk id
        self._changed_nevras: set[tuple[str, ...]] = set()  # NEVRAs whose newest package may have changed

    def __enter__(self) -> Index:
        try:
            self._db.executescript(_SCHEMA)
        except BaseException:
            self._db.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def read_layout(self) -> Layout:
        for text, crc in self._db.execute("SELECT json, crc FROM layout"):
            if isinstance(text, bytes) and zlib_ng.crc32(text) == crc:
                files, chunks, *rest = json.loads(text)
                parsed = [
                    Chunk(id, package_count, tuple(map(DeflateSegment._make, segments)))
                    for id, package_count, segments in chunks
                ]
                return Layout(files, parsed, *rest)
        return Layout()

    def commit(self, layout: Layout | None = None) -> None:
        if layout:
            text = json.dumps(layout, separators=(",", ":")).encode()
            self._db.execute("DELETE FROM layout")
            self._db.execute("INSERT INTO layout VALUES (?, ?)", (text, zlib_ng.crc32(text)))
        self._db.execute("COMMIT")

    @contextmanager
    def open_savepoint(self) -> Iterator[None]:
        saved_state = self.has_changes, self.stale_chunks.copy()
        self._db.execute("SAVEPOINT change")
        try:
            yield
        except sqlite3.Error:
            raise  # the whole transaction is invalid
        except Exception:
            self._db.execute("ROLLBACK TO change")
            self.has_changes, self.stale_chunks = saved_state
            raise
        self._db.execute("RELEASE change")

    def clear(self) -> None:
        self._db.execute("DELETE FROM packages")
        self._db.execute("DELETE FROM new_xml")
        self.has_changes = self.was_cleared = True

    def put_package(self, package: Package) -> None:
        """Add a package, or replace the one at its href."""
        *values, stamp, xml = package
        stored = self._db.execute(_SELECT, (package.href,)).fetchone()
        if stored and list(stored[:-1]) == values:
            self._db.execute("UPDATE packages SET stamp = ? WHERE href = ?", (stamp, package.href))
            return
        if stored:
            self.remove_packages(package.href)
        self._db.execute(_INSERT, (*values, stamp, False))
        self._db.execute("REPLACE INTO new_xml VALUES (?, ?, ?, ?)", (package.href, *xml))
        self._changed_nevras.add(package[1:6])
        self.changed_hrefs.add(package.href)
        self.has_changes = True

    def remove_packages(self, path: str) -> None:
        """Remove the package at `path`, or all below it."""
        for href, *nevra, chunk in self._db.execute(
            f"SELECT href, {_NEVRA}, chunk FROM packages WHERE {_BELOW}", (path,)
        ):
            self.changed_hrefs.add(href)
            self._changed_nevras.add(tuple(nevra))
            self.stale_chunks[chunk] += 1
            self.has_changes = True
        self._db.execute(f"DELETE FROM packages WHERE {_BELOW}", (path,))

    def get_stamps(self, path: str = "") -> dict[str, str]:
        if path:
            return dict(self._db.execute(f"SELECT href, stamp FROM packages WHERE {_BELOW}", (path,)))
        return dict(self._db.execute("SELECT href, stamp FROM packages"))

    def resolve_shadowing(self) -> list[str]:
        """Shadow all but the newest package of each NEVRA.

        A shadowed package has no stored XML. One that has become the newest is removed and its href is
        returned. The caller must read it, call `put_package`, and call this method again.
        """
        unshadowed_hrefs = []
        changed_nevras, self._changed_nevras = self._changed_nevras, set()
        if self.was_cleared:  # every NEVRA has changed, and one query finds the few that need a decision
            query = f"SELECT {_NEVRA} FROM packages GROUP BY {_NEVRA} HAVING count(*) > 1 OR max(shadowed)"
            changed_nevras &= {*self._db.execute(query)}
        query = f"SELECT href, build_time, file_time, shadowed, chunk FROM packages WHERE ({_NEVRA}) ="
        for nevra in changed_nevras:
            candidates = sorted(
                self._db.execute(f"{query} (?, ?, ?, ?, ?)", nevra), key=lambda row: get_recency_key(*row[:3])
            )
            for href, _, _, shadowed, chunk in candidates[:-1]:
                if not shadowed:
                    self._db.execute("UPDATE packages SET shadowed = 1, chunk = NULL WHERE href = ?", (href,))
                    self.stale_chunks[chunk] += 1
                    self.changed_hrefs.add(href)
            if candidates and candidates[-1][3]:
                unshadowed_hrefs.append(candidates[-1][0])
                self.remove_packages(candidates[-1][0])
        return sorted(unshadowed_hrefs)

    def list_shadowed(self) -> list[Any]:
        """Return rows for `restore_shadowed`, without the stamp, which is invalid in a copy of the tree."""
        query = f"SELECT {_COLUMNS} FROM packages WHERE chunk IS NULL AND shadowed ORDER BY href"
        return [row[:-1] for row in self._db.execute(query)]

    def restore_shadowed(self, rows: Iterable[Any]) -> None:
        for row in rows:
            self._db.execute(f"{_INSERT} ON CONFLICT DO NOTHING", (*row, "", True))
            self._changed_nevras.add(tuple(row[1:6]))

    def list_chunk_members(self, chunk: Chunk) -> list[tuple[str, int]]:
        """Return the href and position of each package that remains in `chunk`."""
        query = "SELECT href, position FROM packages WHERE chunk = ? ORDER BY position"
        rows = self._db.execute(query, (chunk.id,)).fetchall()
        # SQLite has no checksums, and a lost row would unlist its package permanently.
        positions = {position for _, position in rows} & {*range(chunk.package_count)}
        if not len(rows) == len(positions) == chunk.package_count - self.stale_chunks[chunk.id]:
            raise CorruptRepodataError(self._corruption_message)
        return rows

    def list_unassigned(self) -> list[str]:
        """Return the hrefs of the packages that must be listed and are not yet in a chunk."""
        return [href for (href,) in self._db.execute(f"SELECT href FROM packages WHERE {_UNASSIGNED}")]

    def get_xml(self, href: str) -> Sequence[bytes]:
        for _, *xml in self._db.execute("SELECT * FROM new_xml WHERE href = ?", (href,)):
            return tuple(xml)
        raise CorruptRepodataError(self._corruption_message)

    def assign_chunk(self, chunk: int, hrefs: Iterable[str]) -> None:
        rows = ((chunk, position, href) for position, href in enumerate(hrefs))
        self._db.executemany("UPDATE packages SET chunk = ?, position = ? WHERE href = ?", rows)

    def list_appstream_inputs(self) -> dict[str, str]:
        """Return href and checksum of each listed package whose source RPM produced AppStream data."""
        query = """SELECT href, checksum FROM packages WHERE NOT shadowed AND source_rpm IN
            (SELECT source_rpm FROM packages WHERE has_appstream AND source_rpm != '') ORDER BY href"""
        return dict(self._db.execute(query))

    def list_visible(self, hrefs: Collection[str] | None) -> list[tuple[str, ...]]:
        """See `Publication.list_packages`."""
        query = f"SELECT href, {_NEVRA}, checksum FROM packages WHERE NOT shadowed"
        if hrefs is None:
            return self._db.execute(query).fetchall()
        return [row for href in hrefs for row in self._db.execute(f"{query} AND href = ?", (href,))]

    def list_packages(self) -> list[Any]:
        query = f"SELECT href, {_NEVRA}, build_time, source_rpm, shadowed FROM packages ORDER BY href"
        return self._db.execute(query).fetchall()
