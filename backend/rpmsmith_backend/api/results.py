"""The results trees over HTTP. Its files are untrusted, so the headers forbid a browser to run them."""

import os
import re
import stat
import time
from collections.abc import AsyncIterator
from email.utils import formatdate
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, RedirectResponse, StreamingResponse
from starlette.datastructures import Headers
from starlette.staticfiles import NotModifiedResponse, StaticFiles
from starlette.types import Receive, Scope, Send

from rpmsmith_backend.api import streaming
from rpmsmith_backend.api.authentication import get_secret, identify_caller
from rpmsmith_backend.api.context import SharedContext
from rpmsmith_backend.api.pages.links import get_client_url
from rpmsmith_backend.api.pages.listing import render_listing
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.layout import PUBKEY, list_subdirectories
from rpmsmith_backend.projects import key_access, private_repositories
from rpmsmith_backend.system import logfiles
from rpmsmith_osutil.urls import format_file_url

router = APIRouter()

NO_SCRIPT_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; sandbox allow-downloads",
    "X-Content-Type-Options": "nosniff",
}
HEADERS = {**NO_SCRIPT_HEADERS, "Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
TEXT_SUFFIXES = {"", ".asc", ".gpg", ".info", ".json", ".log", ".repo", ".spec", ".txt", ".xml"}
MISSING_MESSAGE = "the results tree has no such file"
MAX_REPO_FILE_SIZE = 64 * 2**10
TIMESTAMP_LAG = 0.05  # seconds by which the kernel's clock for file timestamps may be behind


@router.get("/results")
def redirect_to_results_root() -> Response:
    return RedirectResponse("./results/")


@router.api_route("/results/{name:path}", methods=["GET", "HEAD"])
def serve_results(name: str, request: Request, context: SharedContext) -> Response:
    root = context.installation.results
    return serve_path(request, root, name, root)


@router.api_route("/private/{name:path}", methods=["GET", "HEAD"])
async def serve_private_results(name: str, request: Request, context: SharedContext) -> Response:
    """Whether or not the path exists, no token or access code means 401, and another owner's token 404."""
    root, (owner, _, rest) = context.installation.private_results, name.partition("/")
    code = request.query_params.get(key_access.QUERY_PARAMETER)
    if code and key_access.is_valid_access_code(context.installation.layout, name, code):
        return await run_in_threadpool(serve_path, request, root, name, root / owner)
    if (secret := get_secret(request) or "").startswith(private_repositories.PASSWORD_PREFIX):
        scopes = await context.read(lambda session: private_repositories.verify_password(session, secret))
        directory = f"{owner}/{rest.partition('/')[0]}"
        if directory.partition(":")[0] in scopes:
            return await run_in_threadpool(serve_path, request, root, name, root / directory)
    elif (caller := await identify_caller(request)).has_owner(owner):
        return await run_in_threadpool(serve_path, request, root, name, root / owner)
    elif not name:
        return render_listing(request, root, filter(caller.has_owner, list_subdirectories(root)))
    raise NotFound(MISSING_MESSAGE)


def serve_path(request: Request, tree: Path, name: str, root: Path) -> Response:
    """Serve the file `name` of `tree`, unless its real path is outside `root`."""
    path = tree.joinpath(*name.split("/"))
    is_hidden = "\0" in name or any(part.startswith(".") for part in name.split("/"))
    try:
        if (
            is_hidden
            or not _is_below(path, root)
            or (name.endswith(".log") and not _is_below(f"{path}.gz", root))
        ):
            raise FileNotFoundError
        if name.endswith(".repo") and path.is_file() and (response := _rewrite_repo_file(request, path)):
            return response
        if not path.is_dir():
            return (
                _create_log_response(path, request)
                if name.endswith((".log", ".log.gz"))
                else _OpenFileResponse(path)
            )
        if name and not name.endswith("/"):
            return RedirectResponse(f"./{quote(path.name)}/")
        return render_listing(request, path, os.listdir(path))
    except OSError:
        raise NotFound(MISSING_MESSAGE) from None


def _is_below(path: Path | str, root: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(root.resolve())


def _rewrite_repo_file(request: Request, path: Path) -> Response | None:
    """Without `results_url` a .repo file has `file:` URLs, which are useless to an HTTP client."""
    installation: Installation = request.app.state.context.installation
    tree = installation.layout.get_root(installation.layout.is_private_path(path))
    if not installation.get_url(path).startswith("file:") or path.stat().st_size > MAX_REPO_FILE_SIZE:
        return None
    file_url, client_url = f"{format_file_url(tree)}/", f"{get_client_url(request, installation, tree)}/"
    text = re.sub(
        f"(?i:file){re.escape(file_url[4:])}", lambda _: client_url, path.read_text(errors="replace")
    )
    pubkey_file = tree.joinpath(*installation.layout.get_relative_path(path).parts[:2], PUBKEY)
    key_url = get_client_url(request, installation, pubkey_file)
    query = key_access.create_access_query(installation.layout, pubkey_file)
    return Response(
        text.replace(f"={key_url}\n", f"={key_url}{query}\n"), media_type="text/plain", headers=HEADERS
    )


def _create_log_response(path: Path, request: Request) -> Response:
    """Serve `NAME.log` also after its compression to `NAME.log.gz`. A browser displays both as text."""
    has_range = "range" in request.headers
    accepts_gzip = "gzip" in request.headers.get("accept-encoding", "") and not has_range
    if path.suffix == ".gz":
        return _OpenFileResponse(path, gzipped=accepts_gzip)
    if path.exists():
        if has_range:
            return _OpenFileResponse(path)
    elif accepts_gzip:
        return _OpenFileResponse(Path(f"{path}.gz"), gzipped=True)
    # No Content-Length, since the file may be growing.
    if file := logfiles.open_log_at(path, 0):
        return StreamingResponse(_read_and_close(file), media_type="text/plain", headers=HEADERS)
    raise FileNotFoundError


class _OpenFileResponse(FileResponse):
    """Opens the file immediately, so the response is complete even if the file is replaced or removed."""

    def __init__(self, path: Path, *, gzipped: bool = False) -> None:
        opened_at = time.time()
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        if not stat.S_ISREG((status := os.fstat(self._descriptor)).st_mode):
            os.close(self._descriptor)
            raise FileNotFoundError
        # The ctime, because a re-signed RPM has the same size, and a replacement may have any mtime.
        modified_at = sent_modified_at = int(status.st_ctime)
        # Metadata may be replaced twice within a second, so a date in the current second must never match.
        if path.suffix != ".rpm" and opened_at - TIMESTAMP_LAG < modified_at + 1:
            sent_modified_at -= 1
        etag = f'"{status.st_ino:x}-{status.st_ctime_ns:x}-{status.st_size:x}{"-gzip" * gzipped}"'
        self._validators = Headers({"ETag": etag, "Last-Modified": formatdate(modified_at, usegmt=True)})
        headers = HEADERS | {"ETag": etag, "Last-Modified": formatdate(sent_modified_at, usegmt=True)}
        super().__init__(
            f"/proc/self/fd/{self._descriptor}",
            media_type="text/plain"
            if gzipped or path.suffix in TEXT_SUFFIXES
            else "application/octet-stream",
            headers=headers | ({"Content-Encoding": "gzip"} if gzipped else {}),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if StaticFiles().is_not_modified(self._validators, Headers(scope=scope)):
                await NotModifiedResponse(self.headers)(scope, receive, send)
                return
            with streaming.reserve_chunk_size() as self.chunk_size:
                await super().__call__(scope, receive, partial(streaming.send_and_drain, send))
        finally:
            os.close(self._descriptor)


async def _read_and_close(file: BufferedIOBase) -> AsyncIterator[bytes]:
    with file:
        async for chunk in streaming.read_chunks(file):
            yield chunk
