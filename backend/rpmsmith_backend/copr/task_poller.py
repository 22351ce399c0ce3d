"""Synchronizes the tasks with the frontend's queue, which can only be listed as a whole."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

from sqlalchemy import Select, delete, insert, select, update
from sqlalchemy.orm import Session

from rpmsmith_backend.builds.submission import BACKGROUND_RANK
from rpmsmith_backend.copr.frontend import FrontendClient, FrontendError
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import CHROOT, SOURCE_BUILDS, Project, get_arch
from rpmsmith_backend.projects.ownership import FIRST_NATIVE_ID
from rpmsmith_backend.states import FINAL, UNFINISHED, Code, Origin, Reason, State
from rpmsmith_backend.store.database import Database, get_installation
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_backend.store.tables import Build, Delivery, Message, Task
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_backend.tasks import lifecycle, outbox

log = logging.getLogger(__name__)

INSERT_BATCH_SIZE, END_BATCH_SIZE = 1000, 10  # in one transaction
MAX_ENDED_PER_POLL = 200
MAX_WRITE_DELAY = 0.2
TASK_ID = re.compile(rf"([1-9][0-9]{{0,8}})(?:-({CHROOT}))?")
UNDELIVERED = (Delivery.WAITING, Delivery.PARKED)
WITHDRAWN = Reason(Code.CANCELED, "The frontend no longer lists the task")


class QueueSnapshot(NamedTuple):
    requested_at: float
    keys: set[str]


class TaskPoller:
    def __init__(self, database: Database, redis_client: RedisClient, frontend: FrontendClient) -> None:
        self.database, self.redis_client, self.frontend = database, redis_client, frontend
        # A task stays known for as long as it is listed, so a stale listing cannot bring it back.
        self.latest = QueueSnapshot(0, database.read_with_retry(_list_known_keys))
        self._unlisted_keys: set[str] = set()  # no longer listed, and not yet ended
        self.cancels_polled_at = 0.0  # when the last listing of cancel requests that was applied began
        self._next_write_at = 0.0

    def poll(self) -> None:
        requested_at, response = time.time(), self.frontend.get_list("pending-jobs")
        jobs = {str(job.get("task_id") if isinstance(job, dict) else job): job for job in response}
        known_keys = self.latest.keys
        unlisted_keys = list((known_keys | self._unlisted_keys) - jobs.keys())
        # A mass cancel must not delay new tasks. But a task that left before this process started may
        # have been built by another backend, and must never start.
        end_count = MAX_ENDED_PER_POLL if self.latest.requested_at else len(unlisted_keys)
        for keys in batched(unlisted_keys[:end_count], END_BATCH_SIZE, strict=False):
            self._write_throttled(partial(_withdraw_tasks, keys))
        self._unlisted_keys = set(unlisted_keys[end_count:])
        for keys in batched([key for key in jobs if key not in known_keys], INSERT_BATCH_SIZE, strict=False):
            self._write_throttled(
                partial(_insert_tasks, [row for key in keys if (row := _create_task_row(key, jobs[key]))])
            )
        self.latest = QueueSnapshot(requested_at, set(jobs))

    def poll_cancel_requests(self) -> None:
        """Acknowledge each cancel request whose task has ended and has no update waiting."""
        requested_at, response = time.time(), self.frontend.get_list("build-tasks/cancel-requests")
        complete_keys: list[str] = []
        for keys in batched(
            list(filter(TASK_ID.fullmatch, map(str, response))), END_BATCH_SIZE, strict=False
        ):
            complete_keys += set(keys) - self._write_throttled(partial(_cancel_tasks, keys))
        self.cancels_polled_at = requested_at
        for key in complete_keys:
            try:
                self.frontend.post(f"build-tasks/canceled/{key}", True)
            except FrontendError:
                if not self.frontend.is_healthy():  # otherwise one request would block all others
                    raise

    def _write_throttled[T](self, change: Callable[[Session], T]) -> T:
        """Wait as long as the previous write took, so that SQLite's other writers do not starve."""
        time.sleep(max(0, self._next_write_at - time.monotonic()))
        started = time.monotonic()
        result = self.database.write_with_retry(change)
        self._next_write_at = time.monotonic() + min(time.monotonic() - started, MAX_WRITE_DELAY)
        self.redis_client.notify_change("queue")
        return result


def _list_known_keys(session: Session) -> set[str]:
    """One statement, so that a task that ends meanwhile is in one of the union's parts."""
    unfinished = select(Task.key).where(Task.origin == Origin.COPR, Task.state.in_(UNFINISHED))
    return set(session.scalars(unfinished.union_all(_select_undelivered_keys(UNDELIVERED))))


def _create_task_row(key: str, job: Any) -> dict[str, Any] | None:
    """The listing has few fields. The slot that starts the task fetches the others, and the exact project."""
    try:
        match = TASK_ID.fullmatch(key)
        if not match:
            raise BadRequest(f"its id is not that of a build below {FIRST_NATIVE_ID} and a chroot")
        build_id, project = int(match[1]), _guess_project(job["project_owner"], job["sandbox"])
        is_source, named_chroot = not match[2], match[2] or escape_control_characters(job.get("chroot") or "")
        return {
            "origin": Origin.COPR,
            "key": key,
            "build_id": build_id,
            "chroot": match[2] or SOURCE_BUILDS,
            "arch": get_arch(named_chroot) if named_chroot else None,
            "folder": f"{build_id:08}",
            "owner": project.owner,
            "scope": str(project),
            "sandbox": escape_control_characters(job["sandbox"][:1000]),
            "tags": sorted(set(map(str, job.get("tags") or ()))),
            "user_ssh": bool(job.get("allow_user_ssh")),
            "rank": BACKGROUND_RANK * bool(job.get("background")) - is_source,
        }
    except (BadRequest, KeyError, TypeError, AttributeError) as error:
        log.warning("Ignoring the frontend's job %.100r: %s: %s", key, type(error).__name__, error)
        return None


def _guess_project(owner: str, sandbox: str) -> Project:
    """A task with an invalid name is still queued, so that the frontend is told of its failure."""
    name = re.match(r"[^/]*/([\w.+-]+)--", sandbox)
    for guess in (name[1] if name else "_", "_"):
        with suppress(BadRequest):
            return Project.parse(f"{owner}/{guess}")
    return Project("_", "_")


def _insert_tasks(rows: list[dict[str, Any]], session: Session) -> None:
    keys = [row["key"] for row in rows]
    # A task that has ended, whose updates were delivered, and that is listed again has to run again.
    incomplete_keys = _list_incomplete_keys(keys, session, UNDELIVERED)
    session.execute(delete(Task).where(Task.key.in_(set(keys) - incomplete_keys), Task.origin == Origin.COPR))
    rows = [row for row in rows if row["key"] not in incomplete_keys]
    if not rows:
        return
    scopes = {row["build_id"]: row["scope"] for row in rows}
    existing_ids = set(session.scalars(select(Build.id).where(Build.id.in_(scopes))))
    session.execute(
        update(Build).where(Build.id.in_(existing_ids), Build.state.in_(FINAL)).values(state=State.PENDING)
    )
    builds = [
        {"id": build, "project": scope, "request": {}, "submitted_at": time.time()}
        for build, scope in scopes.items()
        if build not in existing_ids
    ]
    if builds:
        session.execute(insert(Build), builds)
    session.connection().execute(
        insert(Task).values(timeout=get_installation(session).config.limits.timeout), rows
    )


def _withdraw_tasks(keys: Sequence[str], session: Session) -> None:
    for task in _list_unfinished_tasks(keys, session):
        if task.state is State.PENDING:
            lifecycle.finish_task(session, task, WITHDRAWN)
        else:
            lifecycle.cancel_task(session, task)


def _cancel_tasks(keys: Sequence[str], session: Session) -> set[str]:
    for task in _list_unfinished_tasks(keys, session):
        lifecycle.cancel_task(session, task)
    # For a task that has started, the update sender acknowledges, so that `build.end` waits for that.
    updates = select(Message).filter_by(
        delivery=Delivery.WAITING, destination=outbox.FRONTEND, topic=outbox.CANCELED_UPDATE
    )
    for message in session.scalars(updates.where(Message.task_key.in_(keys))):
        if message.body["started_on"]:
            message.topic, message.uncertain_since = outbox.CANCEL_ACKNOWLEDGEMENT, None
    return _list_incomplete_keys(keys, session, (Delivery.WAITING,))


def _list_unfinished_tasks(keys: Sequence[str], session: Session) -> list[Task]:
    tasks = session.scalars(select(Task).where(Task.key.in_(keys), Task.origin == Origin.COPR))
    return [task for task in tasks if task.state in UNFINISHED]


def _list_incomplete_keys(keys: Sequence[str], session: Session, undelivered: Sequence[Delivery]) -> set[str]:
    """Return the keys of the tasks that have not ended, or have an update in an `undelivered` state."""
    states = session.execute(select(Task.key, Task.state).where(Task.key.in_(keys)))
    undelivered_keys = _select_undelivered_keys(undelivered).where(Message.task_key.in_(keys))
    return {key for key, state in states if state in UNFINISHED} | set(session.scalars(undelivered_keys))


def _select_undelivered_keys(undelivered: Sequence[Delivery]) -> Select[str]:
    return select(Message.task_key).where(
        Message.delivery.in_(undelivered), Message.destination == outbox.FRONTEND
    )
