"""The packages that each repository lists, in SQL. They change in the transaction that announces them.

A stored list has the revision of the repodata that it matches. So any process can detect a change that a
crash or another program has left unannounced, and announce it exactly once.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import batched

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import ownership
from rpmsmith_backend.projects.published_repodata import RepositoryId, Rpm, find_primary_file
from rpmsmith_backend.projects.repository_messages import (
    MOVE,
    SCAN,
    ListChange,
    enqueue_messages,
    find_action_cause,
)
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import Delivery, ListedPackage, PackageListRow
from rpmsmith_backend.tasks import outbox

BATCH_SIZE = 1000  # hrefs per statement
MAX_KEY_LENGTH = 1000  # PostgreSQL limits the size of an index entry
RPM_COLUMNS = [getattr(ListedPackage, name) for name in Rpm._fields]


@dataclass(frozen=True)
class PackageList:
    """What a repository lists at `revision`, which is empty if it does not exist."""

    repository: RepositoryId
    revision: str
    # Returns the listed packages with these hrefs, or with None all.
    list_packages: Callable[[Collection[str] | None], list[Rpm]]
    # After a publish: the revision before it, and the hrefs that may differ from that one.
    previous_revision: str | None = None
    changed_hrefs: Collection[str] | None = None


def find_row(session: Session, repository: RepositoryId) -> PackageListRow | None:
    project, chroot, devel = repository
    return session.scalar(select(PackageListRow).filter_by(project=str(project), chroot=chroot, devel=devel))


def select_delivery(session: Session, project: Project) -> Delivery | None:
    return outbox.select_native_delivery(session, project, ownership.get_origin(session, project))


def get_chroot_url(installation: Installation, repository: RepositoryId) -> str:
    return (
        installation.get_url(installation.layout.get_chroot_dir(repository.project, repository.chroot)) + "/"
    )


def needs_reset(row: PackageListRow | None, chroot_url: str, delivery: Delivery | None) -> bool:
    """Return whether the whole list must be announced, because a consumer may not have the stored one."""
    if not row or row.chroot_url != chroot_url:
        return True
    return delivery is not None and row.delivery not in (delivery, Delivery.WAITING)


def record_publication(session: Session, current: PackageList, cause: str | None = None) -> None:
    """As `store_list`, except that a list which no message or request has needed is not stored."""
    if select_delivery(session, current.repository.project) or find_row(session, current.repository):
        store_list(session, current, cause)


def store_list(session: Session, current: PackageList, cause: str | None = None) -> None:
    """Store and announce `current`, unless the repodata has changed again.

    Write transactions are serialized, so that check keeps the messages in the order of the changes.
    `cause` defaults to that of the project's running action.
    """
    installation, repository = get_installation(session), current.repository
    if find_primary_file(installation.layout, repository).revision != current.revision:
        return
    row, delivery = find_row(session, repository), select_delivery(session, repository.project)
    chroot_url = get_chroot_url(installation, repository)
    is_reset, is_created = needs_reset(row, chroot_url, delivery), not row and current.previous_revision == ""
    if (row.revision if row else "") == current.revision and not (row and is_reset):
        return
    cause = cause or find_action_cause(session, repository.project) or SCAN
    if not row:
        cause = cause if is_created else SCAN
        row = _insert_row(session, repository, chroot_url)
    hrefs = current.changed_hrefs if row.revision == current.previous_revision and not is_reset else None
    old = _load_packages(session, row, hrefs)
    new = set({rpm.href: rpm for rpm in current.list_packages(hrefs)}.values())  # an href may be listed twice
    removed, added = sorted(old - new), sorted(new - old)
    _update_packages(session, row, removed, added)
    if delivery:
        if row.chroot_url != chroot_url:
            cause, removed = MOVE if current.revision else cause, []
            enqueue_messages(
                session, ListChange(repository, row.chroot_url, cause, sorted(old), []), delivery
            )
        is_reset &= bool(new) or not is_created
        change = ListChange(
            repository, chroot_url, cause, removed, sorted(new) if is_reset else added, is_reset
        )
        enqueue_messages(session, change, delivery)
    row.revision, row.chroot_url, row.delivery = current.revision, chroot_url, delivery
    if not current.revision:
        session.delete(row)


def compute_version_key(epoch: int, version: str, release: str) -> str:
    """Return a string whose byte order is rpm's order of versions.

    Of the segments, a tilde is the lowest, followed by the end, a caret, letters and a number.
    """
    key = ""
    for text in (str(epoch), version, release):
        for segment in re.findall("[0-9]+|[A-Za-z]+|[~^]", text):
            if segment.isdigit():
                digits = segment.lstrip("0")
                key += f"4{len(digits):03}{digits}"
            else:
                key += {"~": "0", "^": "2"}.get(segment, f"3{segment}!")
        key += "1"
    return key[:MAX_KEY_LENGTH]


def _insert_row(session: Session, repository: RepositoryId, chroot_url: str) -> PackageListRow:
    project, chroot, devel = repository
    row = PackageListRow(project=str(project), scope=str(project.main), chroot=chroot, devel=devel)
    row.chroot_url, row.revision = chroot_url, ""
    session.add(row)
    session.flush()
    return row


def _load_packages(session: Session, row: PackageListRow, hrefs: Collection[str] | None) -> set[Rpm]:
    queries = [query := select(*RPM_COLUMNS).where(ListedPackage.list_id == row.id)]
    if hrefs is not None:
        queries = [
            query.where(ListedPackage.href.in_(each)) for each in batched(hrefs, BATCH_SIZE, strict=False)
        ]
    return {Rpm(*values) for each in queries for values in session.connection().execute(each)}


def _update_packages(session: Session, row: PackageListRow, removed: list[Rpm], added: list[Rpm]) -> None:
    connection = session.connection()
    for hrefs in batched((rpm.href for rpm in removed), BATCH_SIZE, strict=False):
        connection.execute(
            delete(ListedPackage).filter_by(list_id=row.id).where(ListedPackage.href.in_(hrefs))
        )
    for rpms in batched(added, BATCH_SIZE, strict=False):
        values = [
            {**rpm._asdict(), "version_key": compute_version_key(rpm.epoch, rpm.version, rpm.release)}
            for rpm in rpms
        ]
        connection.execute(insert(ListedPackage).values(list_id=row.id), values)
