"""Each repository's stored result of `project check`. An action computes it, and requests only read it."""

import dataclasses
import hashlib
import time
from typing import Any, TypedDict

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.chroots.builtin import load_builtin_chroots
from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.names import Project, get_host_chroot
from rpmsmith_backend.projects import package_lists
from rpmsmith_backend.projects.action_queue import enqueue_action
from rpmsmith_backend.projects.action_types import CheckProject, dump_arguments
from rpmsmith_backend.projects.published_repodata import RepositoryId, find_primary_file
from rpmsmith_backend.responses import ChrootCheck, ProjectCheck, UninstallablePackage
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_backend.store.chroot_registry import find_definition
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import Action

MIN_LIFETIME = 60  # seconds for which a result is current if nothing else changes, even one with an error


class StoredCheck(TypedDict):
    """The JSON of `PackageListRow.last_check`."""

    inputs: str  # see identify_inputs
    metadata: str  # identifies the metadata of the chroot's repositories
    checked_at: float
    is_chroot_known: bool
    package_count: int
    uninstallable: list[UninstallablePackage]
    error: str | None


def find_distribution(session: Session, chroot: str) -> ChrootDefinition | None:
    """Return None if the chroot's packages are unknown. A host may have more than its distribution's."""
    definition = find_definition(session, chroot)
    is_host = chroot == get_host_chroot() and definition is load_builtin_chroots().get(chroot)
    return None if is_host else definition


def list_repositories(
    session: Session, project: Project, chroot: str | None, devel: bool
) -> list[RepositoryId]:
    layout = get_installation(session).layout
    return [
        RepositoryId(project, name, devel)
        for name in layout.list_chroots(project)
        if chroot in (None, name) and layout.get_repomd_file(project, name, devel=devel).exists()
    ]


def identify_inputs(session: Session, repository: RepositoryId) -> str:
    """Return a string that changes with the local packages that a check reads, and with the chroot."""
    project, chroot, devel = repository
    layout, distribution = get_installation(session).layout, find_distribution(session, chroot)
    revisions = [
        find_primary_file(layout, RepositoryId(directory, chroot, flag)).revision
        for directory in dict.fromkeys((project.main, project))
        for flag in sorted({False, devel})
    ]
    return hashlib.sha256(repr([revisions, distribution and distribution.repos]).encode()).hexdigest()


def store_check(session: Session, repository: RepositoryId, check: StoredCheck) -> None:
    """The result is deleted with the repository's package list."""
    if row := package_lists.find_row(session, repository):
        row.last_check = dict(check)


def describe_checks(session: Session, project: Project, chroot: str | None, devel: bool) -> ProjectCheck:
    """Return the stored results, which may be outdated. Raise Conflict if repodata is unreadable."""
    chroots = [_describe_check(session, each) for each in list_repositories(session, project, chroot, devel)]
    return ProjectCheck(
        project=str(project), devel=devel, current=all(each["current"] for each in chroots), chroots=chroots
    )


def request_check(session: Session, project: Project, chroot: str | None, devel: bool) -> None:
    """Enqueue an update of the outdated results, unless one is unfinished."""
    if not is_check_queued(session, project, chroot, devel):
        enqueue_action(session, CheckProject(project, chroot, devel), project)


def is_check_queued(session: Session, project: Project, chroot: str | None, devel: bool) -> bool:
    query = select(Action.arguments).filter_by(scope=str(project.main), kind=CheckProject.kind)
    arguments = CheckProject(project, chroot, devel)
    equivalents = [dump_arguments(dataclasses.replace(arguments, refresh=flag)) for flag in (False, True)]
    return any(each in equivalents for each in session.scalars(query.where(Action.state.in_(UNFINISHED))))


def _describe_check(session: Session, repository: RepositoryId) -> ChrootCheck:
    row = package_lists.find_row(session, repository)
    stored = (row and row.last_check) or {}
    return ChrootCheck(
        chroot=repository.chroot,
        current=stored.get("inputs") == identify_inputs(session, repository)
        and not _has_expired(session, stored),
        checked_at=stored.get("checked_at"),
        chroot_known=stored.get("is_chroot_known", False),
        packages=stored.get("package_count", 0),
        uninstallable=stored.get("uninstallable", []),
        error=stored.get("error"),
    )


def _has_expired(session: Session, check: dict[str, Any]) -> bool:
    """The distribution's repositories change without notice."""
    lifetime = 0 if check["error"] else get_installation(session).config.build_roots.metadata_expire
    age = abs(time.time() - check["checked_at"])  # the clock may have been set back
    return bool(check["is_chroot_known"] or check["error"]) and age > max(lifetime, MIN_LIFETIME)
