"""The `backup` and `restore` commands. Neither needs a daemon."""

import os
import time
import zlib
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from sqlalchemy import text

from rpmsmith_backend.errors import BadRequest, Conflict, Unavailable
from rpmsmith_backend.store import audit, tokens
from rpmsmith_backend.store import backup as backups
from rpmsmith_backend.store.database import OUTAGE_ERRORS, Database, describe_cause
from rpmsmith_cli.connection import load_installation
from rpmsmith_osutil.locks import try_lock


def create_backup(options: Namespace) -> None:
    path = Path(options.file).absolute()
    if not os.access(f"{path.parent}/", os.W_OK | os.X_OK) or (path.exists() and not path.is_file()):
        raise BadRequest(f"cannot write {options.file}: name a regular file in a writable directory")
    with _open_database(options) as database:
        if database.installation.layout.locate_path(path) is not None:
            raise BadRequest("a backup holds secret keys, and the results tree is public: save it elsewhere")
        backups.create_backup(database, path)
    print(f"Saved {options.file} ({path.stat().st_size:,} bytes). It holds secret keys: keep it private")


def restore_backup(options: Namespace) -> None:
    from rpmsmith_cli.restore import reconcile_database

    revoked_names, valid_names = list[str](), list[str]()
    try:
        with _open_zip(options.file) as file, _open_database(options) as database:
            installation, (revision, taken_at) = database.installation, backups.read_manifest(file)
            if not (lock := try_lock(installation.daemon_lock)):
                raise Conflict(
                    f"a daemon is using {installation.state_dir}: restore into a new state directory"
                )
            with lock, database.begin_write() as session:
                backups.require_empty(session)
                if installation.config.database_url:  # reading the files may take long
                    session.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
                backups.restore_files(file, installation)
                if revision:
                    backups.restore_tables(file, session, revision)
                    reconcile_database(session)
                    revoked_names, valid_names = tokens.reapply_revocations(session)
                    audit.fail_pending_entries(session)
                    audit.add_entry(session, "restore", options.file)
    except (BadZipFile, zlib.error, EOFError) as error:
        raise BadRequest(f"{options.file} is damaged, or not a backup by rpmsmith: {error}") from None
    print(f"Restored the backup of {time.strftime('%Y-%m-%d %H:%M', time.localtime(taken_at))}")
    if revoked_names:
        print(f"These tokens were revoked after the backup, and stay revoked: {', '.join(revoked_names)}")
    if valid_names:
        print(f"These tokens are valid: {', '.join(valid_names)}")
        print("If one of them was revoked after the backup, run `rpmsmith token revoke NAME`")


def _open_zip(name: str) -> ZipFile:
    try:
        return ZipFile(name)
    except OSError as error:
        raise BadRequest(f"{name}: {error.strerror}") from None


@contextmanager
def _open_database(options: Namespace) -> Iterator[Database]:
    database = Database(load_installation(options))
    try:
        yield database
    except OUTAGE_ERRORS as error:
        raise Unavailable(f"cannot use the database: {describe_cause(error)}") from None
    finally:
        database.engine.dispose()
