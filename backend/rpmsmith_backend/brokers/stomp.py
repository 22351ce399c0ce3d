"""Publishing over STOMP. A message counts as sent once the broker has returned its receipt."""

import json
import logging
import threading
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any

import stomp
from stomp.exception import StompException

from rpmsmith_backend.config.brokers import StompBroker
from rpmsmith_backend.states import COPR_STATUS, State
from rpmsmith_backend.store.tables import Message
from rpmsmith_backend.tasks import outbox

TIMEOUT = 10  # seconds for connecting, for logging in, and for a receipt
ID_HEADER = "rpmsmith-id"  # `message-id` is the broker's
STATUS_NAMES = {code: state.upper() for state, code in COPR_STATUS.items()} | {
    COPR_STATUS[State.FAILED]: "FAILURE"
}
_CAPTURED_WARNINGS = ContextVar[list[str] | None]("stomp.py warnings", default=None)


class StompPublisher:
    def __init__(self, broker: StompBroker) -> None:
        self._broker, self._addresses = broker, deque(broker.addresses)
        self._connection: StompConnection | None = None

    def publish_message(self, row: Message) -> None:
        """Stay with the host that has worked. Raise ConnectionError once every host has failed."""
        errors = []
        if self._connection and not self._connection.is_open:
            self._connection = None
        for _ in range(len(self._addresses)):
            try:
                self._connection = self._connection or StompConnection(self._broker, self._addresses[0])
                return self._connection.send_message(row)
            except ConnectionError as error:
                errors.append(str(error))
                self._connection = None
                self._addresses.rotate(-1)
        raise ConnectionError("; ".join(errors))


class StompConnection:
    """A login to one host. After a ConnectionError it is closed."""

    def __init__(self, broker: StompBroker, address: tuple[str, int]) -> None:
        self._destination, self._name = broker.destination, f"{address[0]}:{address[1]}"
        self._events = _EventQueue()
        self._client = stomp.Connection11(
            [address], try_loopback_connect=False, reconnect_attempts_max=1, timeout=TIMEOUT
        )
        self._client.set_listener("events", self._events)
        if broker.uses_tls:
            for path in broker.list_files().values():
                path.stat()  # stomp.py would retry forever for a missing file
            self._client.set_ssl([address], broker.key_file, broker.cert_file, broker.ca_file)
        with _CAPTURED_WARNINGS.set(warnings := list[str]()):
            try:
                self._client.connect(broker.username, broker.password)
            except (StompException, OSError) as error:
                raise ConnectionError(warnings[-1] if warnings else f"{self._name}: {error!r}") from None
        self._wait_for_event("connected")

    @property
    def is_open(self) -> bool:
        return bool(self._client.is_connected())

    def send_message(self, row: Message) -> None:
        topic, body = convert_message(row)
        headers = {"topic": topic, ID_HEADER: row.uuid, "persistent": "true", "receipt": row.uuid}
        with suppress(StompException, OSError):  # the disconnection is reported as an event
            self._client.send(self._destination, json.dumps(body), "application/json", headers)
        self._wait_for_event(f"receipt {row.uuid}")

    def close(self) -> None:
        """In a thread, because stomp.py waits without a timeout for the peer to end TLS."""
        threading.Thread(target=self._client.transport.disconnect_socket, daemon=True).start()

    def _wait_for_event(self, expected: str) -> None:
        try:
            event = self._events.queue.get(timeout=TIMEOUT)
        except Empty:
            event = f"no response within {TIMEOUT} seconds"
        if event != expected:
            self.close()
            raise ConnectionError(f"{self._name}: {event}")


class _EventQueue:
    """A listener for stomp.py, which calls it in the connection's thread."""

    def __init__(self) -> None:
        self.queue = SimpleQueue[str]()

    def on_connected(self, _: Any) -> None:
        self.queue.put("connected")

    def on_receipt(self, frame: Any) -> None:
        self.queue.put(f"receipt {frame.headers['receipt-id']}")

    def on_error(self, frame: Any) -> None:
        self.queue.put(f"{frame.headers.get('message')}: {(frame.body or '').strip()[:300]}")

    def on_disconnected(self) -> None:
        self.queue.put("the connection was closed")


def _capture_record(record: logging.LogRecord) -> bool:
    """stomp.py only logs why it cannot connect. Several threads may be connecting at once."""
    if (warnings := _CAPTURED_WARNINGS.get()) is not None and record.levelno >= logging.WARNING:
        warnings.append(record.getMessage())
    return warnings is None


logging.getLogger("stomp.py").addFilter(_capture_record)


def convert_message(row: Message) -> tuple[str, dict[str, Any]]:
    """Return the `topic` header and the body. Copr's topics have other names and bodies over STOMP."""
    topic, body = row.topic.removeprefix("copr."), row.body
    if row.topic == outbox.CHROOT_START:
        return topic, {"chroot": body["chroot"]}
    if row.topic not in (outbox.BUILD_START, outbox.BUILD_END):
        return topic, body
    values = {key: body[key] for key in ("build", "owner", "copr", "chroot")} | {
        "submitter": body["user"],
        "package": f"{body['pkg']}-{body['version']}",
        "builder": body["ip"],
        "status": STATUS_NAMES[body["status"]],
        "status_int": body["status"],
    }
    return topic, {key: str(value) for key, value in values.items()}  # consumers expect "None" for a null
