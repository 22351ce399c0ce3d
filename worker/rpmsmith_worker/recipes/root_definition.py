"""A task's repositories and session, as `rpmsmith_buildroot` takes them."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.names import get_arch
from rpmsmith_backend.projects.private_repositories import list_readable_scopes, parse_private_url
from rpmsmith_backend.store.tables import Lease
from rpmsmith_buildroot.definition import Repository, RootDefinition
from rpmsmith_buildroot.session import Session
from rpmsmith_osutil.urls import has_url_prefix
from rpmsmith_worker.builders.bubblewrap import get_substitute_uid
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.results import distributions


def create_session(installation: Installation, lease: Lease, report: Callable[[str], None]) -> Session:
    """What the session uses stays in the cache until `lease` is released."""
    session = distributions.open_session(installation, lease.id, report)
    session.uid = get_substitute_uid()
    return session


def define_root(context: TaskContext, chroot: ChrootDefinition, extra_urls: list[str]) -> RootDefinition:
    installation, task = context.services.installation, context.task
    config = installation.config.build_roots
    create = distributions.bind_variables(chroot)

    def is_url_allowed(url: str) -> bool:
        """An allowed `file:` prefix does not extend to the private tree."""
        path = Path(os.path.realpath(unquote(urlsplit(url).path)))
        is_private = url.lower().startswith("file:") and path.is_relative_to(
            installation.private_results.resolve()
        )
        return not is_private and has_url_prefix(url, config.allowed_repos)

    def define_extra_repository(url: str) -> Repository:
        location = parse_private_url(installation, url)
        if location and str(location[0].main) in list_readable_scopes(task):
            project_url = installation.layout.get_project_dir(location[0]).as_uri()
            return create(
                f"{project_url}/{location[1]}",
                allows_stale_metadata=False,
                is_url_allowed=partial(has_url_prefix, prefixes=[project_url]),
                label=url,
            )
        is_trusted = task.record.get("trusted_repos")
        return create(
            *distributions.parse_location(url),
            allows_stale_metadata=False,
            is_url_allowed=None if is_trusted else is_url_allowed,
        )

    return RootDefinition(
        get_arch(chroot.name),
        tuple(chroot.base),
        distributions.list_repositories(installation, chroot),
        tuple(map(define_extra_repository, extra_urls)),
        tuple(_list_project_repositories(context)),
    )


def _list_project_repositories(context: TaskContext) -> Iterator[Repository]:
    layout, chroot = context.services.installation.layout, context.task.chroot
    for project in dict.fromkeys((context.project.main, context.project)):
        chroot_dir = layout.reject_symlinks(layout.get_chroot_dir(project, chroot))
        key_file = layout.get_pubkey_file(project)
        for devel in sorted({False, context.task.devel}):
            if layout.get_repomd_file(project, chroot, devel=devel).exists() and key_file.exists():
                yield Repository(
                    layout.get_repository_dir(project, chroot, devel=devel).as_uri(),
                    keys=(key_file.read_text(),),
                    package_url=chroot_dir.as_uri(),
                    label=f"{project}{' (devel)' * devel}",  # backend.log is public, so not a local path
                )
