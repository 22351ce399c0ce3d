"""HTTP connections to Pulp. Only requests to its API carry credentials, and no error message does."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import requests
from requests.adapters import HTTPAdapter
from requests.auth import AuthBase, HTTPBasicAuth
from requests_toolbelt import MultipartEncoder

from rpmsmith_backend.config.settings import Pulp
from rpmsmith_backend.projects.pulp_paths import get_content_url
from rpmsmith_osutil.errors import find_root_cause
from rpmsmith_worker.results.pulp.errors import AUTHENTICATION_ERRORS, PulpUnavailable

CONNECT_TIMEOUT, READ_TIMEOUT = 10, 120
UPLOAD_READ_TIMEOUT = 3600  # Pulp hashes and stores the file before it responds
LOGIN_INTERVAL = 60  # the minimum, in seconds
POOL_SIZE = 32


class SessionAuth(AuthBase):
    def __init__(self, login: requests.Response) -> None:
        self._headers = {
            "Cookie": "; ".join(f"{cookie.name}={cookie.value}" for cookie in login.cookies),
            "X-CSRFToken": login.cookies["csrftoken"],
            "Referer": login.url,  # Django requires it over TLS
        }

    def __call__(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        request.headers.update(self._headers)
        return request


class PulpTransport:
    """Uses a login session where Pulp allows one, because it hashes a password on every request."""

    def __init__(self, config: Pulp) -> None:
        self._config = config
        self.api_root = f"/{config.api_root.strip('/')}/".replace("//", "/")
        self._prefix = f"{self.api_root}{f'{config.domain}/' if config.domain else ''}api/v3/"
        self._api, self._content = _create_session(config), _create_session(config)
        self._password_auth = None
        if config.cert:
            self._api.cert = (str(config.cert), str(config.key)) if config.key else str(config.cert)
        elif config.username:
            self._password_auth = HTTPBasicAuth(config.username.encode(), (config.password or "").encode())
        self._login_lock, self._next_login_at = threading.Lock(), 0.0
        self._session_auth: SessionAuth | None = None

    def send(self, method: str, path: str, *, file: Path | None = None, **options: Any) -> requests.Response:
        """`path` is an href or is relative to the API. With `file`, `data` holds the form's other fields."""
        if session_auth := self._log_in():
            response = self._send_once(method, path, session_auth, file, options)
            if response.status_code not in AUTHENTICATION_ERRORS:
                return response
            self._session_auth = None
        return self._send_once(method, path, self._password_auth, file, options)

    @contextmanager
    def open_content(self, path: str) -> Iterator[requests.Response]:
        """Request a distribution's file as a client does. The response's status is 200 or 404."""
        url = get_content_url(self._config, path)
        options: dict[str, Any] = {"timeout": (CONNECT_TIMEOUT, READ_TIMEOUT), "verify": self._content.verify}
        with _translate_errors("its content URL", OSError):  # which includes an unreadable certificate
            response = self._content.get(url, stream=True, headers={"Cache-Control": "no-cache"}, **options)
        with response, _translate_errors("its content URL", requests.RequestException):
            if response.status_code not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
                raise PulpUnavailable(f"its content URL responded with status {response.status_code}")
            yield response

    def _log_in(self) -> SessionAuth | None:
        with self._login_lock:
            if self._password_auth and not self._session_auth and time.monotonic() >= self._next_login_at:
                response = self._send_once("POST", "login/", self._password_auth, None, {})
                if response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR:
                    self._next_login_at = time.monotonic() + LOGIN_INTERVAL
                if response.ok and "csrftoken" in response.cookies:
                    self._session_auth = SessionAuth(response)
            return self._session_auth

    def _send_once(
        self, method: str, path: str, auth: AuthBase | None, file: Path | None, options: dict[str, Any]
    ) -> requests.Response:
        url = self._config.url.rstrip("/") + (path if path.startswith("/") else self._prefix + path)
        # `verify` is repeated, because REQUESTS_CA_BUNDLE overrides a session's value.
        options = {"timeout": (CONNECT_TIMEOUT, READ_TIMEOUT), "verify": self._api.verify, **options}
        with ExitStack() as stack:
            if file:  # requests' own encoder would read the whole file into memory
                part = (f"upload{file.suffix}", stack.enter_context(file.open("rb")))
                form = MultipartEncoder({**options.get("data", {}), "file": part})
                options |= {"data": form, "headers": {"Content-Type": form.content_type}}
                options["timeout"] = READ_TIMEOUT, UPLOAD_READ_TIMEOUT  # the first also limits each send
            with _translate_errors("its API", OSError):
                return self._api.request(method, url, auth=auth, allow_redirects=False, **options)


def _create_session(config: Pulp) -> requests.Session:
    session = requests.Session()
    session.headers["User-Agent"] = "rpmsmith"
    session.verify = str(config.ca_file) if config.ca_file else True
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=POOL_SIZE))
    return session


@contextmanager
def _translate_errors(target: str, error_class: type[OSError]) -> Iterator[None]:
    try:
        yield
    except error_class as error:
        raise PulpUnavailable(f"cannot reach {target}: {find_root_cause(error)}") from None
