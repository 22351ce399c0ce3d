"""The errors of Pulp's requests, and when a repeated failure becomes final."""

import threading
import time
from collections.abc import Hashable
from http import HTTPStatus

from rpmsmith_createrepo.errors import RepoError
from rpmsmith_osutil.errors import DependencyUnavailable

MAX_RETRY_INTERVAL = 600  # seconds; a failure that follows a longer interval is a first failure
AUTHENTICATION_ERRORS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class PulpError(RepoError):
    """Pulp has rejected the request, or has failed it for `pulp.error_timeout` seconds."""


class PulpUnavailable(DependencyUnavailable):
    def __init__(self, cause: str) -> None:
        super().__init__(f"Pulp is unavailable: {cause}")


class RequestFailed(DependencyUnavailable):
    """Pulp reports that it is healthy, so the request itself may be the cause."""


class FailureTimer:
    """Measures for how long each request has been failing."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._periods: dict[Hashable, tuple[float, float]] = {}  # the first and the last failure

    def record_failure(self, request_key: Hashable) -> float:
        """Return the seconds since the first of the request's consecutive failures."""
        now = time.monotonic()
        with self._lock:
            self._periods = {
                key: period for key, period in self._periods.items() if now - period[1] < MAX_RETRY_INTERVAL
            }
            first_failed_at, _ = self._periods.get(request_key, (now, now))
            self._periods[request_key] = first_failed_at, now
        return now - first_failed_at

    def record_success(self, request_key: Hashable) -> None:
        with self._lock:
            self._periods.pop(request_key, None)
