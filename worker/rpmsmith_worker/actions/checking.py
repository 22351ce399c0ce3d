"""Checks whether a project's packages can be installed, and stores the result for each repository."""

import time
from functools import partial
from typing import Any

from sqlalchemy.orm import Session

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import list_reconciliation, package_checks, package_lists
from rpmsmith_backend.projects.action_types import CheckProject
from rpmsmith_backend.projects.package_checks import StoredCheck
from rpmsmith_backend.projects.published_repodata import RepositoryId
from rpmsmith_backend.store.tables import Action
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_buildroot.errors import BuildRootError
from rpmsmith_worker.actions.context import ActionContext, run_steps
from rpmsmith_worker.results.dependency_check import CheckResult, DependencyChecker


def check_project(context: ActionContext, arguments: CheckProject) -> None:
    project, chroot, devel = arguments.project, arguments.chroot, arguments.devel
    stored = context.database.read_with_retry(
        lambda session: package_checks.describe_checks(session, project, chroot, devel)
    )
    run_steps(
        partial(_check_repository, context, RepositoryId(project, each["chroot"], devel), arguments.refresh)
        for each in stored["chroots"]
        if arguments.refresh or not each["current"]
    )


def create_checker(
    context: ActionContext, project: Project, chroot: str, *, refresh: bool
) -> DependencyChecker:
    distribution = context.database.read_with_retry(partial(package_checks.find_distribution, chroot=chroot))
    open_repository = partial(context.open_repository, chroot=chroot)
    return DependencyChecker(
        context.installation, open_repository, project, distribution, context.claim.slot, refresh
    )


def _check_repository(context: ActionContext, repository: RepositoryId, refresh: bool) -> None:
    # Read first, so that a change during the check makes its result outdated.
    inputs = context.database.read_with_retry(partial(package_checks.identify_inputs, repository=repository))
    checker, error = create_checker(context, repository.project, repository.chroot, refresh=refresh), None

    def read_previous(session: Session) -> dict[str, Any] | None:
        row = package_lists.find_row(session, repository)
        return (row.last_check or {}) if row else None

    previous = context.database.read_with_retry(read_previous)
    try:
        metadata = checker.identify_distribution()
        if metadata and previous and (previous["inputs"], previous.get("metadata")) == (inputs, metadata):
            result = CheckResult(previous["package_count"], previous["uninstallable"])
        else:
            result = checker.check_repository(devel=repository.devel)
    except (BuildRootError, OSError) as cause:
        metadata, result, error = "", CheckResult(0, []), escape_control_characters(str(cause))
    check = StoredCheck(
        inputs=inputs,
        metadata=metadata,
        checked_at=time.time(),
        is_chroot_known=bool(checker.distribution),
        package_count=result.package_count,
        uninstallable=result.uninstallable,
        error=error,
    )
    current = list_reconciliation.read_list(context.layout, repository) if previous is None else None

    def store_check(session: Session, _: Action) -> None:
        if current:
            package_lists.store_list(session, current)
        package_checks.store_check(session, repository, check)

    context.claim.write(store_check)
