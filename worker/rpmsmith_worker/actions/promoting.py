"""Promotes builds. Every chroot is copied, checked and signed in staging before the first is published.

After a crash the action runs again, and publishes the remaining chroots. After a failure it removes the
copies that it has published.
"""

import logging
from collections import defaultdict
from functools import partial
from itertools import starmap

from sqlalchemy.orm import Session

from rpmsmith_backend.builds import promotion
from rpmsmith_backend.builds.submission import get_build
from rpmsmith_backend.errors import Conflict, RpmsmithError
from rpmsmith_backend.formatting import format_uninstallable
from rpmsmith_backend.layout import parse_result_directory_name
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import operations
from rpmsmith_backend.projects.action_types import Promote
from rpmsmith_backend.responses import PromotedBuild, Promotion, UninstallablePackage
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.tables import Action, Build, Label, Task
from rpmsmith_backend.tasks import outbox
from rpmsmith_buildroot.errors import BuildRootError
from rpmsmith_buildroot.local_repository import LocalRepository
from rpmsmith_createrepo.package import describe
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.actions import build_rows
from rpmsmith_worker.actions.build_copies import (
    COPY_NAMES_KEY,
    BuildCopier,
    CopyNames,
    SourceBuild,
    SourceBuilds,
    find_existing_copies,
)
from rpmsmith_worker.actions.checking import create_checker
from rpmsmith_worker.actions.context import ActionContext, run_steps
from rpmsmith_worker.actions.publishing import publish_changes
from rpmsmith_worker.errors import ClaimLost
from rpmsmith_worker.results.chroot_repository import delete_unlisted_files

log = logging.getLogger(__name__)

MAX_NAMED_PACKAGE_COUNT = 10  # in the error message
# In the action's result: the chroots whose publishing may have begun, and the checks that preceded that.
CHROOTS_KEY, CHECKS_KEY = "chroots", "checks"

type Checks = dict[str, list[UninstallablePackage]]  # by chroot


def promote_builds(context: ActionContext, arguments: Promote) -> None:
    if "builds" in context.result:  # only the action's final state was lost
        return
    try:
        _promote_builds(context, arguments)
    except ClaimLost, DependencyUnavailable:
        raise
    except Exception:
        _remove_copies(context, arguments)
        raise


def _promote_builds(context: ActionContext, arguments: Promote) -> None:
    project, sources = arguments.destination, _find_source_builds(context, arguments)
    destinations = {chroot: context.open_repository(project, chroot) for chroot in sources}
    own_copies = set(context.result.get(COPY_NAMES_KEY, {}).values())
    existing = {
        chroot: find_existing_copies(builds, destinations[chroot], own_copies, visible=True)
        for chroot, builds in sources.items()
    }
    missing = {
        chroot: {name: build for name, build in builds.items() if name not in existing[chroot]}
        for chroot, builds in sources.items()
    }
    names = _reserve_names(context, arguments, {name for builds in missing.values() for name in builds})
    with context.create_staging_dir() as staging_dir:
        copiers = [
            BuildCopier(context, builds, destinations[chroot], names, staging_dir / chroot)
            for chroot, builds in missing.items()
            if builds
        ]
        for copier in copiers:
            copier.staging_dir.mkdir()
            copier.stage()
        checks: Checks = context.result.get(CHECKS_KEY) or _check_copies(
            context, copiers, force=arguments.force
        )
        for copier in copiers:
            copier.sign("promote the builds")
        context.update_result(
            **{CHROOTS_KEY: [each.destination.chroot for each in copiers], CHECKS_KEY: checks}
        )
        for copier in copiers:
            copier.publish()
    publish_changes(context)  # before the copies become builds that have succeeded

    def store_builds(session: Session, action: Action) -> None:
        for copier in copiers:
            originals = {names[name]: (each.repository.project, name) for name, each in copier.builds.items()}
            build_rows.insert_forked_builds(
                session, project, copier.destination.chroot, copier.copies, originals
            )
        for name in sorted({name for copier in copiers for name in copier.builds}, key=names.__getitem__):
            _complete_build(session, arguments, name, names[name], checks)
        new = {copier.destination.chroot: {name: names[name] for name in copier.builds} for copier in copiers}
        result = Promotion(
            project=str(project),
            copied=sum(len(rpms) for copier in copiers for rpms in copier.copies.values()),
            builds=sorted(
                [*_describe_builds(new, True), *_describe_builds(existing, False)],
                key=lambda each: each["source"],
            ),
            uninstallable={chroot: packages for chroot, packages in checks.items() if packages},
        )
        action.result = dict(result)

    context.claim.write(store_builds)


def _find_source_builds(context: ActionContext, arguments: Promote) -> dict[str, SourceBuilds]:
    """Return the builds of each chroot. Since the request, one may have been deleted or become private."""
    caller = Permissions(None if arguments.owners is None else tuple(arguments.owners))

    def group_tasks(session: Session) -> dict[tuple[Project, str], list[Task]]:
        groups = defaultdict[tuple[Project, str], list[Task]](list)
        for build in (get_build(session, build_id, caller) for build_id in arguments.build_ids):
            if not arguments.may_publish:
                operations.reject_disclosure(session, build.target, arguments.destination)
            for task in promotion.list_published_tasks(build):
                groups[build.target, task.chroot].append(task)
        return groups

    sources = defaultdict[str, SourceBuilds](dict)
    for (project, chroot), tasks in context.database.read_with_retry(group_tasks).items():
        repository = context.open_repository(project, chroot)
        listed = repository.find_builds([task.directory_name for task in tasks])
        for task in tasks:
            if not (rpms := listed.get(task.directory_name)):
                raise Conflict(f"the packages of build {task.build_id} in {chroot} are no longer listed")
            sources[chroot][task.directory_name] = SourceBuild(repository, rpms)
    return dict(sorted(sources.items()))


def _reserve_names(context: ActionContext, arguments: Promote, originals: set[str]) -> CopyNames:
    def store_names(session: Session, action: Action) -> None:
        names = action.result.get(COPY_NAMES_KEY, {})
        new_names = build_rows.reserve_copy_names(session, arguments.destination, originals - names.keys())
        action.result = {**action.result, COPY_NAMES_KEY: names | new_names}

    context.claim.write(store_names)
    names: CopyNames = context.result[COPY_NAMES_KEY]
    return names


def _check_copies(context: ActionContext, copiers: list[BuildCopier], *, force: bool) -> Checks:
    """Without `force`, raise Conflict unless the staged packages can be installed from their destination."""
    checks: Checks = {}
    describe_all = context.tree.describe_all or (lambda files: list(starmap(describe, files)))
    for copier in copiers:
        project, chroot = copier.destination.project, copier.destination.chroot
        files = [(rpm, str(rpm.relative_to(copier.staging_dir))) for rpm in sorted(copier.staged_rpms)]
        # Of the packages with one NEVRA, clients see that of the last build.
        packages = {package[1:6]: package for package in describe_all(files)}
        copies = LocalRepository.from_fragments(package.xml for package in packages.values())
        origins = list({build.repository for build in copier.builds.values()})
        try:
            checker = create_checker(context, project, chroot, refresh=True)
            checks[chroot] = checker.check_copies(copies, origins).uninstallable
        except BuildRootError as error:
            if not force:
                raise RpmsmithError(
                    f"cannot check the packages for {chroot}: {error}; --force omits the check"
                ) from None
            log.warning("Promoting to %s/%s without a check: %s", project, chroot, error)
    lines = [
        f"{chroot}: {format_uninstallable(each)}" for chroot, packages in checks.items() for each in packages
    ]
    if lines and not force:
        if len(lines) > MAX_NAMED_PACKAGE_COUNT:
            lines[MAX_NAMED_PACKAGE_COUNT:] = [
                f"{len(lines) - MAX_NAMED_PACKAGE_COUNT} more cannot be installed"
            ]
        raise Conflict(
            f"nothing is promoted to {copiers[0].destination.project}. {'. '.join(lines)}. "
            "Promote the builds that provide what is missing too, or pass --force"
        )
    return checks


def _remove_copies(context: ActionContext, arguments: Promote) -> None:
    names = sorted(context.result.get(COPY_NAMES_KEY, {}).values())

    def remove_from_chroot(chroot: str) -> None:
        repository = context.open_repository(arguments.destination, chroot)
        if any(map(repository.may_list, names)):
            repository.unlist(names)
        delete_unlisted_files(repository.path, names, ())

    try:
        run_steps(partial(remove_from_chroot, chroot) for chroot in context.result.get(CHROOTS_KEY, ()))
    except RpmsmithError as error:  # the action is repeated until it has either published or removed all
        raise DependencyUnavailable(f"a failed promotion cannot be undone: {error}") from None


def _complete_build(session: Session, arguments: Promote, name: str, copy_name: str, checks: Checks) -> None:
    """Store the attributes that the copy's files lack, and announce that the copy has finished."""
    copy = session.get_one(Build, parse_result_directory_name(copy_name)[0])
    copy.submitter = copy.token_name = arguments.token_name
    if original := session.get(Build, parse_result_directory_name(name)[0]):
        copy.package, copy.version = original.package, original.version
        copy.label_rows = [Label(key=key, value=value) for key, value in original.labels.items()]
    for task in copy.tasks:
        if task.chroot in checks:
            own = [
                each
                for each in checks[task.chroot]
                if any(rpm.items() <= each.items() for rpm in task.packages)
            ]
            task.record = task.record | {"uninstallable": own}
    outbox.enqueue_build_finished(session, copy.tasks[-1])


def _describe_builds(names_by_chroot: dict[str, CopyNames], is_new: bool) -> list[PromotedBuild]:
    chroots = defaultdict[tuple[int, int], list[str]](list)
    for chroot, names in names_by_chroot.items():
        for name, copy_name in names.items():
            chroots[parse_result_directory_name(name)[0], parse_result_directory_name(copy_name)[0]].append(
                chroot
            )
    return [
        PromotedBuild(source=ids[0], id=ids[1], chroots=each, new=is_new) for ids, each in chroots.items()
    ]
