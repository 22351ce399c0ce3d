"""A distribution's mirror on loopback, with metalinks, mirror lists and fault injection.

with Mirror(get_distribution().directory) as mirror:
    repository = f"metalink={mirror.metalink_url(REPOSITORY_PATH)}"
    mirror.set_fault("*/gcc-*.rpm", Truncate(), count=1)
"""

import hashlib
import platform
import re
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import formatdate
from fnmatch import fnmatchcase
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Self
from urllib.parse import unquote, urlsplit
from xml.sax.saxutils import escape

ARCH = platform.machine()


@dataclass(frozen=True)
class Status:
    code: int


@dataclass(frozen=True)
class Truncate:
    """Announce the full Content-Length, send half of the body and close the connection."""


@dataclass(frozen=True)
class Corrupt:
    """Invert the byte in the middle of the body."""


@dataclass(frozen=True)
class Stall:
    """Send half of the body, or no response at all if `before_headers`, until the mirror stops."""

    before_headers: bool = False


@dataclass(frozen=True)
class Trickle:
    """Send `chunk_size` bytes every `interval` seconds."""

    chunk_size: int = 1
    interval: float = 0.1


@dataclass(frozen=True)
class Redirect:
    """Respond with 302 to the same path below `base_url`."""

    base_url: str


@dataclass(frozen=True)
class Hold:
    """Set `requested` on the first request, and delay each response until `release` is called."""

    requested: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)

    def release(self) -> None:
        self.released.set()


type Fault = Status | Truncate | Corrupt | Stall | Trickle | Redirect | Hold


class Mirror:
    """Serves `directory` over HTTP/1.1, following symbolic links.

    As a forward proxy it serves the path of an absolute URI, whatever the host. It never opens a connection.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = Path(directory)
        self.requests: list[str] = []
        """The path of each request, decoded and without its query."""
        self.proxy_requests: list[str] = []
        """The target of each request that had an absolute URI."""
        self.connections: list[socket.socket] = []
        """Every accepted connection, open or closed."""
        self.stopped = threading.Event()
        self._lock = threading.Lock()
        self._faults: dict[str, tuple[Fault, int | None]] = {}
        self._documents: dict[str, Callable[[], str]] = {}
        self._server = _MirrorServer(self)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Close the port and every connection. Repeated calls have no effect."""
        self.stopped.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def set_fault[F: Fault](self, path_glob: str, fault: F, *, count: int | None = None) -> F:
        """Apply `fault` to the next `count` matching requests, or to all. `*` also matches `/`."""
        with self._lock:
            self._faults[path_glob] = fault, count
        return fault

    def clear_faults(self) -> None:
        """Responses in progress keep their fault."""
        with self._lock:
            self._faults.clear()

    def list_requests(self, path_glob: str) -> list[str]:
        return [path for path in self.requests if fnmatchcase(path, path_glob)]

    def get_metalink_url(self, repo_path: str, mirrors: Sequence[str] = (), *, name: str = "") -> str:
        """Register a MirrorManager metalink, and return its URL, `/metalink?repo={name}&arch={ARCH}`.

        `mirrors` are base URLs, most preferred first; the default is this mirror. The metalink describes
        the current repomd.xml of `repo_path`, and lists the versions that it described before as alternates.
        """
        versions: list[bytes] = []

        def render_document() -> str:
            repomd = (self.directory / repo_path / "repodata/repomd.xml").read_bytes()
            versions[:] = [repomd, *(version for version in versions if version != repomd)]
            return _render_metalink(versions, [f"{url}/{repo_path}" for url in mirrors or [self.url]])

        target = f"/metalink?repo={name or f'repo-{len(self._documents)}'}&arch={ARCH}"
        self._documents[target] = render_document
        return self.url + target

    def get_mirrorlist_url(self, repo_path: str, mirrors: Sequence[str] = (), *, name: str = "") -> str:
        """Register a mirror list, and return its URL, `/mirrorlist/1/{name}`.

        As in AlmaLinux's lists, the client must substitute `$basearch` in each line.
        """
        path_template = repo_path.replace(ARCH, "$basearch")
        target = f"/mirrorlist/1/{name or f'repo-{len(self._documents)}'}"
        self._documents[target] = lambda: "\n".join(
            f"{url}/{path_template}/" for url in mirrors or [self.url]
        )
        return self.url + target

    def record_request(self, path: str) -> Fault | None:
        """Append `path` to `requests`, and consume one use of the first fault that matches it."""
        with self._lock:
            self.requests.append(path)
            for path_glob, (fault, count) in self._faults.items():
                if count != 0 and fnmatchcase(path, path_glob):
                    self._faults[path_glob] = fault, count and count - 1
                    return fault
        return None

    def read_body(self, path: str, query: str) -> bytes | None:
        with suppress(OSError):
            if render_document := self._documents.get(f"{path}?{query}" if query else path):
                with self._lock:
                    return render_document().encode()
            if ".." not in path.split("/"):
                return (self.directory / path.lstrip("/")).read_bytes()
        return None


class _MirrorServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, mirror: Mirror) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.mirror = mirror


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _MirrorServer

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        self.server.mirror.connections.append(self.connection)
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        mirror, target = self.server.mirror, urlsplit(self.path)
        if target.scheme:
            mirror.proxy_requests.append(self.path)
        path = unquote(target.path)
        match fault := mirror.record_request(path):
            case Status(code):
                self._send_headers(code, 0)
                return
            case Redirect(base_url):
                self._send_headers(302, 0, base_url + target._replace(scheme="", netloc="").geturl())
                return
            case Stall(before_headers=True):
                mirror.stopped.wait()
                self.close_connection = True
                return
            case Hold(requested, released):
                requested.set()
                while not released.wait(0.05) and not mirror.stopped.is_set():
                    pass
        body = mirror.read_body(path, target.query)
        self._send_headers(404 if body is None else 200, len(body or b""))
        if body:
            self._send_body(body, fault)

    def _send_headers(self, status: int, content_length: int, location: str | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(content_length))
        if location:
            self.send_header("Location", location)
        self.end_headers()

    def _send_body(self, body: bytes, fault: Fault | None) -> None:
        middle, stopped = len(body) // 2, self.server.mirror.stopped
        match fault:
            case Truncate() | Stall():
                self.wfile.write(body[:middle])
                if isinstance(fault, Stall):
                    stopped.wait()
                self.close_connection = True
            case Corrupt():
                self.wfile.write(body[:middle] + bytes([body[middle] ^ 0xFF]) + body[middle + 1 :])
            case Trickle(chunk_size, interval):
                for offset in range(0, len(body), chunk_size):
                    self.wfile.write(body[offset : offset + chunk_size])
                    if stopped.wait(interval):
                        break
            case _:
                self.wfile.write(body)


def _render_metalink(repomd_versions: list[bytes], repository_urls: list[str]) -> str:
    current, *previous = map(_render_repomd_properties, repomd_versions)
    alternates = "".join(f"<mm0:alternate>\n{properties}</mm0:alternate>\n" for properties in previous)
    resources = "".join(
        f'<url protocol="{scheme}" type="{scheme}" location="US" preference="{100 - index}">'
        f"{escape(url._replace(scheme=scheme).geturl())}/repodata/repomd.xml</url>\n"
        for index, url in enumerate(map(urlsplit, repository_urls))
        for scheme in ("rsync", url.scheme)
    )
    if alternates:
        current += f"<mm0:alternates>\n{alternates}</mm0:alternates>\n"
    return f"""\
<?xml version="1.0" encoding="utf-8"?>
<metalink version="3.0" xmlns="http://www.metalinker.org/" type="dynamic" pubdate="{formatdate(usegmt=True)}"
 generator="mirrormanager" xmlns:mm0="http://fedorahosted.org/mirrormanager">
<files>
<file name="repomd.xml">
{current}<resources maxconnections="1">
{resources}</resources>
</file>
</files>
</metalink>
"""


def _render_repomd_properties(repomd: bytes) -> str:
    timestamp = max(map(int, re.findall(rb"<timestamp>(\d+)", repomd)), default=0)
    hashes = "".join(
        f'<hash type="{algorithm}">{hashlib.new(algorithm, repomd).hexdigest()}</hash>\n'
        for algorithm in ("md5", "sha1", "sha256", "sha512")
    )
    return (
        f"<mm0:timestamp>{timestamp}</mm0:timestamp>\n<size>{len(repomd)}</size>\n"
        f"<verification>\n{hashes}</verification>\n"
    )
