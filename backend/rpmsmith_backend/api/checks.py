"""Whether the packages that a project lists can be installed."""

from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.concurrency import run_in_threadpool
from sqlalchemy.orm import Session

from rpmsmith_backend.api.authentication import Reader
from rpmsmith_backend.api.context import Context, SharedContext, WaitSeconds
from rpmsmith_backend.api.projects import AnyProject, OwnedProject, submit_action
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import operations, package_checks
from rpmsmith_backend.projects.operations import CheckRequest
from rpmsmith_backend.responses import ActionInfo, ProjectCheck
from rpmsmith_backend.store.permissions import Permissions

router = APIRouter(tags=["projects"])


@router.get("/projects/{owner}/{name}/check")
async def get_check(
    project: AnyProject,
    context: SharedContext,
    reader: Reader,
    chroot: str | None = None,
    devel: Annotated[bool, Query(description="Check the devel repositories instead")] = False,
    wait: WaitSeconds = 0,
) -> ProjectCheck:
    """Return the last check of each repository. If one is not `current`, it is checked again meanwhile."""
    check = await run_in_threadpool(read_check, context, reader, project, chroot, devel)
    if check["current"] or not wait:
        return check

    def is_queued(session: Session) -> bool:
        return package_checks.is_check_queued(session, project, chroot, devel)

    await context.poll_until("", is_queued, lambda queued: not queued, wait)
    return await run_in_threadpool(read_check, context, reader, project, chroot, devel)


@router.post("/projects/{owner}/{name}/check", status_code=202, name="check")
def check_project(project: OwnedProject, request: CheckRequest, context: SharedContext) -> ActionInfo:
    """Check again now, against the latest metadata of the chroot's repositories."""
    return submit_action(context, partial(operations.check_project, project=project, request=request))


def read_check(
    context: Context, reader: Permissions, project: Project, chroot: str | None = None, devel: bool = False
) -> ProjectCheck:
    """Return the stored results at once, and enqueue an update if they are outdated."""
    with context.database.begin_read() as session:
        operations.require_chroot(session, project, chroot, reader)
        check = package_checks.describe_checks(session, project, chroot, devel)
        if check["current"] or package_checks.is_check_queued(session, project, chroot, devel):
            return check
    with context.begin_change() as session:
        package_checks.request_check(session, project, chroot, devel)
    return check
