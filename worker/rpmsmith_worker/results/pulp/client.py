"""Pulp's REST API: requests, pages and tasks, and which failures are final."""

import json
import time
from collections.abc import Hashable, Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

from rpmsmith_backend.config.settings import Pulp
from rpmsmith_worker.results.pulp.errors import (
    AUTHENTICATION_ERRORS,
    FailureTimer,
    PulpError,
    PulpUnavailable,
    RequestFailed,
)

type PulpObject = dict[str, Any]

PAGE_SIZE = 1000
MAX_DETAIL_LENGTH = 300
MIN_POLL_INTERVAL, MAX_POLL_INTERVAL = 0.05, 2
HEALTH_CHECK_INTERVAL = 5
TASK_TIMEOUT = 3600  # seconds for which a task may run, after which it is canceled and submitted again
UNFINISHED_STATES = ("waiting", "running", "canceling")
REJECTIONS = (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_ACCEPTABLE, HTTPStatus.CONTENT_TOO_LARGE)
AMBIGUOUS_ERRORS = (HTTPStatus.NOT_FOUND, HTTPStatus.INTERNAL_SERVER_ERROR)


class PulpClient:
    def __init__(self, config: Pulp) -> None:
        from rpmsmith_worker.results.pulp.transport import PulpTransport  # requests takes 5 MB in each worker

        self.config, self.transport, self._failures = config, PulpTransport(config), FailureTimer()
        self._has_health_problem = False

    def call(self, method: str, path: str, goal: str, **options: Any) -> PulpObject:
        """Return the response's JSON. `goal` completes the error message "Pulp failed to ..."."""
        response, key = self.transport.send(method, path, **options), _get_request_key(path, options)
        status = response.status_code
        if status in (HTTPStatus.OK, HTTPStatus.CREATED, HTTPStatus.ACCEPTED):
            with suppress(ValueError):  # such as a proxy's maintenance page
                if isinstance(body := response.json(), dict):
                    self._failures.record_success(key)
                    return body
        if status in AUTHENTICATION_ERRORS:
            raise PulpUnavailable(f"it denies the configured credentials the permission to {goal} ({status})")
        is_json = response.headers.get("Content-Type", "").startswith("application/json")
        detail = f"status {status}" + f", {response.text[:MAX_DETAIL_LENGTH]}" * is_json
        # A killed worker's request may have created the object since it was last looked up.
        if status in AMBIGUOUS_ERRORS or (status in REJECTIONS and "must be unique" in detail):
            self.raise_failure(key, goal, detail)
        if status in REJECTIONS:
            raise PulpError(f"Pulp refused to {goal}: {detail}")
        raise PulpUnavailable(f"its API gave an unexpected response with {detail}")

    def get_object(self, href: str, **query: object) -> PulpObject:
        return self.call("GET", href, "show an object", params=query)

    def list_objects(self, path: str, **query: object) -> Iterator[PulpObject]:
        offset, query = 0, {"ordering": "pk", "limit": PAGE_SIZE, **query}
        while True:
            page = self.call("GET", path, f"list {path}", params={**query, "offset": offset})
            yield from page["results"]
            offset += len(page["results"])
            if not page["next"] or not page["results"]:
                return

    def run_task(
        self, method: str, path: str, goal: str, *, is_error_final: bool = False, **options: Any
    ) -> list[str]:
        """Wait for the task that a request starts, if it starts one. Return the hrefs that it created.

        With `is_error_final`, an exception in the task means that the input is invalid.
        """
        if self._has_health_problem:  # otherwise each retry would queue one more task
            self.check_health()
        if not (href := self.call(method, path, goal, **options).get("task")):
            return []
        task, key = self._wait_for_task(href), ("task", _get_request_key(path, options))
        if task["state"] != "completed":
            error = task["error"] or {}
            detail = str(error.get("description") or error.get("reason") or f"its task is {task['state']}")
            if is_error_final and "description" in error:
                raise PulpError(f"Pulp refused to {goal}: {detail[:MAX_DETAIL_LENGTH]}")
            self.raise_failure(key, goal, detail[:MAX_DETAIL_LENGTH])
        self._failures.record_success(key)
        created: list[str] = task["created_resources"]
        return created

    def wait_for_earlier_tasks(self, hrefs: list[str]) -> bool:
        """Wait for the tasks that change `hrefs`, as a killed worker leaves them. Return whether any did."""
        query = {"reserved_resources__in": ",".join(hrefs), "state__in": ",".join(UNFINISHED_STATES)}
        tasks = list(self.list_objects("tasks/", fields="pulp_href", **query))
        for task in tasks:
            self._wait_for_task(task["pulp_href"])
        return bool(tasks)

    def check_health(self) -> PulpObject:
        """Return Pulp's status, or raise PulpUnavailable."""
        response = self.transport.send("GET", f"{self.transport.api_root}api/v3/status/")
        try:
            status: PulpObject = response.json()
            problems = {
                "it has no connection to its database": not status["database_connection"]["connected"],
                "it has no worker": not status["online_workers"],
                "its storage is full": (status.get("storage") or {}).get("free") == 0,
            }
        except ValueError, LookupError, TypeError:
            raise PulpUnavailable(f"its status route responded with status {response.status_code}") from None
        self._has_health_problem = any(problems.values())
        for problem in filter(problems.get, problems):
            raise PulpUnavailable(problem)
        return status

    def _wait_for_task(self, href: str) -> PulpObject:
        started_at = checked_at = waiting_at = time.monotonic()
        while True:
            time.sleep(min(max((time.monotonic() - started_at) / 15, MIN_POLL_INTERVAL), MAX_POLL_INTERVAL))
            task, now = self.get_object(href, fields="state,error,created_resources"), time.monotonic()
            if task["state"] not in UNFINISHED_STATES:
                return task
            if task["state"] != "running":
                waiting_at = now
            elif now - waiting_at > TASK_TIMEOUT:
                self.transport.send("PATCH", href, json={"state": "canceled"})
            if now - checked_at > HEALTH_CHECK_INTERVAL:
                self.check_health()
                checked_at = now

    def raise_failure(self, request_key: Hashable, goal: str, detail: str) -> NoReturn:
        """Pulp fails in the same way for an outage of its storage as for a file that it cannot parse."""
        self.check_health()
        if (seconds := self._failures.record_failure(request_key)) >= self.config.error_timeout:
            raise PulpError(f"Pulp failed to {goal} for {seconds:.0f} seconds (pulp.error_timeout): {detail}")
        raise RequestFailed(f"Pulp failed to {goal}: {detail}")


def _get_request_key(path: str, options: dict[str, Any]) -> int:
    """A file counts by its name, because each attempt may have its own staging directory."""
    file: Path | None = options.get("file")
    return hash((path, json.dumps({**options, "file": file and file.name}, sort_keys=True)))
