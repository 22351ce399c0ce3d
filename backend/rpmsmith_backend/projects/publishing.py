"""Requests to publish a project to a destination."""

from pathlib import Path

from sqlalchemy.orm import Session

from rpmsmith_backend.config.destination_selection import select_destinations
from rpmsmith_backend.config.destinations import S3_SCHEME
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import operations
from rpmsmith_backend.projects.action_queue import enqueue_action
from rpmsmith_backend.projects.action_types import Publish
from rpmsmith_backend.request import PublishRequest
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.tables import Action


def publish_project(
    session: Session, project: Project, request: PublishRequest, caller: Permissions
) -> Action:
    operations.require_project(session, project)
    select_destinations(get_installation(session), project, request, is_local=caller.is_local)
    if (location := request.destination) and not (
        location.startswith(S3_SCHEME) or Path(location).is_absolute()
    ):
        raise BadRequest("destination: a directory must be an absolute path on the daemon's host")
    return enqueue_action(session, Publish(project, request, caller.is_local), project)
