"""The `repo` command, which takes the options of Copr's `copr-repo`."""

import os
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.layout import DEVEL, REPODATA
from rpmsmith_backend.names import Project
from rpmsmith_cli.connection import load_installation
from rpmsmith_cli.local_database import announce_publication, write_database
from rpmsmith_cli.local_results import open_results_tree
from rpmsmith_createrepo.repository import MARKER, Change, Repository

if TYPE_CHECKING:
    from sqlalchemy.orm import Session


def update_repository(options: Namespace) -> None:
    directory = Path(options.directory).resolve()
    if not directory.is_dir():
        raise BadRequest(f"{options.directory} is not a directory")
    add = [_validate_path(directory, name) for name in options.add]
    subdirectories = [_validate_path(directory, name) for name in options.delete]
    hrefs = [_validate_path(directory, name) for name in options.rpms_to_remove]
    for href in hrefs:
        if not href.endswith(".rpm") or (directory / href).is_dir():
            raise BadRequest(f"{href!r} is not an RPM file; --delete removes a directory")
    remove = subdirectories + hrefs
    for name in (*add, *remove):
        if not os.path.lexists(directory / name):
            print(f"rpmsmith: there is no {name!r} in {directory}", file=sys.stderr)
    project = None
    with open_results_tree(load_installation(options)) as tree:
        if len(parts := tree.layout.locate_path(directory) or ()) == 3:
            from rpmsmith_worker.results.disk_repository import DiskRepository  # slow to import

            project = Project.parse("/".join(parts[:2]))
            if tree.installation.config.pulp:
                from rpmsmith_backend.projects.catalog import require_disk_storage  # slow to import

                write_database(tree.installation, partial(require_disk_storage, project=project))
            tree.announce = partial(announce_publication, tree.installation)
            repository = DiskRepository(
                tree, project, directory.name, appstream=not options.no_appstream_metadata
            )
            if add or remove:
                repository.update(add, remove, devel=options.devel)
            else:
                repository.regenerate(devel=options.devel)
        else:
            _update_unsigned_repository(directory, tree.installation.cache, add, remove, devel=options.devel)
    if remove:
        from rpmsmith_worker.results.chroot_repository import delete_unlisted_files  # slow to import

        delete_unlisted_files(directory, subdirectories, hrefs)

    def record_update(session: Session) -> None:
        from rpmsmith_backend.store import audit
        from rpmsmith_worker.actions import build_rows

        assert project
        build_rows.remove_results(session, project, directory.name, subdirectories, hrefs)
        changes = " ".join([*(f"+{name}" for name in add), *(f"-{name}" for name in remove)])
        target = f"/projects/{project}/chroots/{directory.name} {changes}".rstrip()
        audit.add_entry(session, "repo", target, scope=str(project.main))

    if project:
        write_database(tree.installation, record_update)


def _update_unsigned_repository(
    directory: Path, cache_dir: Path, add: list[str], remove: list[str], *, devel: bool
) -> None:
    """Update a repository outside the results tree, and unlist `remove` from its sibling too."""
    if (directory / REPODATA / "repomd.xml.asc").exists() and any(directory.glob(f"*/{MARKER}")):
        raise BadRequest(f"{directory} belongs to a project: pass its --state-dir, so that it stays signed")
    change = Change(add=add, remove=remove, full=not add and not remove)
    Repository(directory, cache_dir=cache_dir, devel=devel).apply(change)
    if remove and (directory / ("" if devel else DEVEL) / REPODATA).is_dir():
        Repository(directory, cache_dir=cache_dir, devel=not devel).apply(Change(remove=remove))


def _validate_path(directory: Path, name: str) -> str:
    """Return `name` normalized. Raise BadRequest unless it is a path of packages below `directory`."""
    path = PurePosixPath(name)
    if not path.parts or path.is_absolute() or ".." in path.parts or path.parts[0] in (REPODATA, DEVEL):
        raise BadRequest(f"{name!r} is not a directory or file of packages below {directory}")
    if not (directory / path).parent.resolve().is_relative_to(directory):
        raise BadRequest(f"{name!r} resolves to a path outside {directory}")
    return str(path)
