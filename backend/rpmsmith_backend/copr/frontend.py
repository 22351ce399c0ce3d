"""An HTTP client for a Copr frontend."""

import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rpmsmith_backend.config.settings import Copr
from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_osutil.errors import DependencyUnavailable, describe_root_cause

if TYPE_CHECKING:
    import requests  # takes 5 MB in each process, so it is imported by the first request

API_VERSION, VERSION_HEADER = 9, "Copr-FE-BE-API-Version"
TIMEOUT = 120  # listing the queue is expensive, and an update may wait for a third party
MAX_RESPONSE_SIZE = 2**30
MAX_TRIES = 9  # of a request that fails while the frontend is healthy; the delay doubles each time


class FrontendError(RpmsmithError):
    """There is no usable response. The request may have taken effect, and even a 500 may be permanent."""


class RequestRejectedError(FrontendError):
    """The frontend itself responded with a permanent 4xx status."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class FrontendClient:
    def __init__(self, config: Copr) -> None:
        self.url = config.frontend_url.rstrip("/")
        self._credentials = (b"user", config.password.encode())

    def get(self, path: str) -> Any:
        """`path` is relative to /backend/."""
        return self._call_api("GET", path)

    def get_list(self, path: str) -> list[Any]:
        if not isinstance(value := self.get(path), list):
            raise FrontendError(f"the frontend's {path} is not a list")
        return value

    def post(self, path: str, body: object) -> Any:
        # After a redirect, the request would be a GET without its body.
        return self._call_api("POST", path, json=body, auth=self._credentials, allow_redirects=False)

    def download(self, path: str) -> bytes:
        """`path` is that of a public URL, and begins with a slash."""
        return self._send_request("GET", self.url + path, is_public=True)[0]

    def is_healthy(self) -> bool:
        """Distinguish an outage or a wrong password from a request that the frontend cannot process."""
        try:
            self.post("update", {"builds": []})
        except FrontendError:
            return False
        return True

    @contextmanager
    def detect_outage(self) -> Iterator[None]:
        """Turn the failure of a request in the block into DependencyUnavailable, if all requests fail."""
        try:
            yield
        except FrontendError as error:
            if isinstance(error, RequestRejectedError) or self.is_healthy():
                raise
            raise DependencyUnavailable(f"the frontend is unavailable: {error}") from None

    def _call_api(self, method: str, path: str, **options: Any) -> Any:
        url = f"{self.url}/backend/{path}/"
        content, version = self._send_request(method, url, **options)
        if not version.isdecimal() or int(version) < API_VERSION:
            raise FrontendError(f"{self.url} does not speak version {API_VERSION} of Copr's backend API")
        try:
            return json.loads(content)
        except ValueError:
            raise FrontendError(f"{url} responded with invalid JSON") from None

    def _send_request(
        self, method: str, url: str, *, is_public: bool = False, **options: Any
    ) -> tuple[bytes, str]:
        """Return the response's content and API version."""
        import requests
        import urllib3

        verify = ssl.get_default_verify_paths().cafile or True  # the system's CA certificates
        try:
            with requests.request(
                method, url, timeout=TIMEOUT, verify=verify, stream=True, **options
            ) as response:
                if response.status_code >= 300:
                    raise _create_status_error(url, response, is_public)
                content = response.raw.read(MAX_RESPONSE_SIZE, decode_content=True)
                if response.raw.read(1, decode_content=True):
                    raise FrontendError(f"the response of {url} is larger than {MAX_RESPONSE_SIZE} bytes")
                return content, response.headers.get(VERSION_HEADER, "")
        except urllib3.exceptions.HTTPError as error:
            raise FrontendError(f"the response of {url} is truncated: {type(error).__name__}") from None
        except requests.RequestException as error:
            raise FrontendError(f"cannot reach {self.url}: {describe_root_cause(error)}") from None


def _create_status_error(url: str, response: requests.Response, is_public: bool) -> FrontendError:
    status = response.status_code
    message = f"{url} responded {status} {response.reason}"
    if status == 401:
        return FrontendError(f"{message}: check copr.password")
    if response.is_redirect or response.history:
        message += (
            f" with a redirect to {response.headers.get('Location', response.url)}: check copr.frontend_url"
        )
    # Without the header, the response is a proxy's, such as a maintenance page.
    if (is_public or VERSION_HEADER in response.headers) and 400 <= status < 500 and status not in (408, 429):
        return RequestRejectedError(message, status)
    return FrontendError(message)
