"""HTTP transport to the daemon: connecting, retrying, and converting error responses to exceptions."""

import base64
import http.client
import json
import re
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote_to_bytes, urlencode, urlsplit

from rpmsmith_backend import errors
from rpmsmith_osutil.files import shorten_socket_path
from rpmsmith_osutil.urls import remove_credentials

if TYPE_CHECKING:
    from websockets.sync.client import ClientConnection

CONNECTION_ERRORS = (OSError, http.client.HTTPException)
SCHEMES: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
ERRORS_BY_STATUS = {
    error_class.status: error_class
    for error_class in errors.BadRequest.__subclasses__()
    if error_class.status != 400
}


class Transport:
    def __init__(
        self,
        address: str | Path,
        token: str | None,
        retry_timeout: float,
        on_connect_error: Callable[[], None],
    ) -> None:
        if token and not re.fullmatch("[!-~]+", token):
            raise errors.BadRequest(
                "a token is one word of ASCII, but this one has whitespace or other characters"
            )
        self.address = address if isinstance(address, Path) else remove_credentials(address)
        self.retry_timeout, self._on_connect_error = retry_timeout, on_connect_error
        self._prefix = "" if isinstance(address, Path) else _parse_path_prefix(address)
        self._credential_headers = _create_credential_headers(address, token)
        self._has_connected = False
        self.retries_outages = True  # whether a 503 response is retried, as a failed connection is

    def open(
        self,
        method: str,
        path: str,
        query: Mapping[str, object],
        content: Iterable[bytes] | bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> http.client.HTTPResponse:
        """Send a request and return the response. `timeout` is the socket's idle timeout in seconds."""
        headers = {**(headers or {}), **self._credential_headers, "Connection": "close"}
        parameters = {name: value for name, value in query.items() if value is not None}
        query_string = urlencode(parameters, doseq=True, errors="replace")
        target = f"{self._prefix}/api/v1{quote(path, errors='replace')}?{query_string}"
        is_idempotent = method == "GET" or "Idempotency-Key" in headers
        deadline = None
        while True:
            connection = self._connect(deadline or time.monotonic() + self.retry_timeout)
            try:
                connection.sock.settimeout(timeout)
                # The daemon may reject an upload before it is complete; the response has the reason.
                with suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, target, content, headers)
                response = connection.getresponse()
                if response.status < 300 and response.headers.get_content_type() != "text/html":
                    return response
                request_error = self._create_error(response)
                is_idempotent &= self.retries_outages
            except CONNECTION_ERRORS as error:
                request_error = errors.Unavailable(f"the connection to the daemon failed: {error}")
            connection.close()
            deadline = deadline or time.monotonic() + self.retry_timeout  # counted from the first failure
            if (
                not isinstance(request_error, errors.Unavailable)
                or not is_idempotent
                or time.monotonic() > deadline
            ):
                raise request_error
            time.sleep(0.3)

    @contextmanager
    def open_websocket(self, path: str) -> Iterator[ClientConnection]:
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        host = "localhost" if isinstance(self.address, Path) else urlsplit(self.address).netloc
        sock = self._connect(time.monotonic()).sock  # it already has TLS, if the URL is https
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(
                    connect(
                        f"ws://{host}{self._prefix}/api/v1{path}",
                        sock=sock,
                        additional_headers=self._credential_headers,
                        ping_timeout=None,  # the daemon answers late while the builder reads no input
                        close_timeout=1,
                    )
                )
            except (WebSocketException, OSError) as error:
                raise errors.Unavailable(
                    f"cannot open a WebSocket to {self.address} ({error}); a proxy must pass Upgrade"
                ) from None
            yield connection

    def _connect(self, deadline: float) -> http.client.HTTPConnection:
        while True:
            try:
                connection = _open_connection(self.address)
            except OSError as error:
                is_wrong_url = isinstance(self.address, str) and not self._has_connected
                if is_wrong_url or isinstance(error, PermissionError) or time.monotonic() > deadline:
                    raise errors.Unavailable(f"cannot reach the daemon at {self.address}: {error}") from None
                self._on_connect_error()
                time.sleep(0.2 if self._has_connected else 0.02)
            else:
                self._has_connected = True
                return connection

    def _create_error(self, response: http.client.HTTPResponse) -> errors.RpmsmithError:
        if response.status < 400:
            location = response.getheader("Location")
            return errors.BadRequest(
                f"{self.address} redirects to {location}"
                if location
                else f"{self.address} is not rpmsmith's API"
            )
        text = f"the server responded with {response.status} {response.reason}"
        # A proxy's error body is not JSON.
        with closing(response), suppress(ValueError, LookupError, TypeError):
            text = json.loads(response.read(2**20))["error"]
        if response.status < 500:
            return ERRORS_BY_STATUS.get(response.status, errors.BadRequest)(text)
        return errors.Unavailable(text) if response.status > 501 else errors.RpmsmithError(text)


def _open_connection(address: str | Path) -> http.client.HTTPConnection:
    if isinstance(address, Path):
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as unix_socket, shorten_socket_path(address) as path:
            unix_socket.connect(path)
            connection.sock = unix_socket.dup()
        return connection
    url = urlsplit(address)
    connection = SCHEMES[url.scheme](url.netloc, timeout=30)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return connection


def _create_credential_headers(address: str | Path, token: str | None) -> dict[str, str]:
    """A URL's user and password take the Authorization header, so the token then has a header of its own."""
    if isinstance(address, Path) or (url := urlsplit(address)).username is None:
        return {"Authorization": f"Bearer {token}"} if token else {}
    credentials = base64.b64encode(unquote_to_bytes(f"{url.username}:{url.password or ''}")).decode()
    return {"Authorization": f"Basic {credentials}", **({"X-Rpmsmith-Token": token} if token else {})}


def _parse_path_prefix(address: str) -> str:
    with suppress(ValueError):
        url = urlsplit(address)
        # An "@" after the host means that an unescaped "/", "?" or "#" has cut a password short.
        is_valid = url.scheme in SCHEMES and address.count("@") == url.netloc.count("@")
        if is_valid and url.hostname and url.port != 0 and re.fullmatch("[!-~]+", address):
            return url.path.rstrip("/")
    hint = "; percent-encode the special characters of its user and password" * ("@" in address)
    raise errors.BadRequest(f"{remove_credentials(address)!r} is not an http or https URL{hint}")
