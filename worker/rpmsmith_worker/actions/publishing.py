"""Publishes a project to a directory or to S3: on request, on a schedule, and after another action."""

import logging
from collections.abc import Callable
from typing import Any

from sqlalchemy.orm import Session

from rpmsmith_backend.config.destination_selection import is_withheld, list_configured, select_destinations
from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.action_types import (
    ActionArguments,
    CheckProject,
    DeleteChroot,
    DeleteProject,
    Publish,
    SyncDestination,
)
from rpmsmith_backend.store.tables import Action
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.actions.context import ActionContext
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.publishing.automatic import publish_automatically
from rpmsmith_worker.results.publishing.publisher import Publisher, require_repositories

log = logging.getLogger(__name__)

IS_PUBLISHING_KEY = "publishing"  # in the action's result


def publish_project(context: ActionContext, arguments: Publish) -> None:
    """Each attempt selects the destinations again, so removing one from the configuration ends a wait."""
    installation, project, request = context.installation, arguments.project, arguments.request
    require_repositories(context.layout, project)
    configured = {each.destination for each in list_configured(installation, project)}
    results = []
    for destination in select_destinations(installation, project, request, is_local=arguments.is_local):
        try:
            publisher = Publisher(
                context.tree, destination, context.announcer.announce_switch, repair=request.repair
            )
            results.append(publisher.publish())
        except DependencyUnavailable as error:
            if destination.destination in configured:
                raise
            raise RpmsmithError(str(error)) from None  # it may be mistyped, and nothing could end the wait
    context.update_result(destinations=results)


def sync_destination(context: ActionContext, arguments: SyncDestination) -> None:
    for destination in context.installation.config.publish:
        is_selected = destination.destination == arguments.destination and destination.automatic
        if is_selected and not is_withheld(context.installation, destination):
            Publisher(context.tree, destination, context.announcer.announce_switch).publish()


def run_and_publish(
    context: ActionContext, arguments: ActionArguments, handler: Callable[[ActionContext, Any], None]
) -> None:
    """Run `handler`, and then update the automatic destinations of its project.

    If only that update meets an outage, the next attempt does not run `handler` again.
    """
    if not context.result.get(IS_PUBLISHING_KEY):
        handler(context, arguments)
        if isinstance(arguments, Publish | CheckProject) or not _list_published_directories(context):
            return
        context.update_result(**{IS_PUBLISHING_KEY: True})
    try:
        publish_changes(context, may_withdraw_all=isinstance(arguments, DeleteChroot | DeleteProject))
    except PublishError as error:
        raise RpmsmithError(f"the change is made, but is not published yet: {error}") from None
    context.claim.write(_remove_marker)


def publish_changes(context: ActionContext, *, may_withdraw_all: bool = False) -> None:
    for project in _list_published_directories(context):
        publish_automatically(
            context.tree, context.announcer, project, log.warning, may_withdraw_all=may_withdraw_all
        )


def _remove_marker(_: Session, action: Action) -> None:
    action.result = {key: value for key, value in action.result.items() if key != IS_PUBLISHING_KEY}


def _list_published_directories(context: ActionContext) -> list[Project]:
    """Return the directories of the action's project that have an automatic destination."""
    names = sorted({each.project for each in context.installation.config.publish if each.automatic})
    return [each for each in map(Project.parse, names) if str(each.main) == context.claim.row.scope]
