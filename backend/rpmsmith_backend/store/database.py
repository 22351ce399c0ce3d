"""Transactions. Writers are serialized on SQLite and PostgreSQL alike, so they cannot race."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from sqlalchemy import URL, Connection, Engine, bindparam, create_engine, event, exc, make_url, select, text
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.orm import Session
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_fixed

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.store.tables import KeyValueEntry

log = logging.getLogger(__name__)

SQLITE_OUTAGE_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_PROTOCOL,  # a lost race for the lock of the write-ahead log
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_READONLY,  # the kernel remounts a filesystem read-only after an I/O error
    sqlite3.SQLITE_CANTOPEN,
}
# Prefixes of SQLSTATE.
POSTGRESQL_OUTAGE_CODES = (
    "08",  # connection exception
    "25006",  # read-only transaction, as on a standby during a failover
    "25P03",  # idle_in_transaction_session_timeout
    "40",  # serialization failure or deadlock
    "53",  # out of disk, memory or connections
    "55P03",  # lock not available
    "57",  # shutdown, or a canceled statement
    "58",  # I/O error
)
SQLITE_CORRUPTION_CODES = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
POSTGRESQL_CORRUPTION_CODES = {"XX001", "XX002"}  # of data, and of an index
RETRY_DELAY = 0.5
SELECT_VALUE = select(KeyValueEntry.value).where(KeyValueEntry.name == bindparam("name"))


class DatabaseOutageError(exc.OperationalError):
    """The database is busy, full or unreachable, or had an I/O error. Never a bug in a statement."""


class DatabaseCorruptionError(DatabaseOutageError):
    """An outage that only the operator can end. Processes wait for that, since a restart would not help."""


# The errors that a retry can resolve. TimeoutError means that the connection pool is exhausted.
OUTAGE_ERRORS = (DatabaseOutageError, exc.TimeoutError)


class Database:
    def __init__(self, installation: Installation) -> None:
        self.installation = installation
        url = installation.config.database_url
        self.engine = _create_postgresql_engine(url) if url else _create_sqlite_engine(installation)
        event.listen(self.engine, "handle_error", self._classify_error)
        self._write_engine = self.engine.execution_options(writes=True)
        self._write_lock = threading.Lock()  # waiting here is faster than waiting for the database's lock
        self._queue_lock = threading.Lock()  # all writers but one wait here, and an urgent one skips it

    def begin_read(self) -> Session:
        return self._create_session(self.engine)

    @contextmanager
    def begin_write(self, *, is_urgent: bool = False) -> Iterator[Session]:
        """With `is_urgent`, the transaction goes ahead of those that wait in this process."""
        queue_lock = nullcontext() if is_urgent else self._queue_lock
        with (
            queue_lock,
            self._write_lock,
            self._create_session(self._write_engine) as session,
            session.begin(),
        ):
            yield session

    def write_with_retry[T](self, change: Callable[[Session], T], *, is_urgent: bool = False) -> T:
        """Run `change` in a write transaction. Retry OUTAGE_ERRORS without a timeout.

        `change` runs twice if the connection fails after the commit.
        """
        return _run_with_retry(change, partial(self.begin_write, is_urgent=is_urgent))

    def read_with_retry[T](self, query: Callable[[Session], T]) -> T:
        """Run `query` in a read transaction. Retry OUTAGE_ERRORS without a timeout."""
        return _run_with_retry(query, self.begin_read)

    def verify_integrity(self) -> bool:
        """Read a whole SQLite database, and create or remove the corruption marker accordingly.

        PostgreSQL has no such check, so it counts as intact until the next error.
        """
        is_intact = self.engine.dialect.name != "sqlite"
        with suppress(DatabaseCorruptionError), self.begin_read() as session:
            is_intact = is_intact or session.scalar(text("PRAGMA quick_check(1)")) == "ok"
        if is_intact:
            self.installation.corruption_marker.unlink(missing_ok=True)
        else:
            self._create_corruption_marker()
        return is_intact

    def _classify_error(self, context: ExceptionContext) -> None:
        error = context.original_exception
        if (
            getattr(error, "sqlite_errorcode", 0) & 0xFF in SQLITE_CORRUPTION_CODES
            or getattr(error, "sqlstate", None) in POSTGRESQL_CORRUPTION_CODES
        ):
            self._create_corruption_marker()
            raise DatabaseCorruptionError(context.statement, None, error)
        _raise_if_outage(context)

    def _create_corruption_marker(self) -> None:
        """Most statements still succeed, so the other processes would not notice by themselves."""
        with suppress(OSError):
            self.installation.corruption_marker.parent.mkdir(mode=0o700, exist_ok=True)
            self.installation.corruption_marker.touch()

    def _create_session(self, engine: Engine) -> Session:
        return Session(engine, expire_on_commit=False, info={"installation": self.installation})


def _run_with_retry[T](
    operation: Callable[[Session], T], begin: Callable[[], AbstractContextManager[Session]]
) -> T:
    def run_transaction() -> T:
        with begin() as session:
            return operation(session)

    def log_first_failure(state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome and (error := state.outcome.exception()):
            log.warning("Waiting for the database: %s", describe_cause(error))

    return Retrying(
        retry=retry_if_exception_type(OUTAGE_ERRORS),
        wait=wait_fixed(RETRY_DELAY),
        before_sleep=log_first_failure,
    )(run_transaction)


def _raise_if_outage(context: ExceptionContext) -> None:
    """Classify by error code, because SQLite also raises OperationalError for a missing column."""
    if context.is_pre_ping or not isinstance(context.sqlalchemy_exception, exc.DBAPIError):
        return  # after a failed ping, the pool reconnects by itself
    error = context.original_exception
    if isinstance(error, sqlite3.Error):
        is_outage = getattr(error, "sqlite_errorcode", 0) & 0xFF in SQLITE_OUTAGE_CODES
    else:
        # libpq reports no SQLSTATE for a connection that is refused or lost.
        is_outage = context.connection is None or context.is_disconnect
        is_outage |= (getattr(error, "sqlstate", None) or "").startswith(POSTGRESQL_OUTAGE_CODES)
    if is_outage:
        raise DatabaseOutageError(context.statement, None, error)


def get_installation(session: Session) -> Installation:
    installation: Installation = session.info["installation"]
    return installation


def describe_cause(error: BaseException) -> str:
    """Return the first line of the driver's message, without SQLAlchemy's statement and link."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]


def get_database_time(session: Session) -> float:
    """Return the time on the database's clock, which all hosts share."""
    if session.get_bind().dialect.name == "sqlite":
        return time.time()
    return float(session.scalar(text("SELECT extract(epoch FROM clock_timestamp())")))


def get_value(session: Session, name: str, default: Any = None) -> Any:
    row = session.execute(SELECT_VALUE, {"name": name}).first()
    return row.value if row else default


def set_value(session: Session, name: str, value: Any) -> None:
    session.merge(KeyValueEntry(name=name, value=value))


def _create_sqlite_engine(installation: Installation) -> Engine:
    url = URL.create("sqlite", database=str(installation.database_file))
    engine = create_engine(url, connect_args={"timeout": 20, "isolation_level": None}, max_overflow=20)

    @event.listens_for(engine, "connect")
    def set_pragmas(connection: Any, _: object) -> None:
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    @event.listens_for(engine, "begin")
    def begin_transaction(connection: Connection) -> None:
        is_write = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if is_write else "BEGIN")

    return engine


def _create_postgresql_engine(url: str) -> Engine:
    engine = create_engine(
        make_url(url).set(drivername="postgresql+psycopg"),
        pool_pre_ping=True,
        pool_size=3,
        max_overflow=5,
        connect_args={"connect_timeout": 5, "tcp_user_timeout": 20_000, "keepalives_idle": 10},
    )

    @event.listens_for(engine, "begin")
    def acquire_write_lock(connection: Connection) -> None:
        if connection.get_execution_options().get("writes"):
            # The timeout keeps a frozen process from blocking every other writer.
            connection.exec_driver_sql(
                "SELECT set_config('idle_in_transaction_session_timeout', '10s', true),"
                " pg_advisory_xact_lock(hashtext('rpmsmith'))"
            )

    return engine
