"""Updates the URLs in the results tree after the tree has moved, or `results_url` has changed."""

import hashlib
import logging
from contextlib import suppress

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.action_queue import enqueue_action
from rpmsmith_backend.projects.action_types import Regenerate
from rpmsmith_backend.projects.client_files import get_baseurl, write_client_files
from rpmsmith_backend.store.database import Database
from rpmsmith_osutil.files import ensure_text

log = logging.getLogger(__name__)

URL_FILE = ".rpmsmith-url"  # in the results tree: its URL at the last complete update, which saves a scan


def update_urls(database: Database) -> None:
    """The daemon calls this before it serves. It logs a failure, and the next daemon tries again."""
    installation, layout = database.installation, database.installation.layout
    url_file = layout.root / URL_FILE
    # The file is public, so it has only a digest of the private tree's URL.
    private_url = installation.get_url(layout.private_root)
    url = f"{installation.get_url(layout.root)} {hashlib.sha256(private_url.encode()).hexdigest()}"
    try:
        if url_file.exists():
            if url_file.read_bytes() == url.encode():
                return
            url_file.unlink()
        outcomes = [
            update_repository_urls(database, project, chroot)
            for project in layout.list_all_directories()
            for chroot in layout.list_chroots(project)
        ]
        if outcomes and all(outcomes):
            ensure_text(url_file, url)
    except OSError as error:
        log.warning("Cannot update the .repo files: %s", error)


def update_repository_urls(database: Database, project: Project, chroot: str) -> bool:
    outcomes = [_update_repository(database, project, chroot, devel) for devel in (False, True)]
    return all(outcomes)


def _update_repository(database: Database, project: Project, chroot: str, devel: bool) -> bool:
    """Return False after a failure. A repository that rpmsmith has never published is not changed."""
    installation, layout = database.installation, database.installation.layout
    repomd_file = layout.get_repomd_file(project, chroot, devel=devel)
    short_file = layout.get_repository_dir(project, chroot, devel=devel) / project.short_repo_file
    try:
        with suppress(Conflict):
            if short_file.is_file() and layout.reject_symlinks(repomd_file.parent).is_dir():
                baseurl = get_baseurl(installation, project, chroot, devel=devel)
                has_moved = f"baseurl={baseurl}\n".encode() not in short_file.read_bytes()
                # The locations in devel's repodata contain the URL too. A release that wrote no key link
                # wrote locations that zypper cannot resolve.
                if devel and (has_moved or not repomd_file.with_suffix(".xml.key").is_symlink()):
                    arguments = Regenerate(
                        [project], [chroot], devel=True, appstream=False, keep_packages=True
                    )
                    database.write_with_retry(lambda session: enqueue_action(session, arguments, project))
                write_client_files(installation, project, chroot, devel=devel)
    except OSError as error:
        log.warning("Cannot update the .repo files of %s/%s: %s", project, chroot, error)
        return False
    return True
