"""Moves a project between the public and the private tree: copy, switch the marker, delete the original."""

import logging
import shutil
import time
from contextlib import suppress
from pathlib import Path

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog
from rpmsmith_backend.projects.action_types import MoveProject
from rpmsmith_backend.projects.relocation import update_repository_urls
from rpmsmith_osutil.files import copy_tree, create_directory, link_or_copy, remove_tree, sync_path
from rpmsmith_worker.actions.context import ActionContext

log = logging.getLogger(__name__)

RETRY_INTERVAL = 5


def move_project(context: ActionContext, arguments: MoveProject) -> None:
    """It does not give up, because the tasks that wait for it would then publish in the wrong tree."""
    project = arguments.project
    while True:
        row = context.database.read_with_retry(lambda session: catalog.find_row(session, project))
        is_private = bool(row and row.is_private)
        try:
            _move_directories(context, project, is_private)
            break
        except OSError as error:
            if context.result.get("problem") != (problem := str(error)):
                log.error("Cannot move the files of %s, and will retry: %s", project, problem)
                context.update_result(problem=problem)
            time.sleep(RETRY_INTERVAL)
    context.update_result(private=is_private, problem=None)
    for directory in context.layout.list_project_directories(project):
        for chroot in context.layout.list_chroots(directory):
            update_repository_urls(context.database, directory, chroot)


def _move_directories(context: ActionContext, project: Project, is_private: bool) -> None:
    layout = context.layout
    source_root, destination_root = layout.get_root(not is_private), layout.get_root(is_private)
    is_switched, directories = (
        layout.is_private(project) == is_private,
        layout.list_project_directories(project, root=source_root),
    )
    for directory in directories:
        destination = destination_root / directory.owner / directory.dirname
        if is_switched and destination.exists():  # which may have changed since it was copied
            continue
        with context.create_staging_dir(is_private=is_private) as staging_dir:
            _copy_tree(source_root / directory.owner / directory.dirname, staging_dir / "copy")
            create_directory(destination.parent)
            remove_tree(destination)  # of an interrupted move
            (staging_dir / "copy").rename(destination)
            sync_path(destination.parent)
        context.delete_external_data(directory)
    context.claim.verify()
    layout.set_private(project, is_private)
    context.announcer.reconcile_project(project)
    for directory in directories:
        remove_tree(source_root / directory.owner / directory.dirname)
    with suppress(OSError):  # it is not empty
        (source_root / project.owner).rmdir()


def _copy_tree(source: Path, destination: Path) -> None:
    """Modification times are kept, since pruning and indexing use them."""

    def copy_file(original: Path, copy: Path) -> None:
        link_or_copy(original, copy)
        if not copy.samefile(original):
            shutil.copystat(original, copy)

    copy_tree(source, destination, copy_file)
    for directory, _, _ in destination.walk():
        sync_path(directory)
