"""Operations on a whole project. Each is an action, which `GET /actions/{id}` waits for."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import PlainTextResponse
from sqlalchemy.orm import Session

from rpmsmith_backend.api.audit_draft import describe_change
from rpmsmith_backend.api.authentication import Caller, Reader
from rpmsmith_backend.api.context import Context, Search, SharedContext
from rpmsmith_backend.builds import promotion
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import (
    action_queue,
    catalog,
    operations,
    ownership,
    publishing,
    views,
    visibility,
)
from rpmsmith_backend.projects.operations import (
    BranchRequest,
    ForkRequest,
    PruneRequest,
    RegenerateRequest,
    VisibilityRequest,
)
from rpmsmith_backend.request import PromoteRequest, PublishRequest
from rpmsmith_backend.responses import ActionInfo, ProjectDetails, ProjectPage
from rpmsmith_backend.states import Origin
from rpmsmith_backend.store.tables import Action

router = APIRouter(tags=["projects"])


async def _parse_project(owner: str, name: str) -> Project:
    describe_change(project=(project := Project.parse(f"{owner}/{name}")))
    return project


AnyProject = Annotated[Project, Depends(_parse_project)]


async def _require_owner(project: AnyProject, caller: Caller) -> Project:
    caller.require_owner(project.owner)
    return project


OwnedProject = Annotated[Project, Depends(_require_owner)]


def _require_maintainer(project: OwnedProject, context: SharedContext, caller: Caller) -> Project:
    """The frontend cannot request pruning or signing, so an operator may do both in its projects."""
    with context.database.begin_read() as session:
        if ownership.get_origin(session, project) is Origin.COPR:
            caller.require_operator("a project of the Copr frontend")
    return project


MaintainedProject = Annotated[Project, Depends(_require_maintainer)]


async def _read_body(request: Request) -> bytes:
    return await request.body()


def submit_action(context: Context, enqueue: Callable[[Session], Action]) -> ActionInfo:
    with context.begin_change() as session:
        describe_change(action=(action := enqueue(session)))
        return action_queue.describe_action(action)


@router.get("/projects")
def list_projects(
    context: SharedContext,
    reader: Reader,
    after: Annotated[str | None, Query(description="A page's `next_after`")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 100,
    search: Search = "",
) -> ProjectPage:
    """List the projects that have a directory in the results tree, ordered by owner and name."""
    if not after:
        started_at = time.time()
        catalog.import_recent_projects(context.database, context.projects_scanned_at)
        context.projects_scanned_at = started_at
    with context.database.begin_read() as session:
        return views.list_projects(session, reader, Project.parse(after) if after else None, limit, search)


@router.get("/projects/{owner}/{name}")
def get_project(project: AnyProject, context: SharedContext, reader: Reader) -> ProjectDetails:
    """Describe a project or a side directory, with the URLs of its key and its repositories."""
    with context.database.begin_read() as session:
        return views.describe_project(session, reader, project)


@router.put("/projects/{owner}/{name}/visibility", status_code=202)
def set_visibility(project: OwnedProject, request: VisibilityRequest, context: SharedContext) -> ActionInfo:
    """Make the project private or public. Its files move once its running builds have ended."""
    describe_change(target=f"/projects/{project}/visibility {'private' if request.private else 'public'}")
    return submit_action(
        context, lambda session: visibility.set_visibility(session, project, request.private)
    )


@router.delete("/projects/{owner}/{name}", status_code=202)
def delete_project(project: OwnedProject, context: SharedContext, chroot: str | None = None) -> ActionInfo:
    """Delete the project with its side directories, one side directory, or `chroot`. The key is kept."""
    return submit_action(context, lambda session: operations.delete_project(session, project, chroot))


@router.post("/projects/{owner}/{name}/fork", status_code=202, name="fork")
def fork_project(
    project: AnyProject, request: ForkRequest, context: SharedContext, caller: Caller
) -> ActionInfo:
    """Copy what the project's public repositories list, signed with the destination's key."""
    destination = Project.parse(request.destination)
    describe_change(project=destination, target=f"/projects/{project}/fork to {destination}")
    caller.require_owner(destination.owner)
    return submit_action(
        context,
        lambda session: operations.fork_project(
            session, project, destination, caller, may_publish=request.public
        ),
    )


@router.post("/projects/{owner}/{name}/promote", status_code=202, name="promote")
def promote_builds(
    project: OwnedProject, request: PromoteRequest, context: SharedContext, caller: Caller
) -> ActionInfo:
    """Copy builds into this project, signed with its key, all together or not at all."""
    options = " force" * request.force + " public" * request.public
    describe_change(target=f"/projects/{project}/promote{options} {' '.join(map(str, request.builds))}")
    return submit_action(context, lambda session: promotion.promote_builds(session, project, request, caller))


@router.post("/projects/{owner}/{name}/branch", status_code=202, name="branch")
def branch_chroot(project: OwnedProject, request: BranchRequest, context: SharedContext) -> ActionInfo:
    """Create the chroot `destination` with the public packages of `source`."""
    describe_change(target=f"/projects/{project}/branch {request.source} to {request.destination}")
    return submit_action(context, lambda session: operations.branch_chroot(session, project, request))


@router.post("/projects/{owner}/{name}/regenerate", status_code=202, name="regenerate")
def regenerate_repositories(
    project: OwnedProject, request: RegenerateRequest, context: SharedContext
) -> ActionInfo:
    """Index the published builds on disk again. This makes the builds in devel/ public."""
    describe_change(target=f"/projects/{project}/regenerate chroot={request.chroot} devel={request.devel}")
    return submit_action(
        context, lambda session: operations.regenerate_repositories(session, project, request)
    )


@router.put(
    "/projects/{owner}/{name}/chroots/{chroot}/comps",
    status_code=202,
    openapi_extra={"requestBody": {"content": {"application/xml": {"schema": {"type": "string"}}}}},
)
def set_comps(
    project: OwnedProject, chroot: str, comps: Annotated[bytes, Depends(_read_body)], context: SharedContext
) -> ActionInfo:
    """Publish the body as the chroot's package groups."""
    return submit_action(context, lambda session: operations.set_comps(session, project, chroot, comps))


@router.delete("/projects/{owner}/{name}/chroots/{chroot}/comps", status_code=202)
def remove_comps(project: OwnedProject, chroot: str, context: SharedContext) -> ActionInfo:
    return submit_action(context, lambda session: operations.set_comps(session, project, chroot, None))


@router.post("/projects/{owner}/{name}/prune", status_code=202, name="prune")
def prune_project(project: MaintainedProject, request: PruneRequest, context: SharedContext) -> ActionInfo:
    """Prune the project. `removed` in the action's result lists the paths, also with `dry_run`."""
    describe_change(target=f"/projects/{project}/prune days={request.days} dry_run={request.dry_run}")
    return submit_action(context, lambda session: operations.prune_project(session, project, request))


@router.post("/projects/{owner}/{name}/publish", status_code=202, name="publish")
def publish_project(
    project: MaintainedProject, request: PublishRequest, context: SharedContext, caller: Caller
) -> ActionInfo:
    """Copy the repositories to a directory or to S3. A token can name only a configured destination."""

    def enqueue_publish(session: Session) -> Action:
        action = publishing.publish_project(session, project, request, caller)
        # Only now, because an invalid destination may hold credentials.
        describe_change(target=f"/projects/{project}/publish to {request.destination or 'its destinations'}")
        return action

    return submit_action(context, enqueue_publish)


@router.get("/projects/{owner}/{name}/key", response_class=PlainTextResponse, name="public_key")
def get_public_key(project: AnyProject, context: SharedContext, reader: Reader) -> str:
    """Return the project's `pubkey.gpg`, in ASCII armor."""
    with context.database.begin_read() as session, suppress(FileNotFoundError):
        if reader.can_read(session, str(project.main)):
            return context.installation.layout.get_pubkey_file(project).read_text()
    raise NotFound(f"{project} has published no key yet")


@router.post("/projects/{owner}/{name}/resign", status_code=202, name="resign")
def resign_project(project: MaintainedProject, context: SharedContext, rotate: bool = False) -> ActionInfo:
    """Sign the project's RPMs and repodata again. With `rotate`, create a new key first."""
    return submit_action(context, lambda session: operations.resign_project(session, project, rotate=rotate))
