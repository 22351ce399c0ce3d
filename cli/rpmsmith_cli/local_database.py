"""Records in the database what a command has changed without the daemon."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import BadRequest, Unavailable
from rpmsmith_backend.names import Project

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

    from rpmsmith_createrepo.change import Publication


def write_database(installation: Installation, change: Callable[[Session], None]) -> None:
    """Do nothing unless a daemon of this release has created the database."""
    if not installation.config.database_url and not installation.database_file.exists():
        return
    from sqlalchemy.exc import SQLAlchemyError  # slow to import

    from rpmsmith_backend.store import schema
    from rpmsmith_backend.store.database import Database, describe_cause

    database = Database(installation)
    try:
        with database.begin_write() as session:
            if schema.is_current(session):
                change(session)
    except SQLAlchemyError as error:
        raise Unavailable(
            f"the command has run, but the database cannot record that: {describe_cause(error)}; "
            "repeat the command when the database is available"
        ) from None
    finally:
        database.engine.dispose()


def announce_publication(
    installation: Installation, project: Project, chroot: str, devel: bool, publication: Publication
) -> None:
    """For `rpmsmith repo`, whose last write reports an unavailable database. The daemon's scan catches up."""

    def record_list(session: Session) -> None:
        from rpmsmith_backend.projects.package_lists import record_publication
        from rpmsmith_worker.results.announcements import convert_publication

        record_publication(session, convert_publication(project, chroot, devel, publication), "repo")

    with suppress(Unavailable):
        write_database(installation, record_list)


@contextmanager
def record_change(
    installation: Installation, operation: str, project: Project, target: str
) -> Iterator[None]:
    """Add the block's outcome to the audit log."""
    error: BaseException | None = None

    def add_entry(session: Session) -> None:
        from rpmsmith_backend.store import audit

        outcome = (
            audit.REJECTED if isinstance(error, BadRequest) else audit.FAILED if error else audit.SUCCEEDED
        )
        audit.add_entry(session, operation, target, outcome, scope=str(project.main))

    try:
        yield
    except BaseException as raised:
        error = raised
        raise
    finally:
        write_database(installation, add_entry)
