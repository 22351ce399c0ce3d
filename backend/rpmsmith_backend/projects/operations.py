"""Turns the API's requests about a project into actions."""

from dataclasses import dataclass
from typing import Annotated

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import BadRequest, Conflict, NotFound
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog, ownership
from rpmsmith_backend.projects.action_queue import enqueue_action, validate_chroot_name
from rpmsmith_backend.projects.action_types import (
    Branch,
    CheckProject,
    DeleteChroot,
    DeleteProject,
    Fork,
    Prune,
    Regenerate,
    Resign,
    SetComps,
)
from rpmsmith_backend.request import Flag, Line
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.permissions import LOCAL, Permissions, is_public
from rpmsmith_backend.store.tables import IS_LISTED, Action, Build, Task
from rpmsmith_backend.tasks import lifecycle
from rpmsmith_backend.validation import Constraint, Strict


@dataclass(frozen=True)
class ForkRequest(Strict):
    """With `public`, the fork of a private project may be public."""

    destination: Line
    public: Flag = False


@dataclass(frozen=True)
class VisibilityRequest(Strict):
    private: Flag


@dataclass(frozen=True)
class BranchRequest(Strict):
    source: Line
    destination: Line


@dataclass(frozen=True)
class RegenerateRequest(Strict):
    chroot: Line | None = None
    devel: Flag = False
    appstream: Flag = False


@dataclass(frozen=True)
class PruneRequest(Strict):
    """`days` defaults to the configuration's `prune.days`.

    With `finalized`, a Copr frontend's chroots that have had their final pruning are pruned too.
    """

    days: Annotated[float, Constraint(strict=True, ge=0, le=100_000)] | None = None
    dry_run: Flag = False
    finalized: Flag = False


@dataclass(frozen=True)
class CheckRequest(Strict):
    chroot: Line | None = None
    devel: Flag = False


def fork_project(
    session: Session, source: Project, destination: Project, caller: Permissions, *, may_publish: bool = False
) -> Action:
    """Only for an owner of the source do its later actions wait while the fork is pending."""
    require_project(session, source, caller)
    catalog.require_disk_storage(session, source)
    if source == destination:
        raise BadRequest(f"{source} cannot be forked into itself")
    claim_destination(session, source, destination, may_publish=may_publish)
    action = enqueue_action(session, Fork(source, destination), destination)
    action.is_queued_in_source = caller.has_owner(source.owner)
    return action


def claim_destination(session: Session, source: Project, destination: Project, *, may_publish: bool) -> None:
    """A new destination of a private `source` is private. Raise Conflict if it is public."""
    is_private = not is_public(session, str(source.main)) and not may_publish
    ownership.claim_native(session, destination, is_private=False if may_publish else is_private or None)
    if not may_publish:
        reject_disclosure(session, source, destination)


def reject_disclosure(session: Session, source: Project, destination: Project) -> None:
    if is_public(session, str(destination.main)) and not is_public(session, str(source.main)):
        raise Conflict(
            f"{source} is private and {destination} is public: pass --public to publish its packages"
        )


def delete_project(session: Session, project: Project, chroot: str | None) -> Action:
    """Delete a chroot, a side directory, or a project with its side directories. Cancel the tasks in it."""
    _claim_existing(session, project, chroot)
    is_whole_project = not project.suffix and not chroot
    unfinished = select(Task).where(Task.state.in_(UNFINISHED), Task.scope == str(project.main))
    for task in session.scalars(unfinished).all():
        if is_whole_project or (task.project == project and chroot in (None, task.chroot)):
            lifecycle.cancel_task(session, task)
    directories = None if is_whole_project else [project]
    arguments = DeleteChroot(project, chroot) if chroot else DeleteProject(directories)
    return enqueue_action(session, arguments, project, exclusive=True)


def regenerate_repositories(session: Session, project: Project, request: RegenerateRequest) -> Action:
    _claim_existing(session, project, request.chroot)
    chroots = [request.chroot] if request.chroot else None
    return enqueue_action(session, Regenerate([project], chroots, request.devel, request.appstream), project)


def set_comps(session: Session, project: Project, chroot: str, comps: bytes | None) -> Action:
    _claim_existing(session, project, chroot)
    return enqueue_action(session, SetComps(project, chroot, comps), project)


def branch_chroot(session: Session, project: Project, request: BranchRequest) -> Action:
    _claim_existing(session, project, request.source)
    if request.source == validate_chroot_name(request.destination):
        raise BadRequest(f"{request.source} cannot be branched into itself")
    return enqueue_action(session, Branch(project, request.source, request.destination), project)


def prune_project(session: Session, project: Project, request: PruneRequest) -> Action:
    days = get_installation(session).config.prune.days if request.days is None else request.days
    if days is None:
        raise BadRequest("the number of days to keep is not set: pass --days, or set prune.days")
    require_project(session, project)
    return enqueue_action(session, Prune(project, days, request.dry_run, request.finalized), project)


def check_project(session: Session, project: Project, request: CheckRequest) -> Action:
    require_chroot(session, project, request.chroot)
    return enqueue_action(
        session, CheckProject(project, request.chroot, request.devel, refresh=True), project
    )


def resign_project(session: Session, project: Project, *, rotate: bool) -> Action:
    return enqueue_action(session, Resign(project.main, rotate), project, exclusive=True)


def _claim_existing(session: Session, project: Project, chroot: str | None) -> None:
    require_project(session, project)
    ownership.claim_native(session, project)
    require_chroot(session, project, chroot)


def require_chroot(
    session: Session, project: Project, chroot: str | None, reader: Permissions = LOCAL
) -> None:
    require_project(session, project, reader)
    chroots = get_installation(session).layout.list_chroots(project)
    if chroot is not None and chroot not in chroots:
        raise NotFound(f"{project} has no chroot {chroot!r}; it has: {', '.join(chroots) or 'none'}")


def require_project(session: Session, project: Project, reader: Permissions = LOCAL) -> None:
    """Raise the same NotFound for a project that does not exist, and for one that `reader` cannot read."""
    directories = get_installation(session).layout.list_project_directories(project)
    has_directory = project in directories if project.suffix else bool(directories)
    if not reader.can_read(session, str(project.main)) or (
        not has_directory
        and session.scalar(select(Build.id).filter_by(project=str(project)).where(IS_LISTED).limit(1)) is None
    ):
        raise NotFound(f"there is no project {project}")
