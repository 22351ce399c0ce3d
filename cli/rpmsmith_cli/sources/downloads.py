"""Fetch one HTTP or FTP URL, with the user's proxies, certificates and ~/.netrc.

urllib sends a URL's escapes as they are, whereas requests would turn `%2f` into `%2F`.
"""

import netrc
import os
import re
import time
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.message import Message
from http.client import HTTPException, IncompleteRead
from importlib.metadata import version
from pathlib import Path
from ssl import SSLCertVerificationError
from typing import Any, BinaryIO
from urllib.error import HTTPError
from urllib.parse import SplitResult, quote, unquote_to_bytes, urlsplit
from urllib.request import BaseHandler, HTTPCookieProcessor, Request, build_opener

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.display import print_notice, track_progress
from rpmsmith_osutil.urls import describe_url

CHUNK_SIZE = 2**16
TIMEOUT = 60  # seconds without a byte
RETRY_DELAYS = (0.5, 2)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
DEFAULT_PORTS = {"http": 80, "https": 443}


class DownloadError(BadRequest):
    """`http_status` is None if no response arrived."""

    def __init__(self, url: str, cause: object, http_status: int | None, *, is_transient: bool) -> None:
        super().__init__(f"cannot download {describe_url(url)}: {cause}")
        self.http_status, self.is_transient = http_status, is_transient


def encode_url(url: str) -> SplitResult:
    """Percent-encode what HTTP does not allow, keep the existing escapes, and drop the fragment."""

    def encode(text: str) -> str:
        escaped = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", text)
        return quote(escaped, safe="%/?:@!$&'()*+,;=~", errors="surrogateescape")

    try:
        parts = urlsplit(url)
        _ = parts.port
        credentials, separator, address = parts.netloc.rpartition("@")
        netloc = credentials + separator + address.encode("idna").decode()
    except ValueError:  # its message may quote the password
        cause = "its host or port is invalid (a password's /, # and ? must be percent-encoded)"
        raise DownloadError(url, cause, None, is_transient=False) from None
    return SplitResult(parts.scheme, netloc, encode(parts.path), encode(parts.query), "")


def download(url: str, output: BinaryIO, conditions: Mapping[str, str]) -> Message | None:
    """Write the body to `output`, and return the headers, or None if the server responded with 304.

    `conditions` are the headers of a conditional request. Transient failures are retried.
    """
    for delay in RETRY_DELAYS:
        try:
            return _download_once(url, output, conditions)
        except DownloadError as error:
            if not error.is_transient:
                raise
            time.sleep(delay)
    return _download_once(url, output, conditions)


def _download_once(url: str, output: BinaryIO, conditions: Mapping[str, str]) -> Message | None:
    parts = encode_url(url)
    # FTP takes its credentials from the URL.
    address = parts if parts.scheme == "ftp" else parts._replace(netloc=parts.netloc.rpartition("@")[2])
    headers = {"User-Agent": f"rpmsmith/{version('rpmsmith')}", "Accept": "*/*", **conditions}
    opener = build_opener(_BasicAuthentication(parts), HTTPCookieProcessor())
    try:
        response = opener.open(Request(address.geturl(), headers=headers), timeout=TIMEOUT)
    except HTTPError as error:
        error.close()
        if error.code == 304 and conditions:
            return None
        # The reason of a rejected redirect quotes its target, which may hold a token.
        reason = re.split(r"\n| - Redirection", str(error))[0]
        raise DownloadError(url, reason, error.code, is_transient=error.code in TRANSIENT_STATUSES) from None
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", error)
        is_transient = isinstance(cause, OSError) and not isinstance(cause, SSLCertVerificationError)
        raise DownloadError(url, cause, None, is_transient=is_transient) from None
    with response:
        print_notice(f"Downloading {describe_url(url)}")
        length = response.headers.get("Content-Length", "")
        size = int(length) if length.isdecimal() else None
        output.seek(0)
        output.truncate()
        output.writelines(track_progress(_read_body(url, response, size), size, "Downloading"))
        response_headers: Message = response.headers
        return response_headers


def _read_body(url: str, response: Any, expected_size: int | None) -> Iterator[bytes]:
    size = 0
    try:
        while chunk := response.read(CHUNK_SIZE):
            size += len(chunk)
            yield chunk
        if expected_size is not None and size < expected_size:
            raise IncompleteRead(b"")
    except (OSError, HTTPException) as error:
        cause = f"the response is truncated after {size} bytes" if isinstance(error, HTTPException) else error
        raise DownloadError(url, cause, None, is_transient=True) from None


class _BasicAuthentication(BaseHandler):
    """Sends a URL's credentials only to its own origin, so that a redirect cannot disclose them."""

    def __init__(self, url: SplitResult) -> None:
        self._url = url

    def http_request(self, request: Request) -> Request:
        if credentials := self._find_credentials(urlsplit(request.full_url)):
            request.add_unredirected_header("Authorization", f"Basic {b64encode(credentials).decode()}")
        return request

    https_request = http_request

    def _find_credentials(self, target: SplitResult) -> bytes | None:
        if self._url.username is not None and _is_same_origin(self._url, target):
            return unquote_to_bytes(f"{self._url.username}:{self._url.password or ''}")
        # A `default` entry is ignored, because a spec can name any host.
        with suppress(OSError, netrc.NetrcParseError):
            entries = netrc.netrc(os.environ.get("NETRC") or Path.home() / ".netrc").hosts
            is_downgrade = (self._url.scheme, target.scheme) == ("https", "http")
            if not is_downgrade and (entry := entries.get(target.hostname or "")):
                return f"{entry[0]}:{entry[2]}".encode()
        return None


def _is_same_origin(url: SplitResult, target: SplitResult) -> bool:
    """An upgrade from HTTP to HTTPS on the default ports counts as the same origin."""
    first, second = ((each.scheme, each.port or DEFAULT_PORTS.get(each.scheme)) for each in (url, target))
    is_upgrade = (first, second) == (("http", 80), ("https", 443))
    return url.hostname == target.hostname and (first == second or is_upgrade)
