"""Submitting, watching, canceling and deleting builds."""

import time
from typing import Annotated

from fastapi import APIRouter, Header, Query
from pydantic import Field
from sqlalchemy.orm import Session

from rpmsmith_backend.api.audit_draft import describe_change
from rpmsmith_backend.api.authentication import Caller, Reader
from rpmsmith_backend.api.context import BeforeId, RowId, SharedContext, WaitSeconds
from rpmsmith_backend.builds import submission
from rpmsmith_backend.builds.filters import BuildFilter
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.names import OWNER, Project
from rpmsmith_backend.projects import action_queue
from rpmsmith_backend.request import LABEL_KEY, BuildRequest
from rpmsmith_backend.responses import ActionInfo, BuildInfo, BuildPage
from rpmsmith_backend.states import FINAL, State
from rpmsmith_backend.store import uploads
from rpmsmith_backend.store.permissions import LOCAL, Permissions
from rpmsmith_backend.store.spare_space import write_with_spare_space
from rpmsmith_backend.store.tables import Build
from rpmsmith_backend.tasks import lifecycle

router = APIRouter(tags=["builds"])

IdempotencyKey = Annotated[
    str | None,
    Header(max_length=200, description="A repeated request with the same key returns the same build"),
]


@router.post("/builds", name="submit", status_code=201)
def submit_build(
    request: BuildRequest, context: SharedContext, caller: Caller, idempotency_key: IdempotencyKey = None
) -> BuildInfo:
    """Queue a build of an upload's files. After a 201 response, the build will reach a final state."""
    describe_change(project=Project.parse(request.project))
    _check_permissions(caller, request)
    uploads.check_upload(context.installation, request)
    with context.begin_change() as session:
        uploads.require_upload(context.installation, request.upload)
        build = submission.submit_build(session, request, caller, idempotency_key)
        describe_change(target=f"/builds/{build.id}")
        return Views(session, caller).describe_build(build)


def get_owned_build(session: Session, build_id: int, caller: Permissions) -> Build:
    describe_change(project=submission.get_build(session, build_id, LOCAL).target)
    build = submission.get_build(session, build_id, caller)
    caller.require_owner(build.target.owner)
    return build


def _check_permissions(caller: Permissions, request: BuildRequest) -> None:
    caller.require_owner(Project.parse(request.project).owner)
    if request.priority > 0:
        caller.require_operator("a priority above 0")


@router.get("/builds")
def list_builds(
    context: SharedContext,
    reader: Reader,
    project: str | None = None,
    state: State | None = None,
    owner: Annotated[str | None, Query(pattern=f"^{OWNER}$")] = None,
    package: Annotated[str | None, Query(pattern=r"^[^\x00-\x1f]+$")] = None,
    label: Annotated[
        list[Annotated[str, Field(pattern=rf"^{LABEL_KEY}=[^\x00-\x1f]*$")]] | None,
        Query(max_length=10, description="KEY=VALUE; a build must have all that are given"),
    ] = None,
    before: BeforeId = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> BuildPage:
    """List builds, newest first."""
    build_filter = BuildFilter(project and str(Project.parse(project)), state, owner, package, label or ())
    with context.database.begin_read() as session:
        return Views(session, reader).list_builds(build_filter, limit, before)


@router.get("/builds/{build_id}")
async def get_build(
    build_id: RowId, context: SharedContext, reader: Reader, wait: WaitSeconds = 0
) -> BuildInfo:
    deadline = time.monotonic() + wait

    def describe_ready_build(session: Session) -> BuildInfo | None:
        build = submission.get_build(session, build_id, reader)
        should_respond = build.state in FINAL or context.is_closing or time.monotonic() >= deadline
        return Views(session, reader).describe_build(build) if should_respond else None

    while True:
        if info := await context.wait_for_build(build_id, describe_ready_build, deadline - time.monotonic()):
            return info


@router.post("/builds/{build_id}/cancel", name="cancel")
def cancel_build(build_id: RowId, context: SharedContext, caller: Caller) -> BuildInfo:
    """Cancel the build's tasks, except those that have ended or have begun to publish."""

    def cancel_tasks() -> BuildInfo:
        with context.begin_change(f"build {build_id}") as session:
            build = get_owned_build(session, build_id, caller)
            for task in build.tasks:
                lifecycle.cancel_task(session, task)
            return Views(session, caller).describe_build(build)

    return write_with_spare_space(context.installation, cancel_tasks)


@router.post("/builds/{build_id}/retry", name="retry", status_code=201)
def retry_build(
    build_id: RowId,
    context: SharedContext,
    caller: Caller,
    idempotency_key: IdempotencyKey = None,
    failed: Annotated[
        bool, Query(description="Build only the chroots and variants that have not succeeded")
    ] = False,
) -> BuildInfo:
    """Submit a finished build again, as a new one."""
    with context.begin_change() as session:
        build = get_owned_build(session, build_id, caller)
        if build.upload:
            _check_permissions(caller, submission.load_request(build))
        retry = submission.retry_build(session, build, caller, idempotency_key, only_failed=failed)
        describe_change(target=f"/builds/{build_id}/retry as /builds/{retry.id}")
        return Views(session, caller).describe_build(retry)


@router.delete("/builds/{build_id}", name="delete", status_code=202)
def delete_build(build_id: RowId, context: SharedContext, caller: Caller) -> ActionInfo:
    """Cancel the build if it is unfinished, then remove it from the repodata and delete its files."""
    with context.begin_change(f"build {build_id}") as session:
        action = action_queue.delete_build(session, get_owned_build(session, build_id, caller))
        describe_change(action=action)
        return action_queue.describe_action(action)
