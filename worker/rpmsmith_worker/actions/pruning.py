"""Prunes superseded RPMs, result directories without binary RPMs, and old source builds.

The paths to delete are stored first, as `removed` in the action's result. A dry run stops there, and a run
after a crash deletes those that are still not needed. An RPM is only unlisted, and a later action deletes
it after the grace period.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.copr.frontend import FrontendClient
from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.layout import BUILD_INFO, RESERVED_NAMES, list_subdirectories
from rpmsmith_backend.names import SOURCE_BUILDS, Project
from rpmsmith_backend.projects import ownership, prune_schedule
from rpmsmith_backend.projects.action_types import DeletePruned, Prune
from rpmsmith_backend.states import UNFINISHED, Origin
from rpmsmith_backend.store.tables import Action, Storage, Task
from rpmsmith_backend.store.uploads import DAY
from rpmsmith_createrepo.rpm_scanner import get_publication_time
from rpmsmith_worker.actions import build_rows, copr_retention
from rpmsmith_worker.actions.context import ActionContext, run_steps
from rpmsmith_worker.actions.needed_rpms import PathsByChroot, exclude_needed
from rpmsmith_worker.actions.superseded import list_separate_sources, list_superseded
from rpmsmith_worker.results.chroot_repository import ChrootRepository

log = logging.getLogger(__name__)

IDLE_DAYS = 10  # the daily round skips a frontend's chroot that is unchanged for prune.days + IDLE_DAYS


def prune_project(context: ActionContext, arguments: Prune, round_chroots: list[str] | None = None) -> None:
    """The daily round passes `round_chroots`, the frontend's chroots that may still be pruned."""
    layout, project, cutoff = context.layout, arguments.project, time.time() - arguments.days * DAY
    policy = _fetch_policy(context, arguments, round_chroots)
    open_repository = partial(context.open_repository, appstream=bool(policy and policy.appstream))

    def is_prunable(directory: Project, chroot: str) -> bool:
        if chroot == SOURCE_BUILDS or not policy:
            return not chroot.startswith(".")
        modified_at = layout.get_chroot_dir(directory, chroot).stat().st_mtime
        is_idle = round_chroots is not None and modified_at < cutoff - IDLE_DAYS * DAY
        return chroot in policy.chroots and not policy.exemption and not is_idle

    def delete_paths(directory: Project, chroot: str, paths: list[str]) -> None:
        directory_names = {path for path in paths if "/" not in path}
        hrefs = set(paths) - directory_names

        def update_rows(session: Session, _: Action) -> None:
            build_rows.remove_results(session, directory, chroot, directory_names, hrefs)

        repository = open_repository(directory, chroot)
        repository.prune(sorted(directory_names), sorted(hrefs))
        if policy:
            copr_retention.delete_legacy_logs(repository.path, directory_names)
        context.claim.write(update_rows)
        log.info(
            "Pruned %s RPMs and %s directories of %s/%s", len(hrefs), len(directory_names), directory, chroot
        )

    repositories = [
        open_repository(directory, chroot)
        for directory in layout.list_project_directories(project)
        if not project.suffix or directory == project
        for chroot in list_subdirectories(layout.reject_symlinks(layout.get_project_dir(directory)))
        if is_prunable(directory, chroot)
    ]
    paths_by_chroot: PathsByChroot = {}
    for removed in context.result.get("removed", ()):
        owner, dirname, chroot, path = removed.split("/", 3)
        paths_by_chroot.setdefault((Project.parse(f"{owner}/{dirname}"), chroot), []).append(path)
    for repository in repositories if "removed" not in context.result else ():
        expired = _list_expired_paths(context, repository, cutoff, arguments.dry_run)
        paths_by_chroot[repository.project, repository.chroot] = list(expired)
    paths_by_chroot = exclude_needed(context, paths_by_chroot, is_native=not policy)
    context.update_result(
        removed=[
            f"{directory}/{chroot}/{path}"
            for (directory, chroot), paths in paths_by_chroot.items()
            for path in paths
        ],
        exempt=policy and policy.exemption,
    )
    if arguments.dry_run:
        return
    # Pruned RPMs may have no scheduled deletion, if the database was restored from a backup.
    if paths_by_chroot or any(repository.list_pruned_directories() for repository in repositories):
        # Scheduled first too, in case this action fails.
        _schedule_deletion(context, project, context.installation.config.signing.grace_period)
        steps = [partial(delete_paths, *location, paths) for location, paths in paths_by_chroot.items()]
        run_steps([*steps, partial(delete_pruned_rpms, context, DeletePruned(project))])
    for repository in repositories if policy else ():  # as copr-backend's pruning does
        if repository.chroot != SOURCE_BUILDS and not repository.exists():
            repository.create()


def delete_pruned_rpms(context: ActionContext, arguments: DeletePruned) -> None:
    """Delete the RPMs whose grace period is over, and schedule the deletion of the others."""
    delays: list[float | None] = []

    def delete_from_chroot(directory: Project, chroot: str) -> None:
        with suppress(Conflict):  # a chroot with a symbolic link is never pruned
            delays.append(context.open_repository(directory, chroot).delete_pruned())

    run_steps(
        partial(delete_from_chroot, directory, chroot)
        for directory in context.layout.list_project_directories(arguments.project)
        for chroot in context.layout.list_chroots(directory)
    )
    _schedule_deletion(context, arguments.project, min(filter(None, delays), default=None))


def _schedule_deletion(context: ActionContext, project: Project, delay: float | None) -> None:
    context.claim.write(lambda session, _: prune_schedule.schedule_deletion(session, project, delay))


def _fetch_policy(
    context: ActionContext, arguments: Prune, chroots: list[str] | None
) -> copr_retention.PrunePolicy | None:
    """Return None for a native project, which has no exemptions."""
    project = arguments.project
    if context.database.read_with_retry(partial(ownership.get_origin, project=project)) is Origin.NATIVE:
        return None
    assert context.installation.config.copr
    frontend = FrontendClient(context.installation.config.copr)
    if chroots is None:
        chroots = list(copr_retention.fetch_chroot_status(frontend, finalized=arguments.finalized))
    policy = copr_retention.fetch_prune_policy(frontend, project, chroots)
    # No result directory of such a project has an RPM, so every old build would count as failed.
    if not policy.exemption and context.storage_kind is Storage.PULP:
        return replace(policy, exemption=copr_retention.PULP_EXEMPTION)
    return policy


def _list_expired_paths(
    context: ActionContext, repository: ChrootRepository, cutoff: float, dry_run: bool
) -> Iterator[str]:
    old_paths = [path for path in repository.path.iterdir() if _is_older(path, cutoff)]
    builds = repository.list_builds(include_devel=False, read_only=dry_run)
    # Query last, so that the rows include every build whose files were seen above.
    query = select(Task.directory_name, Task.state).where(
        build_rows.is_in(repository.project, repository.chroot)
    )
    tasks = context.database.read_with_retry(lambda session: session.execute(query).all())
    known_names = {task.directory_name for task in tasks}
    unfinished_names = {task.directory_name for task in tasks if task.state in UNFINISHED}
    finished_rpms = (rpm for name, rpms in builds.items() if name not in unfinished_names for rpm in rpms)
    separate_sources = list_separate_sources([rpm for rpms in builds.values() for rpm in rpms])
    get_time = cache(lambda name: get_publication_time(repository.path / name))
    yield from list_superseded(finished_rpms, lambda rpm: get_time(rpm.href.partition("/")[0]) <= cutoff)
    skipped_names = {*unfinished_names, *RESERVED_NAMES, *repository.list_pruned_directories()}
    for path in sorted(old_paths):
        if path.name in skipped_names or path.name.startswith("."):
            continue
        if repository.chroot == SOURCE_BUILDS:
            if path.is_dir() or path.suffix == ".log":
                yield path.name
        elif (path.name in known_names or (path / BUILD_INFO).exists()) and not _has_binary_rpms(path):
            # A listed source RPM needs the grace period too, so a later run removes its directory.
            hrefs = [rpm.href for rpm in builds.get(path.name, ())]
            yield from (href for href in hrefs or [path.name] if href not in separate_sources)


def _is_older(path: Path, cutoff: float) -> bool:
    try:
        return not path.is_symlink() and path.stat().st_mtime < cutoff
    except FileNotFoundError:  # a temporary file of a concurrent publish
        return False


def _has_binary_rpms(result_dir: Path) -> bool:
    return any(not rpm.name.endswith((".src.rpm", ".nosrc.rpm")) for rpm in result_dir.glob("*.rpm"))
