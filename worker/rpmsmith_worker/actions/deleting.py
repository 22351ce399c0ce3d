"""Deletes builds, chroots and projects: first from the repodata, then from the disk, and last from SQL."""

from functools import partial
from itertools import batched

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog, ownership
from rpmsmith_backend.projects.action_types import DeleteBuild, DeleteBuilds, DeleteChroot, DeleteProject
from rpmsmith_backend.states import Origin
from rpmsmith_backend.store.tables import Action, Task
from rpmsmith_osutil.files import sync_path
from rpmsmith_worker.actions import build_rows
from rpmsmith_worker.actions.context import ActionContext, run_steps
from rpmsmith_worker.actions.copr_retention import delete_legacy_logs
from rpmsmith_worker.results.chroot_repository import ChrootRepository


def delete_build(context: ActionContext, arguments: DeleteBuild) -> None:
    query = select(Task).where(Task.build_id == arguments.build_id)
    for task in context.database.read_with_retry(lambda session: session.scalars(query).all()):
        _delete_results(context, context.open_repository(task.project, task.chroot), [task.directory_name])


def delete_frontend_builds(context: ActionContext, arguments: DeleteBuilds) -> None:
    def delete_from_chroot(project: Project, chroot: str, directory_names: list[str]) -> None:
        repository = context.open_repository(project, chroot, appstream=arguments.appstream)
        _delete_results(context, repository, directory_names)
        delete_legacy_logs(repository.path, directory_names)

    def delete_rows(session: Session, _: Action) -> None:
        for build_ids in batched(arguments.build_ids, build_rows.BATCH_SIZE, strict=False):
            build_rows.delete_tasks(session, Task.origin == Origin.COPR, Task.build_id.in_(build_ids))

    run_steps(
        partial(delete_from_chroot, project, chroot, directory_names)
        for project, chroots in arguments.directory_names.items()
        for chroot, directory_names in chroots.items()
    )
    context.claim.write(delete_rows)


def delete_chroot(context: ActionContext, arguments: DeleteChroot) -> None:
    project, chroot = arguments.project, arguments.chroot
    _delete_directory(context, project, chroot)
    context.claim.write(
        lambda session, _: build_rows.delete_tasks(session, build_rows.is_in(project, chroot))
    )


def delete_project(context: ActionContext, arguments: DeleteProject) -> None:
    """The project's key is kept."""
    layout, project = context.layout, Project.parse(context.claim.row.scope)

    def delete_project_directory(directory: Project) -> None:
        _delete_directory(context, directory, None)
        context.claim.write(lambda session, _: build_rows.delete_tasks(session, build_rows.is_in(directory)))

    def delete_rows(session: Session, action: Action) -> None:
        if is_whole_project:
            build_rows.delete_tasks(session, Task.scope == action.scope)
        # The frontend always names the directories, even if it deletes the whole project.
        if is_whole_project or ownership.get_origin(session, project) is Origin.COPR:
            catalog.delete_unused_row(session, project, action.id)

    is_whole_project = arguments.directories is None
    directories = layout.list_project_directories(project) if is_whole_project else arguments.directories
    run_steps(partial(delete_project_directory, directory) for directory in directories or ())
    context.claim.write(delete_rows)


def _delete_results(context: ActionContext, repository: ChrootRepository, directory_names: list[str]) -> None:
    repository.remove(directory_names)
    condition, names = build_rows.is_in(repository.project, repository.chroot), set(directory_names)
    context.claim.write(lambda session, _: build_rows.delete_tasks(session, condition, directory_names=names))


def _delete_directory(context: ActionContext, project: Project, chroot: str | None) -> None:
    """One rename removes it, so that no client sees part of a repository. A link's target is kept."""
    layout = context.layout
    path = layout.get_chroot_dir(project, chroot) if chroot else layout.get_project_dir(project)
    layout.reject_symlinks(path.parent)
    context.delete_external_data(project, chroot)
    with context.create_staging_dir() as staging_dir:
        if path.is_symlink():
            path.unlink()
        elif path.exists():
            path.rename(staging_dir / "deleted")
            sync_path(path.parent)
        context.announcer.reconcile_directory(project)  # before the files are deleted, which may take long
