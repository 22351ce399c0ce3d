"""Publishing with fedora-messaging, whose settings are global: a process can serve one such broker."""

import os
from datetime import UTC, datetime
from typing import Any

from copr_messaging import schema as copr_schemas
from fedora_messaging import api, exceptions

from rpmsmith_backend import message_schemas
from rpmsmith_backend.config.brokers import AmqpBroker
from rpmsmith_backend.store.tables import Message
from rpmsmith_backend.tasks import outbox

PUBLISH_TIMEOUT = 5
MESSAGE_CLASSES = {
    outbox.BUILD_START: copr_schemas.BuildChrootStartedV1,
    outbox.CHROOT_START: copr_schemas.BuildChrootStartedV1DontUse,
    outbox.BUILD_END: copr_schemas.BuildChrootEndedV1,
    outbox.BUILD_FINISHED: message_schemas.BuildFinishedV1,
    outbox.REPOSITORY_CHANGED: message_schemas.RepositoryChangedV1,
    outbox.REPOSITORY_PUBLISHED: message_schemas.RepositoryPublishedV1,
    outbox.KEY_CHANGED: message_schemas.KeyChangedV1,
}


class AmqpPublisher:
    def __init__(self, broker: AmqpBroker) -> None:
        os.environ["FEDORA_MESSAGING_CONF"] = str(broker.config)

    def publish_message(self, row: Message) -> str | None:
        """Return None once the broker has confirmed `row`, or the error if it can never be sent."""
        try:
            api.publish(create_message(row), timeout=PUBLISH_TIMEOUT)
        except exceptions.ValidationError as error:
            return str(error)
        return None


def create_message(row: Message) -> Any:
    """Return the fedora-messaging message for `row`, with the same id and timestamp on every attempt."""
    message = MESSAGE_CLASSES[row.topic](body=row.body)
    message.id = row.uuid
    # `_headers` is private, but the constructor's `properties=` would omit the schema headers.
    message._headers["sent-at"] = datetime.fromtimestamp(int(row.created_at), UTC).isoformat()
    # Some header names contain a user name. One that is too long for AMQP would block the outbox forever.
    message._headers = {name: value for name, value in message._headers.items() if len(name.encode()) <= 128}
    return message
