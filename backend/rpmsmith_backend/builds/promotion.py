"""Accepting a request to copy builds to another project."""

from sqlalchemy.orm import Session

from rpmsmith_backend.builds.submission import get_build
from rpmsmith_backend.errors import BadRequest, Conflict
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog, operations
from rpmsmith_backend.projects.action_queue import enqueue_action
from rpmsmith_backend.projects.action_types import Promote
from rpmsmith_backend.request import PromoteRequest
from rpmsmith_backend.states import State
from rpmsmith_backend.store.permissions import Permissions, is_public
from rpmsmith_backend.store.tables import Action, Build, Task


def promote_builds(
    session: Session, destination: Project, request: PromoteRequest, caller: Permissions
) -> Action:
    builds = [get_build(session, build_id, caller) for build_id in sorted(set(request.builds))]
    for build in builds:
        list_published_tasks(build)
        catalog.require_disk_storage(session, build.target)
        if build.target == destination:
            raise BadRequest(f"build {build.id} is already a build of {destination}")
    # A private source decides the visibility of a new destination, and who can read the action.
    source = min((build.target for build in builds), key=lambda each: is_public(session, str(each.main)))
    operations.claim_destination(session, source, destination, may_publish=request.public)
    owners = None if caller.owners is None else list(caller.owners)
    arguments = Promote(
        source,
        destination,
        [build.id for build in builds],
        request.force,
        request.public,
        caller.token_name,
        owners,
    )
    action = enqueue_action(session, arguments, destination)
    action.is_queued_in_source = caller.has_owner(source.owner)
    return action


def list_published_tasks(build: Build) -> list[Task]:
    """Raise Conflict unless `build` can be promoted."""
    if build.state is not State.SUCCEEDED:
        raise Conflict(f"build {build.id} is {build.state}, and only a succeeded build can be promoted")
    if not (tasks := [task for task in build.tasks if task.state is State.SUCCEEDED and task.is_committed]):
        raise Conflict(f"build {build.id} has published no packages, so it cannot be promoted")
    return tasks
