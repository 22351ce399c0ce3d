"""The process that sends one broker its queue of the outbox: at least once, in order, with stable ids."""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched

from rpmsmith_backend.config.brokers import AmqpBroker, StompBroker
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_backend.store.tables import Message
from rpmsmith_backend.system.supervisor import initialize_child
from rpmsmith_backend.tasks import deliveries

log = logging.getLogger("rpmsmith_backend.daemon.bus_publisher")

MAX_UNRECORDED_COUNT = 20  # confirmed messages that share a transaction, and that a crash would repeat


def create_publish_function(broker: AmqpBroker | StompBroker) -> Callable[[Message], str | None]:
    """Import only the library that `broker` needs: stomp.py is optional, and fedora-messaging is large."""
    if isinstance(broker, AmqpBroker):
        from rpmsmith_backend.brokers.amqp import AmqpPublisher

        return AmqpPublisher(broker).publish_message
    from rpmsmith_backend.brokers.stomp import StompPublisher

    return StompPublisher(broker).publish_message


def publish_batch(
    database: Database,
    broker_name: str,
    publish_message: Callable[[Message], str | None],
    rows: Sequence[Message],
) -> bool:
    """Return False if the broker has failed. The messages before the failure are recorded."""
    error_by_id: dict[int, str | None] = {}
    for row in rows:
        try:
            error_by_id[row.id] = publish_message(row)
        except Exception as error:
            log.warning(
                "Publishing to broker %s failed, and the message stays queued: %r", broker_name, error
            )
            database.write_with_retry(partial(deliveries.record_failure, broker_name, row.id))
            break
    database.write_with_retry(partial(deliveries.record_deliveries, broker_name, error_by_id))
    return len(error_by_id) == len(rows)


def main() -> None:
    installation, _, (broker,) = initialize_child()
    publish_message, name = create_publish_function(broker), broker.name
    database, changed = Database(installation), threading.Event()
    schema.wait_for_migration(database)
    RedisClient(installation).subscribe(lambda _: changed.set())
    while True:
        changed.clear()
        rows = database.read_with_retry(partial(deliveries.list_ready_messages, name))
        for batch in batched(rows, MAX_UNRECORDED_COUNT, strict=False):
            if not publish_batch(database, name, publish_message, batch):
                os._exit(1)  # fedora-messaging's reconnect delay grows to an hour, and a restart resets it
        if not rows:
            changed.wait(1)


if __name__ == "__main__":
    main()
