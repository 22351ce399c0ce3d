"""Forks a project and branches a chroot. Each result directory is copied in staging, then renamed."""

import logging
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import BadRequest, NotFound
from rpmsmith_backend.layout import BUILD_INFO, COMPS
from rpmsmith_backend.names import SOURCE_BUILDS, Project
from rpmsmith_backend.projects.action_types import Branch, Fork
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_backend.store.permissions import is_public
from rpmsmith_backend.store.tables import Action, Task
from rpmsmith_createrepo.repository import MARKER
from rpmsmith_osutil.files import sync_path
from rpmsmith_worker.actions import build_rows
from rpmsmith_worker.actions.build_copies import (
    COPY_NAMES_KEY,
    BuildCopier,
    CopyNames,
    copy_build,
    copy_result_dir,
    find_existing_copies,
    list_source_builds,
)
from rpmsmith_worker.actions.context import ActionContext
from rpmsmith_worker.results.chroot_repository import ChrootRepository, PackagesByDirectory

log = logging.getLogger(__name__)

RepositoryPair = tuple[ChrootRepository, ChrootRepository]  # the source and the destination


def fork_project(context: ActionContext, arguments: Fork) -> None:
    source, destination, names = arguments.source, arguments.destination, arguments.directory_names
    # The source may have become private since another owner requested the fork.
    is_readable = context.claim.row.is_queued_in_source or context.database.read_with_retry(
        lambda session: is_public(session, str(source.main))
    )
    if not is_readable or not context.layout.reject_symlinks(context.layout.get_project_dir(source)).is_dir():
        raise NotFound(f"there is no project {source} to fork")
    context.tree.write_pubkey(destination)
    pairs = {
        chroot: (context.open_repository(source, chroot), context.open_repository(destination, chroot))
        for chroot in (context.layout.list_chroots(source) if names is None else names)
    }
    if names is None:
        rpm_count = _fork_public_builds(context, destination, list(pairs.values()))
    else:
        rpm_count = sum(_fork_named_builds(context, *pairs[chroot], names[chroot]) for chroot in names)
    context.update_result(copied=rpm_count)


def _fork_public_builds(context: ActionContext, project: Project, pairs: list[RepositoryPair]) -> int:
    def list_missing_builds(source: ChrootRepository, destination: ChrootRepository) -> PackagesByDirectory:
        builds, own_copies = source.list_builds(include_devel=False), context.result.get(COPY_NAMES_KEY, {})
        existing = find_existing_copies(
            list_source_builds(source, builds), destination, set(own_copies.values()), visible=False
        )
        return {name: rpms for name, rpms in builds.items() if name not in existing}

    builds_per_chroot = [list_missing_builds(*pair) for pair in pairs]

    def store_copy_names(session: Session, action: Action) -> None:
        if COPY_NAMES_KEY not in action.result:
            originals = {name for builds in builds_per_chroot for name in builds}
            action.result = {COPY_NAMES_KEY: build_rows.reserve_copy_names(session, project, originals)}

    def insert_rows(
        source: ChrootRepository, copies: PackagesByDirectory, session: Session, _: Action
    ) -> None:
        sources = {copy_name: (source.project, name) for name, copy_name in names.items()}
        build_rows.insert_forked_builds(session, project, source.chroot, copies, sources)

    context.claim.write(store_copy_names)
    names: CopyNames = context.result[COPY_NAMES_KEY]
    rpm_count = 0
    for (source, destination), builds in zip(pairs, builds_per_chroot, strict=True):
        builds = {name: rpms for name, rpms in builds.items() if name in names}
        comps = source.path / COMPS
        if comps.is_file() and not comps.is_symlink() and not os.path.lexists(destination.path / COMPS):
            with suppress(BadRequest):  # malformed groups are not published in the source either
                destination.set_comps(comps.read_bytes())
        rpm_count += _fork_builds(context, source, destination, names, builds)
        copies = {names[name]: rpms for name, rpms in builds.items()}
        context.claim.write(partial(insert_rows, source, copies))
    return rpm_count


def _fork_named_builds(
    context: ActionContext, source: ChrootRepository, destination: ChrootRepository, names: CopyNames
) -> int:
    if source.chroot != SOURCE_BUILDS:
        return _fork_builds(context, source, destination, names, _find_named_builds(context, source, names))
    with context.create_staging_dir() as staging_dir:
        for name, copy_name in names.items():
            original = source.path / name
            is_copied = os.path.lexists(destination.path / copy_name)
            if original.is_dir() and not original.is_symlink() and not is_copied:
                copy_result_dir(original, staging_dir / copy_name)
                for rpm in original.glob("*.rpm"):
                    if rpm.is_file(follow_symlinks=False):
                        shutil.copyfile(rpm, staging_dir / copy_name / rpm.name)
        # No repository lists a source build, so an RPM that the signer rejects is copied unsigned.
        key = context.tree.get_key(destination.project)
        context.tree.signer.sign_rpms(key, list(staging_dir.glob("*/*.rpm")))
        destination.move_in(staging_dir)
    return 0


def _fork_builds(
    context: ActionContext,
    source: ChrootRepository,
    destination: ChrootRepository,
    names: CopyNames,
    builds: PackagesByDirectory,
) -> int:
    with context.create_staging_dir() as staging_dir:
        copier = BuildCopier(context, list_source_builds(source, builds), destination, names, staging_dir)
        copier.stage()
        copier.sign(f"fork {source.project}")
        copier.publish()
    return sum(map(len, builds.values()))


def branch_chroot(context: ActionContext, arguments: Branch) -> None:
    """The RPMs keep their signatures, so both chroots share them. An existing directory is not changed."""
    project, requested = arguments.project, arguments.directory_names
    source, destination = (
        context.open_repository(project, chroot, appstream=arguments.appstream)
        for chroot in (arguments.source, arguments.destination)
    )
    published = (
        source.list_builds(include_devel=False)
        if requested is None
        else _find_named_builds(context, source, requested)
    )
    unfinished = select(Task.directory_name).where(
        Task.state.in_(UNFINISHED), build_rows.is_in(project, destination.chroot)
    )
    names = published.keys() - context.database.read_with_retry(
        lambda session: set(session.scalars(unfinished))
    )
    provenance, copies = f"\nfrom_chroot={source.chroot}".encode(), {}
    with context.create_staging_dir() as staging_dir:
        for name in sorted(names):
            if not os.path.lexists(destination.path / name):
                copy_build(source.path / name, staging_dir / name)
                _append_build_info(staging_dir / name, provenance)
            elif not _is_branched(destination.path / name, provenance):
                continue
            copies[name] = published[name]
        destination.share_builds(source.chroot, copies, staging_dir)
    context.claim.write(
        lambda session, _: build_rows.insert_tasks(session, project, destination.chroot, copies)
    )
    context.update_result(copied=sum(map(len, copies.values())))


def _find_named_builds(
    context: ActionContext, source: ChrootRepository, names: Collection[str]
) -> PackagesByDirectory:
    """Record the builds that `source` does not list. The frontend also names those of side directories."""
    builds = source.find_builds(names)
    if missing := [f"{source.chroot}/{name}" for name in sorted(names) if name not in builds]:
        log.warning("Skipping the builds that %s does not list: %s", source.project, ", ".join(missing))
        skipped = list(dict.fromkeys([*context.result.get("skipped", ()), *missing]))
        warning = f"Skipped the builds that {source.project} does not list: {', '.join(skipped)}"
        context.update_result(skipped=skipped, warning=warning)
    return builds


def _append_build_info(result_dir: Path, text: bytes) -> None:
    path = result_dir / BUILD_INFO
    content = path.read_bytes() if path.exists() else b""
    path.unlink(missing_ok=True)  # it is a hard link to the original
    path.write_bytes(content + text)
    sync_path(path)


def _is_branched(result_dir: Path, provenance: bytes) -> bool:
    """Return whether an earlier run created `result_dir`. That run may have crashed before listing it."""
    if not result_dir.is_symlink() and (result_dir / MARKER).exists():
        with suppress(OSError):
            return (result_dir / BUILD_INFO).read_bytes().endswith(provenance)
    return False
