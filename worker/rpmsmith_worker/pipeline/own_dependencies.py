"""Whether a task's own packages can be installed. That is a warning, since a later build may provide more."""

from collections.abc import Sequence
from functools import partial

from rpmsmith_backend.formatting import format_uninstallable
from rpmsmith_backend.projects.package_checks import find_distribution
from rpmsmith_backend.responses import UninstallablePackage
from rpmsmith_backend.states import Origin
from rpmsmith_buildroot.errors import BuildRootError
from rpmsmith_buildroot.local_repository import LocalRepository
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.package import Package
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.results.dependency_check import DependencyChecker, find_build_distribution

MAX_LOGGED_PACKAGE_COUNT = 100


def find_uninstallable(
    context: TaskContext, packages: Sequence[Package]
) -> list[UninstallablePackage] | None:
    """Return None if `packages` are not checked. A Copr frontend has nowhere to show the result."""
    task, services = context.task, context.services
    if task.origin != Origin.NATIVE:
        return None

    find = find_distribution if task.record.get("has_ready_rpms") else find_build_distribution
    checker = DependencyChecker(
        services.installation,
        context.open_repository,
        context.project,
        services.database.read_with_retry(partial(find, chroot=task.chroot)),
        context.claim.slot,
        call_solver=services.rpm_parsers.call,  # those processes are already running
        report=context.log.info,
    )
    metadata = LocalRepository.from_fragments(package.xml for package in packages)
    try:
        uninstallable = context.cancellation.run(lambda: checker.check_build(metadata, devel=task.devel))
    except (BuildRootError, RepoError, OSError) as error:
        context.log.warning(f"Cannot check whether the packages can be installed: {error}")
        return None
    for package in uninstallable[:MAX_LOGGED_PACKAGE_COUNT]:
        context.log.warning(format_uninstallable(package))
    return uninstallable
