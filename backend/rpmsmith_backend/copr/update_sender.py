"""Sends the outbox's updates to the frontend, in order for each task.

An update is not safe to repeat. If its delivery is uncertain, a later listing decides: a task
that has left the queue needs no more updates. An update that has failed is skipped if a later one exists.
"""

import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypedDict, Unpack

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from rpmsmith_backend.copr.frontend import MAX_TRIES, FrontendClient, FrontendError, RequestRejectedError
from rpmsmith_backend.copr.task_poller import QueueSnapshot
from rpmsmith_backend.names import SOURCE_BUILDS
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_backend.store.tables import Delivery, Message
from rpmsmith_backend.tasks import outbox

log = logging.getLogger(__name__)

THREAD_COUNT = 8
SKIP_BATCH_SIZE = 1000


class DeliveryColumns(TypedDict, total=False):
    delivery: Delivery
    error: str | None
    tries: int
    uncertain_since: float


class UpdateSender:
    def __init__(
        self, database: Database, redis_client: RedisClient, frontend: FrontendClient, retry_delay: float
    ) -> None:
        self.database, self.redis_client, self.frontend, self._retry_delay = (
            database,
            redis_client,
            frontend,
            retry_delay,
        )
        self._senders = ThreadPoolExecutor(THREAD_COUNT)
        self._in_progress: dict[str, Future[None]] = {}

    def send_due_updates(self, snapshot: QueueSnapshot, cancels_polled_at: float) -> None:
        # Finished senders are collected first, so that the query returns no row that one has since changed.
        for key in [key for key, sender in self._in_progress.items() if sender.done()]:
            self._in_progress.pop(key).result()
        obsolete_ids = []
        for key, (message, *later) in self.database.read_with_retry(_load_waiting_updates).items():
            if key in self._in_progress:
                continue
            if later and message.tries:
                obsolete_ids.append(message.id)
            elif self._has_left_queue(message, snapshot):
                # If the frontend has canceled the task, its request turns the update into an acknowledgement.
                if message.topic != outbox.CANCELED_UPDATE or cancels_polled_at > message.created_at:
                    obsolete_ids.append(message.id)
            elif self._is_due(message, snapshot):
                self._in_progress[key] = sender = self._senders.submit(self._send_update, message)
                sender.add_done_callback(lambda _: self.redis_client.notify_change())
        if obsolete_ids:
            self._update_messages(*obsolete_ids[:SKIP_BATCH_SIZE], delivery=Delivery.SENT, error=None)
            self.redis_client.notify_change()

    def _has_left_queue(self, message: Message, snapshot: QueueSnapshot) -> bool:
        if message.uncertain_since is None or message.topic == outbox.CANCEL_ACKNOWLEDGEMENT:
            return False
        return snapshot.requested_at > message.uncertain_since and message.task_key not in snapshot.keys

    def _is_due(self, message: Message, snapshot: QueueSnapshot) -> bool:
        """The delay also lets the frontend finish a request whose response was lost."""
        if message.uncertain_since is None:
            return True
        return snapshot.requested_at > message.uncertain_since + self._retry_delay * 2.0 ** max(
            0, message.tries - 1
        )

    def _send_update(self, message: Message) -> None:
        if message.tries >= MAX_TRIES:
            return self._park_update(message, message.error or "it is accepted, but not applied")
        body = message.body
        if message.error and message.tries == MAX_TRIES - 1:
            body = {**body, "results": None}  # the optional field that the frontend may fail on
        self._update_messages(
            message.id, uncertain_since=time.time()
        )  # in case this process dies before the response
        try:
            self._post_update(message, body)
        except RequestRejectedError as error:
            self._park_update(message, str(error))
        except FrontendError as error:
            log.warning(
                "The frontend has not accepted an update: %s", error, extra={"task": message.task_key}
            )
            self._mark_uncertain(message, str(error), counts_as_try=self.frontend.is_healthy())
        else:
            if "pkg_name" in body:  # silently rolled back if two builds create one package
                self._mark_uncertain(message, None, counts_as_try=True)
            else:
                self._update_messages(message.id, delivery=Delivery.SENT, error=None)

    def _post_update(self, message: Message, body: dict[str, Any]) -> None:
        """After an acknowledgement, an update sets a chroot's `ended_on`, but fails a source task."""
        is_acknowledgement = message.topic == outbox.CANCEL_ACKNOWLEDGEMENT
        if is_acknowledgement:
            self.frontend.post(f"build-tasks/canceled/{message.task_key}", True)
        if not is_acknowledgement or body["chroot"] != SOURCE_BUILDS:
            self.frontend.post("update", {"builds": [body]})

    def _mark_uncertain(self, message: Message, error: str | None, *, counts_as_try: bool) -> None:
        self._update_messages(
            message.id, uncertain_since=time.time(), tries=message.tries + counts_as_try, error=error
        )

    def _park_update(self, message: Message, error: str) -> None:
        log.error("Parking an update that the frontend rejects: %s", error, extra={"task": message.task_key})
        self._update_messages(message.id, delivery=Delivery.PARKED, error=error)

    def _update_messages(self, *ids: int, **columns: Unpack[DeliveryColumns]) -> None:
        change = update(Message).where(Message.id.in_(ids)).values(columns)
        self.database.write_with_retry(lambda session: session.execute(change))


def _load_waiting_updates(session: Session) -> dict[str, list[Message]]:
    query = select(Message).filter_by(delivery=Delivery.WAITING, destination=outbox.FRONTEND)
    by_task: dict[str, list[Message]] = {}
    for message in session.scalars(query.order_by(Message.id)):
        by_task.setdefault(message.task_key, []).append(message)
    return by_task
