"""The process that replaces copr-backend for a Copr frontend."""

import logging
import threading
import time
from collections.abc import Callable

from rpmsmith_backend.copr.action_poller import ActionPoller
from rpmsmith_backend.copr.frontend import FrontendClient, FrontendError
from rpmsmith_backend.copr.task_poller import TaskPoller
from rpmsmith_backend.copr.update_sender import UpdateSender
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database, get_value, set_value
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_backend.system.supervisor import initialize_child
from rpmsmith_backend.tasks.origins import FRONTEND_ERROR
from rpmsmith_osutil.threads import start_thread

log = logging.getLogger("rpmsmith_backend.copr.adapter")


def start_poller(
    poll: Callable[[], None], interval: float, handle_result: Callable[[str | None], None] = lambda _: None
) -> None:
    """Call `poll` repeatedly in a thread, and `handle_result` with each call's error or None."""

    def poll_forever() -> None:
        previous_error = None
        while True:
            started_at, error_text = time.monotonic(), None
            try:
                poll()
            except FrontendError as error:
                error_text = str(error)
            if error_text and error_text != previous_error:
                log.warning("Waiting for the frontend: %s", error_text)
            handle_result(previous_error := error_text)
            # A slow frontend stays idle for as long as it took to respond.
            time.sleep(max(interval, time.monotonic() - started_at))

    start_thread(poll.__qualname__, poll_forever)


def main() -> None:
    installation, _, _ = initialize_child()
    assert installation.config.copr
    database, redis_client, frontend = (
        Database(installation),
        RedisClient(installation),
        FrontendClient(installation.config.copr),
    )
    schema.wait_for_migration(database)
    interval, changed = installation.config.copr.poll_seconds, threading.Event()
    task_poller, update_sender = (
        TaskPoller(database, redis_client, frontend),
        UpdateSender(database, redis_client, frontend, interval),
    )

    def record_poll_result(error_text: str | None) -> None:
        if database.read_with_retry(lambda session: get_value(session, FRONTEND_ERROR)) != error_text:
            database.write_with_retry(lambda session: set_value(session, FRONTEND_ERROR, error_text))
            redis_client.notify_change()
        changed.set()

    start_poller(task_poller.poll, interval, record_poll_result)
    start_poller(task_poller.poll_cancel_requests, interval)
    start_poller(ActionPoller(database, redis_client, frontend).poll, interval)
    redis_client.subscribe(lambda _: changed.set())
    while True:
        changed.wait(1)
        changed.clear()
        update_sender.send_due_updates(task_poller.latest, task_poller.cancels_polled_at)


if __name__ == "__main__":
    main()
