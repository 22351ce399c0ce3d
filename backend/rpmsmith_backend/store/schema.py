"""Migrates the database to the schema of this release."""

import logging
import time
from importlib.resources import files

from sqlalchemy import inspect, text
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import ConfigError
from rpmsmith_backend.store.database import Database

log = logging.getLogger(__name__)

FAST_POLL_COUNT = 200


def get_latest_revision() -> str:
    """Return the highest revision number among the file names. This avoids the slow import of Alembic."""
    names = (entry.name for entry in files("rpmsmith_migrations").joinpath("versions").iterdir())
    return max(name[:4] for name in names if name[:4].isdigit())


def is_current(session: Session) -> bool:
    if not inspect(session.connection()).has_table("alembic_version"):
        return False
    revision: str = session.scalar(text("SELECT version_num FROM alembic_version"))
    if revision > get_latest_revision():
        raise ConfigError(f"the database has schema {revision}, from a newer release: upgrade rpmsmith")
    return revision == get_latest_revision()


def migrate(session: Session, revision: str = "head") -> None:
    if is_current(session):
        return
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": session.connection()})
    config.set_main_option("script_location", "rpmsmith_migrations:.")
    command.upgrade(config, revision)


def wait_for_migration(database: Database) -> None:
    """Block until `rpmsmith serve`, the only process that migrates, has reached this release's revision."""
    poll_count = 0
    while not database.read_with_retry(is_current):
        poll_count += 1
        if poll_count == FAST_POLL_COUNT:
            log.warning("Waiting for `rpmsmith serve` of this release to set up the database")
        time.sleep(0.05 if poll_count < FAST_POLL_COUNT else 2)
