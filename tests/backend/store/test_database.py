"""Only outages are retried, on SQLite and on PostgreSQL."""

import errno
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import exc, text

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.errors import is_disk_full
from rpmsmith_backend.store.database import OUTAGE_ERRORS, Database
from rpmsmith_backend.system.storage_health import describe_storage_problem
from tests.support.services import PostgreSQL


@pytest.fixture(scope="module")
def server():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def sqlite(tmp_path):
    database = Database(Installation(tmp_path, Config()))
    yield database
    database.engine.dispose()


@pytest.fixture
def postgresql(server, tmp_path):
    database = Database(Installation(tmp_path, Config(database_url=server.url)))
    yield database
    database.engine.dispose()


def execute_statements(database, *statements):
    with database.begin_write() as session:
        return [session.execute(text(statement)) for statement in statements]


def format_raise_statement(sqlstate):
    return f"DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$"


@pytest.mark.parametrize(
    ("dialect", "statement"),
    [
        ("sqlite", "SELECT missing_column"),
        ("sqlite", "SELECT * FROM missing_table"),
        ("sqlite", 'SELECT "disk is full" FROM'),
        ("postgresql", "SELECT missing_column"),
        ("postgresql", format_raise_statement("54001")),  # too complex: an OperationalError
        ("postgresql", format_raise_statement("25P02")),  # in a failed transaction: an InternalError
    ],
)
def test_a_bug_in_sql_is_not_retried(request, dialect, statement):
    attempts = []

    def run_statement(session):
        assert not attempts, "the statement was retried"
        attempts.append(statement)
        session.execute(text(statement))

    with pytest.raises(exc.DBAPIError) as raised:
        request.getfixturevalue(dialect).write_with_retry(run_statement)
    assert not isinstance(raised.value, OUTAGE_ERRORS)
    assert not is_disk_full(raised.value)


def test_a_full_sqlite_database_is_an_outage(sqlite):
    with pytest.raises(OUTAGE_ERRORS) as raised:
        execute_statements(sqlite, "PRAGMA max_page_count=2", "CREATE TABLE a AS SELECT zeroblob(100000)")
    assert is_disk_full(raised.value)


@pytest.mark.parametrize("sqlstate", ["53100", "53300", "58030", "40P01", "25006"])
def test_postgresql_outage_codes(postgresql, sqlstate):
    with pytest.raises(OUTAGE_ERRORS) as raised:
        execute_statements(postgresql, format_raise_statement(sqlstate))
    assert is_disk_full(raised.value) is (sqlstate == "53100")


def test_postgresql_corruption_is_an_outage_that_is_recorded(postgresql):
    with pytest.raises(OUTAGE_ERRORS):
        execute_statements(postgresql, format_raise_statement("XX001"))
    assert "database_url is corrupt" in describe_storage_problem(postgresql.installation)


def test_a_busy_sqlite_database_is_retried(sqlite, monkeypatch, caplog):
    execute_statements(sqlite, "PRAGMA busy_timeout=0")
    with closing(sqlite3.connect(sqlite.installation.database_file, isolation_level=None)) as other_writer:
        other_writer.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: other_writer.rollback())
        assert sqlite.write_with_retry(lambda session: session.scalar(text("SELECT 1"))) == 1
    assert caplog.messages == ["Waiting for the database: database is locked"]


def test_a_lost_or_refused_connection_is_an_outage(postgresql, server):
    with pytest.raises(OUTAGE_ERRORS), postgresql.begin_write() as session:
        session.execute(text("SELECT 1"))
        server.stop()
        session.execute(text("SELECT 1"))
    try:
        with pytest.raises(OUTAGE_ERRORS):
            execute_statements(postgresql, "SELECT 1")
    finally:
        server.start()


def test_a_stale_pooled_connection_is_replaced_without_an_error(postgresql, server):
    execute_statements(postgresql, "SELECT 1")
    server.stop()
    server.start()
    assert execute_statements(postgresql, "SELECT 1")[0].scalar() == 1


@pytest.mark.parametrize(
    ("code", "expected"), [(errno.ENOSPC, True), (errno.EDQUOT, True), (errno.EIO, False)]
)
def test_is_disk_full_follows_the_exception_chain(code, expected):
    error = RuntimeError("the disk is full")
    error.__context__ = OSError(code, "")
    assert is_disk_full(error) is expected
