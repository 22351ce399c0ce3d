"""Stages the ready RPMs of a build's upload, for a task that starts in `check` and has no builder."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from sqlalchemy.orm import Session

from rpmsmith_backend.builds.submission import load_request
from rpmsmith_backend.layout import BUILD_INFO, BUILDER_LOG, SUCCESS_FILE
from rpmsmith_backend.names import get_arch, is_compatible_arch
from rpmsmith_backend.states import Code, State
from rpmsmith_backend.store import uploads
from rpmsmith_backend.store.tables import Build
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_backend.system.tarstream import iter_members
from rpmsmith_osutil.files import sync_tree
from rpmsmith_signer.errors import BadRpm
from rpmsmith_signer.header import Nevra, read_nevra
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.disk_reserve import ResultSpace
from rpmsmith_worker.errors import TaskEnded

FILE_NAME = re.compile(r"(?!\.)[^/\s\x00-\x1f\x7f]+\.rpm")
MAX_FILE_NAME_SIZE = 255


def stage_uploaded_rpms(context: TaskContext) -> None:
    """Each RPM gets rpm's own file name, by which pruning finds a source RPM."""
    task, staging_dir = context.task, context.own_staging_dir
    if task.state is State.STARTING:
        context.claim.mark_running()
        context.log_bus_event("build.start")
        context.log_bus_event("chroot.start")

    def read_build(session: Session) -> tuple[list[str], list[str]]:
        build = session.get_one(Build, task.build_id)
        return load_request(build).rpms, [each.chroot for each in build.tasks]

    paths, chroots = context.services.database.read_with_retry(read_build)
    context.log.info(f"Adding {len(paths)} uploaded RPMs")
    (context.result_dir / BUILD_INFO).write_text(f"build_id={task.build_id}\nbuilder_ip=")
    shutil.rmtree(staging_dir, ignore_errors=True)
    staging_dir.mkdir(parents=True)
    originals: dict[str, PurePosixPath] = {}
    for path, file in _extract_files(context, paths):
        nevra = _read_nevra(path, file)
        if not any(is_compatible_arch(nevra.arch, get_arch(chroot)) for chroot in chroots):
            message = f"{path.name} is for {nevra.arch}, which {', '.join(chroots)} cannot install"
            raise TaskEnded(Code.UNSUPPORTED, f"{message}: name its chroot with -r")
        name = f"{nevra.name}-{nevra.version}-{nevra.release}.{nevra.arch}.rpm"
        if not FILE_NAME.fullmatch(name) or len(name.encode()) > MAX_FILE_NAME_SIZE:
            raise TaskEnded(
                Code.BAD_PACKAGE, f"{path.name}: its header gives the invalid file name {name[:300]!r}"
            )
        if name in originals and not filecmp.cmp(file, staging_dir / name, shallow=False):
            raise TaskEnded(
                Code.DUPLICATE_PACKAGE, f"{originals[name]} and {path} differ, but both are {name}"
            )
        if name not in originals and is_compatible_arch(nevra.arch, get_arch(task.chroot)):
            originals[name] = path
            file.rename(staging_dir / name)
        else:
            file.unlink()
    lines = (
        f"{escape_control_characters(f'{path} is added as {name}')}\n" for name, path in originals.items()
    )
    (context.result_dir / BUILDER_LOG).write_text("".join(lines), errors="replace")
    if not originals:
        raise TaskEnded(Code.EXCLUDED_ARCH, f"None of the RPMs is for {get_arch(task.chroot)}")
    (staging_dir / SUCCESS_FILE).touch()
    context.cancellation.run(lambda: sync_tree(staging_dir))
    context.claim.set_staging(staging_dir.name)


def _extract_files(context: TaskContext, paths: list[str]) -> Iterator[tuple[PurePosixPath, Path]]:
    """Yield each of the upload's `paths` with its copy, which the caller has to move or delete."""
    installation, staging_dir = context.services.installation, context.own_staging_dir
    remaining, space = set(map(uploads.normalize_member_path, paths)), ResultSpace(installation, staging_dir)
    with uploads.get_archive_path(installation, str(context.task.build.upload)).open("rb") as archive:
        for member in iter_members(archive):
            if (path := PurePosixPath(member.name)) in remaining and uploads.is_plain_file(member):
                context.cancellation.check()
                remaining.remove(path)
                space.admit_file(f"{path.stem}.rpm", member.size)
                space.require_all_files()
                _copy_bytes(archive, member.size, copy := staging_dir / ".unpacked")
                yield path, copy


def _copy_bytes(source: BinaryIO, size: int, destination: Path) -> None:
    offset = source.tell()
    with destination.open("xb") as file:
        while size and (sent_size := os.sendfile(file.fileno(), source.fileno(), offset, size)):
            offset, size = offset + sent_size, size - sent_size


def _read_nevra(path: PurePosixPath, file: Path) -> Nevra:
    try:
        return read_nevra(file)
    except BadRpm as error:
        raise TaskEnded(Code.BAD_PACKAGE, str(error).replace(str(file), path.name)) from None
