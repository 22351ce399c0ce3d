"""Publishes a project to its automatic destinations, as part of the task or the action that changed it."""

from collections.abc import Callable

from rpmsmith_backend.config.destination_selection import is_withheld, list_configured
from rpmsmith_backend.names import Project
from rpmsmith_backend.responses import PublishResult
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.announcements import Announcer
from rpmsmith_worker.results.publishing.publisher import Publisher
from rpmsmith_worker.results.results_tree import ResultsTree


def publish_automatically(
    tree: ResultsTree,
    announcer: Announcer,
    project: Project,
    log_warning: Callable[[str], object],
    chroot: str | None = None,
    *,
    may_withdraw_all: bool = False,
) -> list[PublishResult]:
    """Every destination is tried, also after an error. A rejection is raised in preference to an outage."""
    results, errors = [], list[Exception]()
    for destination in list_configured(tree.installation, project):
        if not destination.automatic:
            continue
        if is_withheld(tree.installation, destination):
            log_warning(
                f"{project} is private, and is not published: its [[publish]] table lacks allow_private"
            )
            continue
        try:
            publisher = Publisher(tree, destination, announcer.announce_switch)
            results.append(publisher.publish(chroot, may_withdraw_all=may_withdraw_all))
        except (PublishError, DependencyUnavailable) as error:
            errors.append(error)
    if errors:
        raise min(errors, key=lambda error: isinstance(error, DependencyUnavailable))
    return results
