"""A backup is a zip file: every table as JSON lines, the keys, and the sources of unfinished builds.

The rows are one snapshot, and can be restored to SQLite or PostgreSQL. The tables are reflected from the
database, so a release can back up and restore the schema of an earlier release.
"""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

from sqlalchemy import Connection, MetaData, Table, func, select, text
from sqlalchemy.orm import Session

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import BadRequest, Conflict
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database, get_installation
from rpmsmith_backend.store.tables import Build
from rpmsmith_backend.store.uploads import get_archive_path, normalize_member_path
from rpmsmith_osutil.files import remove_abandoned_writes, write_atomically

MANIFEST, VERSION_TABLE = "rpmsmith-backup.json", "alembic_version"
ROWS_PER_LINE = 1000


def create_backup(database: Database, path: Path) -> None:
    installation = database.installation
    remove_abandoned_writes(path.parent)
    with (
        write_atomically(path, 0o600) as file,
        ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as backup,
    ):
        with database.engine.connect() as connection:
            if connection.dialect.name == "postgresql":
                connection.execution_options(isolation_level="REPEATABLE READ")
            revision, uploads = _save_tables(connection, backup)
        # The keys are read after the rows, so that no row refers to a newer key.
        key_count = sum(
            _add_file(backup, key, f"keys/{key.relative_to(installation.keys)}")
            for key in _list_key_files(installation.keys)
        )
        if not revision and not key_count:
            raise BadRequest(
                f"{installation.state_dir} has no database and no keys: is it the right state directory?"
            )
        _add_file(backup, installation.state_dir / "api-token", "state/api-token")
        for upload in uploads:
            _add_file(backup, get_archive_path(installation, upload), f"uploads/{upload}.tar", ZIP_STORED)
        backup.writestr(MANIFEST, json.dumps({"schema": revision, "taken_at": time.time()}))


def _save_tables(connection: Connection, backup: ZipFile) -> tuple[str | None, set[str]]:
    if not connection.dialect.has_table(connection, VERSION_TABLE):
        return None, set()
    for table in _reflect_tables(connection):
        rows = connection.execute(select(table), execution_options={"yield_per": ROWS_PER_LINE})
        with backup.open(f"tables/{table.name}.jsonl", "w", force_zip64=True) as lines:
            for batch in rows.partitions():
                lines.write(
                    json.dumps({"columns": [*rows.keys()], "rows": [*map(tuple, batch)]}).encode() + b"\n"
                )
    uploads = select(Build.upload).where(Build.state.in_(UNFINISHED))
    revision = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return revision, set(filter(None, connection.scalars(uploads)))


def _reflect_tables(connection: Connection) -> list[Table]:
    metadata = MetaData()
    metadata.reflect(connection)
    return [table for table in metadata.sorted_tables if table.name != VERSION_TABLE]


def _list_key_files(keys: Path) -> Iterator[Path]:
    """Yield the records before the secrets, because a new key's secret is written before its record."""
    for directory, subdirectories, names in os.walk(keys, onerror=_raise_unless_deleted):
        subdirectories[:] = sorted(name for name in subdirectories if name[0] != ".")
        yield from (Path(directory, name) for name in names if name[0] != "." and not name.endswith(".lock"))


def _raise_unless_deleted(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _add_file(backup: ZipFile, path: Path, name: str, compression: int | None = None) -> bool:
    with suppress(FileNotFoundError):
        backup.write(path, name, compression)
        return True
    return False


def read_manifest(backup: ZipFile) -> tuple[str | None, float]:
    """Verify every checksum, and return the schema revision and the timestamp of the backup."""
    if MANIFEST not in backup.namelist():
        raise BadRequest(f"{backup.filename} is not a backup by rpmsmith")
    if corrupt_member := backup.testzip():
        raise BadRequest(f"{backup.filename} is damaged, in {corrupt_member}")
    manifest = json.loads(backup.read(MANIFEST))
    if (manifest["schema"] or "") > schema.get_latest_revision():
        raise BadRequest(f"{backup.filename} is from a newer release: upgrade rpmsmith")
    return manifest["schema"], manifest["taken_at"]


def require_empty(session: Session) -> None:
    if _reflect_tables(session.connection()):
        installation = get_installation(session)
        location = (
            "the database at database_url" if installation.config.database_url else installation.database_file
        )
        raise Conflict(
            f"{location} is in use already: restore into a new state directory and an empty database"
        )


def restore_files(backup: ZipFile, installation: Installation) -> None:
    """Restore the missing files. An existing file is kept, because it may be a newer key."""
    destinations = {
        "keys": installation.keys,
        "uploads": installation.uploads,
        "state": installation.state_dir,
    }
    for name in reversed(backup.namelist()):
        section, _, relative_path = name.partition("/")
        if (
            section in destinations
            and not (path := destinations[section] / normalize_member_path(relative_path)).exists()
        ):
            for directory in reversed(path.relative_to(destinations[section]).parents):
                (destinations[section] / directory).mkdir(mode=0o700, exist_ok=True)
            with backup.open(name) as source, write_atomically(path, 0o600) as file:
                shutil.copyfileobj(source, file)


def restore_tables(backup: ZipFile, session: Session, revision: str) -> None:
    schema.migrate(session, revision)
    connection = session.connection()
    for table in _reflect_tables(connection):
        with backup.open(f"tables/{table.name}.jsonl") as lines:
            for batch in map(json.loads, lines):
                rows = [dict(zip(batch["columns"], row, strict=True)) for row in batch["rows"]]
                connection.execute(table.insert(), rows)
        if connection.dialect.name == "postgresql" and (serial := table.autoincrement_column) is not None:
            sequence = func.pg_get_serial_sequence(table.name, serial.name)
            connection.execute(select(func.setval(sequence, func.max(serial))))
    schema.migrate(session)
