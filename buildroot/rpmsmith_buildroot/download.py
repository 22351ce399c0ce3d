"""Downloads from a repository's mirrors, with failover. Proxies are those of the environment."""

import hashlib
import io
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from http.cookiejar import DefaultCookiePolicy
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import url2pathname

from rpmsmith_buildroot.definition import Repository
from rpmsmith_buildroot.errors import OutdatedMetadataError, RepositoryError
from rpmsmith_buildroot.session import Session
from rpmsmith_osutil.errors import describe_root_cause, find_root_cause
from rpmsmith_osutil.files import write_atomically
from rpmsmith_osutil.urls import redact_url

if TYPE_CHECKING:
    import requests  # takes 5 MB in each process, so it is imported by the first download

CHUNK_SIZE = 2**20
MAX_DOCUMENT_SIZE = 4 * 2**20  # of repomd.xml, a metalink or a mirror list
MAX_FILE_SIZE = 16 * 2**30
MAX_MIRROR_COUNT, MAX_REDIRECT_COUNT = 12, 10
MIN_BYTES_PER_SECOND = 1000
RETRY_DELAYS = (0.2, 1)  # seconds before each further pass over the mirrors that failed transiently
PROGRESS_INTERVAL = 2
HEADERS = {"User-Agent": "rpmsmith", "Accept-Encoding": "identity"}


class RemoteFile(NamedTuple):
    href: str
    checksum_type: str
    checksum: str
    size: int  # 0: unknown


class MirrorError(Exception):
    """One mirror has failed. Another may have the file."""


class TransientMirrorError(MirrorError):
    """The same mirror may succeed in the next pass."""


class ContentMismatchError(MirrorError):
    """The mirror responds, but does not have the expected content."""


class Progress:
    """Reports the bytes received, at most every PROGRESS_INTERVAL seconds."""

    def __init__(self, session: Session, subject: str, total_size: int, *, is_silent: bool = False) -> None:
        self._report = (lambda _: None) if is_silent else session.report
        self._subject, self._total_size = subject, total_size
        self._received_size, self._reported_at = 0, time.monotonic()
        self._report(f"Downloading {subject}" + f" ({_format_size(total_size)})" * bool(total_size))

    def add_bytes(self, size: int) -> None:
        self._received_size += size
        if time.monotonic() - self._reported_at > PROGRESS_INTERVAL:
            self._reported_at = time.monotonic()
            total = f" of {_format_size(self._total_size)}" * bool(self._total_size)
            self._report(f"Downloading {self._subject}: {_format_size(self._received_size)}{total}")


class Downloader:
    """Threads may share one. A mirror that fails moves to the end of `mirrors`."""

    def __init__(self, session: Session, repository: Repository, mirrors: Sequence[str]) -> None:
        self.mirrors = list(mirrors[:MAX_MIRROR_COUNT])
        self._session, self._repository = session, repository

    def read_document[T](self, href: str, parse: Callable[[bytes], T]) -> T:
        """Return `parse` of a small file. `parse` raises MirrorError to have the next mirror tried."""

        def read(url: str) -> T:
            buffer = io.BytesIO()
            for chunk in self._stream(url, MAX_DOCUMENT_SIZE):
                buffer.write(chunk)
            return parse(buffer.getvalue())

        return self._try_mirrors(href, read)

    def download(self, file: RemoteFile, target: Path, progress: Progress) -> None:
        """Create `target`, which appears only if it has the checksum of `file`."""

        def write(output: BinaryIO, url: str) -> None:
            output.seek(0)
            output.truncate()
            digest = hashlib.new(file.checksum_type)
            try:
                for chunk in self._stream(url, file.size or MAX_FILE_SIZE):
                    digest.update(chunk)
                    progress.add_bytes(output.write(chunk))
                if output.tell() < file.size:
                    raise ContentMismatchError(f"truncated at {output.tell()} of {file.size} bytes")
                if digest.hexdigest() != file.checksum:
                    raise ContentMismatchError(f"its {file.checksum_type} checksum is not {file.checksum}")
            except MirrorError:
                progress.add_bytes(-output.tell())
                raise

        if file.checksum_type not in hashlib.algorithms_guaranteed:
            raise RepositoryError(self._repository, f"{file.href} has checksum type {file.checksum_type!r}")
        with write_atomically(target) as output:
            self._try_mirrors(file.href, partial(write, output))

    def _try_mirrors[T](self, href: str, attempt: Callable[[str], T]) -> T:
        errors: dict[str, MirrorError] = {}
        for delay in (0, *RETRY_DELAYS):
            mirrors = [
                mirror
                for mirror in self.mirrors
                if mirror not in errors or isinstance(errors[mirror], TransientMirrorError)
            ]
            self._session.sleep(delay if mirrors else 0)
            for index, mirror in enumerate(mirrors):
                try:
                    return attempt(join_url(mirror, href))
                except MirrorError as error:
                    errors[mirror] = error
                    if len(self.mirrors) > 1 and self.mirrors[-1] != mirror:
                        self.mirrors = sorted(self.mirrors, key=mirror.__eq__)
                        if index + 1 < len(mirrors):
                            self._session.report(f"Mirror {redact_url(mirror)} failed for {href}: {error}")
        causes = "; ".join(f"{redact_url(mirror)}: {error}" for mirror, error in list(errors.items())[:4])
        is_outdated = any(isinstance(error, ContentMismatchError) for error in errors.values())
        error_class = OutdatedMetadataError if is_outdated else RepositoryError
        raise error_class(self._repository, f"cannot download {href or self._repository.kind} ({causes})")

    def _stream(self, url: str, size_limit: int) -> Iterator[bytes]:
        size = window_size = 0
        window_start, timeout = time.monotonic(), self._session.download_timeout
        for chunk in self._open(url):
            self._session.check_canceled()
            size, window_size = size + len(chunk), window_size + len(chunk)
            if size > size_limit:
                raise ContentMismatchError(f"it is larger than {size_limit} bytes")
            if (elapsed := time.monotonic() - window_start) > timeout:
                if window_size < MIN_BYTES_PER_SECOND * elapsed:
                    raise MirrorError(f"slower than {MIN_BYTES_PER_SECOND} bytes/s for {timeout:g} s")
                window_start, window_size = time.monotonic(), 0
            yield chunk

    def _open(self, url: str) -> Iterator[bytes]:
        import requests
        import urllib3

        # Nothing that a server sends may name a local file.
        is_local = url.startswith("file:") and self._repository.url.startswith("file:")
        try:
            if is_local:
                self._check_allowed(url)
                with open(url2pathname(url, require_scheme=True), "rb") as file:
                    yield from iter(partial(file.read, CHUNK_SIZE), b"")
            else:
                with self._send_request(url) as response:
                    yield from iter(partial(response.raw.read1, CHUNK_SIZE), b"")
        except FileNotFoundError as error:
            raise ContentMismatchError(error.strerror) from None
        except requests.Timeout, urllib3.exceptions.ReadTimeoutError:
            raise MirrorError(f"no data for {self._session.download_timeout:g} s") from None
        except ValueError:
            raise MirrorError("not a valid http or https URL") from None
        except (OSError, urllib3.exceptions.HTTPError) as error:
            raise (MirrorError if is_local else TransientMirrorError)(_describe_cause(error)) from None

    def _send_request(self, url: str) -> requests.Response:
        import requests

        for _ in range(MAX_REDIRECT_COUNT):
            self._check_allowed(url)
            credentials = requests.utils.get_auth_from_url(url)
            response = _get_http_session().get(
                url,
                headers=HEADERS,
                auth=credentials if any(credentials) else lambda request: request,  # never ~/.netrc
                timeout=self._session.download_timeout,
                verify=ssl.get_default_verify_paths().cafile or True,
                allow_redirects=False,
                stream=True,
            )
            if response.status_code == 200:
                return response
            response.close()
            if not response.is_redirect:
                status = response.status_code
                if status in (404, 410):
                    raise ContentMismatchError(f"HTTP {status}")
                raise (TransientMirrorError if status >= 500 or status == 429 else MirrorError)(
                    f"HTTP {status}"
                )
            url = urljoin(url, response.headers["Location"])
        raise MirrorError(f"more than {MAX_REDIRECT_COUNT} redirects")

    def _check_allowed(self, url: str) -> None:
        if self._repository.is_url_allowed and not self._repository.is_url_allowed(url):
            raise MirrorError(f"{redact_url(url)} is not an allowed URL")


def join_url(base_url: str, href: str) -> str:
    """Resolve `href` below `base_url`, keeping its host and its query. S3 takes a literal + for a space."""
    if not href:
        return base_url
    parts = urlsplit(base_url)
    path = urljoin(f"/{parts.path.strip('/')}/".replace("//", "/"), f"./{quote(href)}")
    return parts._replace(path=path).geturl()


@cache
def _get_http_session() -> requests.Session:
    """One pool of connections for the process. It stores no cookies, since builds share it."""
    import requests

    session = requests.Session()
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))
    return session


def _format_size(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.0f} KiB"


def _describe_cause(error: BaseException) -> str:
    import requests
    import urllib3

    if isinstance(cause := find_root_cause(error), urllib3.exceptions.IncompleteRead):
        return f"truncated, {cause.expected} bytes before its end"
    return "proxy: " * isinstance(error, requests.exceptions.ProxyError) + describe_root_cause(error)
