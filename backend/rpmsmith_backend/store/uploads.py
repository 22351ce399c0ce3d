"""Uploads are tar files. They are checked here, and unpacked only on a builder."""

import hashlib
import secrets
import tarfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import BadRequest, NotFound, TooLarge
from rpmsmith_backend.names import RPM_MAGIC
from rpmsmith_backend.request import BuildRequest
from rpmsmith_backend.states import UNFINISHED, State
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Build
from rpmsmith_backend.system.tarstream import InvalidArchiveError, iter_members
from rpmsmith_osutil.files import remove_abandoned_writes

MISSING_UPLOAD_MESSAGE = "upload {} does not exist, or has expired: upload the files again"
DAY = 86_400
MAX_PATH_LENGTH, MAX_PATH_DEPTH = 4096, 100
LOCAL_PREFIX = "00000000"  # of the uploads that came over the private socket


def generate_upload_id(token_name: str | None) -> str:
    """The id's prefix identifies the token, so that an upload needs no database write."""
    return derive_prefix(token_name) + secrets.token_hex(12)


def derive_prefix(token_name: str | None) -> str:
    return (
        hashlib.sha256(token_name.encode()).hexdigest()[: len(LOCAL_PREFIX)] if token_name else LOCAL_PREFIX
    )


def get_prefix(upload_id: str) -> str:
    return upload_id[: len(LOCAL_PREFIX)]


def list_build_states(session: Session, upload_id: str) -> set[State]:
    return set(session.scalars(select(Build.state).where(Build.upload == upload_id)))


def get_archive_path(installation: Installation, upload_id: str) -> Path:
    return installation.uploads / f"{upload_id}.tar"


def require_upload(installation: Installation, upload_id: str) -> None:
    """Call this in the write transaction that accepts a build. Uploads are deleted only in one."""
    if not get_archive_path(installation, upload_id).exists():
        raise NotFound(MISSING_UPLOAD_MESSAGE.format(upload_id))


def check_upload(installation: Installation, request: BuildRequest) -> None:
    """Raise BadRequest if the upload is unsafe to unpack, or lacks a path that `request` names."""
    files = {normalize_member_path(variant.file) for variant in request.variants}
    directories = {
        normalize_member_path(path)
        for variant in request.variants
        for path in (variant.sources, *variant.chroot_sources.values())
        if path
    }
    directories |= {
        normalize_member_path(item.path) for variant in request.variants for item in variant.inputs
    }
    rpms = set(map(normalize_member_path, request.rpms))
    for path, member, head in _iter_checked_members(installation, request.upload):
        if path in rpms and is_plain_file(member):
            if not head.startswith(RPM_MAGIC):
                raise BadRequest(f"{path.name} is not an RPM file")
            rpms.remove(path)
        if directories:
            directories -= {path, *path.parents} if member.isdir() else {*path.parents}
        if path in files and member.isreg():
            _check_file_type(path.name, head)
            files.remove(path)
    if missing := sorted(files | rpms | directories):
        kind = "directory" if missing[0] in directories else "file"
        raise BadRequest(f"the upload has no {kind} {str(missing[0])!r}")


def is_plain_file(member: tarfile.TarInfo) -> bool:
    """Whether the member's content follows its header."""
    return member.isreg() and not member.issparse()


def normalize_member_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise BadRequest(f"{name!r} points outside the upload")
    if len(name) > MAX_PATH_LENGTH or len(path.parts) > MAX_PATH_DEPTH:
        limits = f"{MAX_PATH_LENGTH} characters or {MAX_PATH_DEPTH} components"
        raise BadRequest(f"the path {name[:100]!r}... has more than {limits}")
    return path


def _iter_checked_members(
    installation: Installation, upload_id: str
) -> Iterator[tuple[PurePosixPath, tarfile.TarInfo, bytes]]:
    symlinks: set[PurePosixPath] = set()
    try:
        with get_archive_path(installation, upload_id).open("rb") as file:
            for count, member in enumerate(iter_members(file)):
                if count >= installation.config.limits.upload_files:
                    raise TooLarge(f"the upload has more than {count} files (limits.upload_files)")
                path = normalize_member_path(member.name)
                for used_path in (
                    (path, normalize_member_path(member.linkname)) if member.islnk() else (path,)
                ):
                    if symlinks and not symlinks.isdisjoint((used_path, *used_path.parents)):
                        raise BadRequest(f"{member.name!r} goes through a symbolic link in the upload")
                # In the PAX formats of a sparse file, GNU tar and tarfile can see different names.
                if member.isdev() or (member.issparse() and member.type != tarfile.GNUTYPE_SPARSE):
                    raise BadRequest(f"{member.name!r} is not a regular file, a directory or a link")
                if member.issym():
                    symlinks.add(path)
                yield path, member, file.read(min(member.size, 4096))
    except FileNotFoundError:
        raise NotFound(MISSING_UPLOAD_MESSAGE.format(upload_id)) from None
    except InvalidArchiveError as error:
        raise BadRequest(f"the upload is not a complete, uncompressed tar file: {error}") from None


def _check_file_type(name: str, head: bytes) -> None:
    if name.lower().endswith(".rpm"):
        if not head.startswith(RPM_MAGIC):
            raise BadRequest(f"{name} is not an RPM file")
        # rpm ignores the type in the lead, and some libraries write "binary" there for every package.
        if head[6:8] != b"\0\1" and not name.lower().endswith("src.rpm"):
            raise BadRequest(f"{name} is a binary RPM, not a source RPM")
    elif head.startswith(RPM_MAGIC):
        raise BadRequest(f"{name} is an RPM file, so its name must end in .rpm")
    elif not head or b"\0" in head:
        raise BadRequest(f"{name} is not a spec: it is empty, binary or UTF-16 text (save it as UTF-8)")


def delete_expired_uploads(database: Database) -> None:
    """Remove uploads that no build needs: unused ones after a day, the others after `upload_days`."""
    installation = database.installation
    retention = installation.config.limits.upload_days * DAY

    def delete_if_expired(path: Path, age: float, session: Session) -> None:
        states = list_build_states(session, path.stem)
        if states.isdisjoint(UNFINISHED) and (not states or age > retention):
            path.unlink(missing_ok=True)

    remove_abandoned_writes(installation.uploads)
    for path in installation.uploads.glob("*.tar"):
        with suppress(FileNotFoundError):
            if (age := time.time() - path.stat().st_mtime) > min(DAY, retention):
                database.write_with_retry(partial(delete_if_expired, path, age))
