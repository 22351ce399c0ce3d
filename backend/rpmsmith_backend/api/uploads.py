"""Receiving files."""

import errno
import os
import sys
import tarfile
import time
from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.concurrency import run_in_threadpool

from rpmsmith_backend.api.authentication import Caller, authenticate_request
from rpmsmith_backend.api.context import Context, SharedContext
from rpmsmith_backend.errors import BadRequest, TooLarge, Unavailable, is_disk_full
from rpmsmith_backend.responses import UploadInfo
from rpmsmith_backend.store import uploads
from rpmsmith_backend.store.upload_quota import MIN_CHARGED_SIZE
from rpmsmith_osutil.files import write_atomically

router = APIRouter(tags=["builds"])

MAX_RESERVATION_STEP = 4 * 2**20
BINARY_CONTENT = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}


@router.post(
    "/uploads",
    name="upload",
    status_code=201,
    max_body_size=sys.maxsize,
    openapi_extra={"requestBody": {"content": BINARY_CONTENT}},
)
async def create_upload(
    request: Request,
    context: SharedContext,
    caller: Caller,
    filename: Annotated[str, Query(pattern=r"^[^/\x00-\x1f]*$", max_length=200)] = "",
) -> UploadInfo:
    """Store an uncompressed tar file or, with `filename`, one plain file."""
    if filename in (".", ".."):
        raise BadRequest(f"{filename!r} is not a valid filename")
    upload_id, size = uploads.generate_upload_id(caller.token_name), 0
    try:
        with ExitStack() as stack:
            stack.enter_context(context.upload_quota.track_upload(upload_id))
            declared_size = int(request.headers.get("content-length", 0))
            next_check = await _reserve_space(context, upload_id, 0, declared_size)
            file = stack.enter_context(
                write_atomically(uploads.get_archive_path(context.installation, upload_id))
            )
            if filename:
                file.write(_create_tar_header(filename, 0))
            async for chunk in request.stream():
                await authenticate_request(request)  # the token may have been revoked meanwhile
                if (size := size + len(chunk)) > next_check:
                    next_check = await _reserve_space(context, upload_id, size, declared_size)
                file.write(chunk)
            if filename:
                file.write(bytes(-size % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE))
                file.seek(0, os.SEEK_SET)
                file.write(_create_tar_header(filename, size))
            await run_in_threadpool(stack.close)  # fsync would block the event loop
    except OSError as error:
        if is_disk_full(error) or error.errno == errno.EROFS:
            raise Unavailable(f"cannot write to {context.installation.uploads}: {error.strerror}") from None
        raise
    return UploadInfo(id=upload_id, size=size)


@router.delete("/uploads/{upload_id}", status_code=204)
def delete_upload(
    upload_id: Annotated[str, Path(pattern="^[0-9a-f]{32}$")], context: SharedContext, caller: Caller
) -> None:
    """Delete an upload that no unfinished build needs. Its builds can then no longer be retried."""
    if uploads.get_prefix(upload_id) != uploads.derive_prefix(caller.token_name):
        caller.require_operator("deleting another token's upload")
    context.upload_quota.delete_upload(upload_id)


async def _reserve_space(context: Context, upload_id: str, received_size: int, declared_size: int) -> int:
    """Return the size up to which the upload can be received before the next call."""
    limit = context.installation.config.limits.upload_size
    if max(received_size, declared_size) > limit:
        raise TooLarge(f"an upload may have at most {limit} bytes (limits.upload_size)")
    step = min(max(received_size // 4, MIN_CHARGED_SIZE), MAX_RESERVATION_STEP)
    next_check = min(received_size + step, limit)
    is_declared = declared_size and declared_size >= received_size  # chunked encoding overrides it
    reserved_size = declared_size if is_declared else next_check
    await run_in_threadpool(context.upload_quota.reserve_space, upload_id, reserved_size, received_size)
    return min(next_check, reserved_size)


def _create_tar_header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.mtime = size, int(time.time())
    return member.tobuf(tarfile.GNU_FORMAT)  # in this format, its length does not depend on `size`
