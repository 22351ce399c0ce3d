"""A task's result directory through the API, for clients that cannot reach `results_url`."""

import os
import stat
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy.orm import defaultload, defer

from rpmsmith_backend.api.authentication import Reader
from rpmsmith_backend.api.context import Context, RowId, SharedContext
from rpmsmith_backend.api.results import HEADERS, serve_path
from rpmsmith_backend.api.streaming import reserve_chunk_size
from rpmsmith_backend.builds import submission
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.responses import ResultFile
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.tables import Build, Task
from rpmsmith_backend.system.tarstream import generate_archive

router = APIRouter(tags=["builds"])

# These columns grow with the number of files, each of which takes a request.
WITHOUT_RESULTS = (
    defaultload(Build.tasks).options(defer(Task.packages), defer(Task.summary), defer(Task.record)),
)


@router.get("/builds/{build_id}/tasks/{chroot}/files")
def list_result_files(
    build_id: RowId, chroot: str, context: SharedContext, reader: Reader
) -> list[ResultFile]:
    """List the files below the task's result directory."""
    return _list_files(_get_result_dir(context, build_id, chroot, reader))


@router.get(
    "/builds/{build_id}/tasks/{chroot}/rpms.tar",
    response_class=Response,
    responses={200: {"content": {"application/x-tar": {}}}},
)
def get_rpm_archive(build_id: RowId, chroot: str, context: SharedContext, reader: Reader) -> Response:
    """Send the RPMs of the task's result directory as one tar archive, without their directories."""
    result_dir = _get_result_dir(context, build_id, chroot, reader)
    paths = [result_dir / file["name"] for file in _list_files(result_dir) if file["name"].endswith(".rpm")]

    async def generate_chunks() -> AsyncIterator[bytes]:
        members = ((path.name, path.open("rb", buffering=0)) for path in paths)
        # If an RPM is deleted before it is opened, the archive has no end marker.
        with reserve_chunk_size() as chunk_size, suppress(FileNotFoundError):
            async for chunk in iterate_in_threadpool(generate_archive(members, chunk_size)):
                yield chunk
                yield b""  # see streaming.py

    return StreamingResponse(generate_chunks(), media_type="application/x-tar", headers=HEADERS)


@router.get(
    "/builds/{build_id}/tasks/{chroot}/files/{name:path}",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}, "text/plain": {}}}},
)
def get_result_file(
    build_id: RowId, chroot: str, name: str, request: Request, context: SharedContext, reader: Reader
) -> Response:
    """Send a result file. NAME.log is also sent after its compression to NAME.log.gz."""
    result_dir = _get_result_dir(context, build_id, chroot, reader)
    if os.path.isdir(f"{result_dir}/{name}"):
        raise NotFound("expected the name of a file")
    return serve_path(request, result_dir, name, result_dir)


def _get_result_dir(context: Context, build_id: int, chroot: str, reader: Permissions) -> Path:
    layout = context.installation.layout
    with context.database.begin_read() as session:
        task = submission.get_task(submission.get_build(session, build_id, reader, WITHOUT_RESULTS), chroot)
        return layout.reject_symlinks(layout.get_result_dir(task))


def _list_files(result_dir: Path) -> list[ResultFile]:
    files = []
    for directory, subdirectories, names in os.walk(result_dir):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        for path in (Path(directory, name) for name in names if not name.startswith(".")):
            with suppress(FileNotFoundError):  # a log that has just been compressed
                if stat.S_ISREG((status := path.lstat()).st_mode):
                    files.append(ResultFile(name=str(path.relative_to(result_dir)), size=status.st_size))
    return sorted(files, key=lambda file: file["name"])
