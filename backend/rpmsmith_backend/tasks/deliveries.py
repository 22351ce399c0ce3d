"""Each broker's queue of bus messages. A broker's outage leaves the other queues unaffected."""

import logging
from collections.abc import Mapping

from sqlalchemy import ColumnElement, delete, exists, insert, literal, select, update
from sqlalchemy.orm import Session, aliased

from rpmsmith_backend.config.brokers import BrokerConfig
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import Delivery, Message, PendingDelivery

log = logging.getLogger(__name__)

BATCH_SIZE = 100


def queue_new_message(session: Session, message: Message) -> None:
    """Queue a `waiting` message for each broker that takes its topic. If none does, it is only recorded."""
    brokers = [each.name for each in _list_brokers(session) if each.accepts_topic(message.topic)]
    message.pending_deliveries = [PendingDelivery(broker=name) for name in brokers]
    message.delivery = Delivery.WAITING if brokers else Delivery.RECORDED


def queue_again(session: Session, condition: ColumnElement[bool], broker: BrokerConfig) -> None:
    """Queue the stored bus messages that match `condition` for `broker`."""
    topics = session.scalars(select(Message.topic).where(condition).distinct())
    messages = select(literal(broker.name), Message.id).where(
        condition,
        Message.topic.in_(list(filter(broker.accepts_topic, topics))),
        ~Message.pending_deliveries.any(broker=broker.name),
    )
    session.execute(insert(PendingDelivery).from_select(["broker", "message_id"], messages))


def list_ready_messages(broker: str, session: Session) -> list[Message]:
    """Return the oldest of the broker's queue, except those behind their task's update to a frontend."""
    other = aliased(Message)
    is_blocked = exists().where(
        other.build_id == Message.build_id,
        other.task_key == Message.task_key,
        other.id < Message.id,
        other.destination != Message.destination,
        other.delivery == Delivery.WAITING,
    )
    query = select(Message).join(PendingDelivery).where(PendingDelivery.broker == broker, ~is_blocked)
    return list(session.scalars(query.order_by(PendingDelivery.message_id).limit(BATCH_SIZE)))


def record_deliveries(broker: str, error_by_id: Mapping[int, str | None], session: Session) -> None:
    """A message with an error can never be sent to `broker`, and is parked."""
    session.execute(
        delete(PendingDelivery).filter_by(broker=broker).where(PendingDelivery.message_id.in_(error_by_id))
    )
    for message_id, error in error_by_id.items():
        if error:
            session.execute(
                update(Message).filter_by(id=message_id).values(delivery=Delivery.PARKED, error=error)
            )
    # The concatenation keeps the query on the primary key.
    is_complete = (Message.delivery.concat("") == Delivery.WAITING) & ~Message.pending_deliveries.any()
    session.execute(
        update(Message).where(Message.id.in_(error_by_id), is_complete).values(delivery=Delivery.SENT)
    )


def record_failure(broker: str, message_id: int, session: Session) -> None:
    statement = update(PendingDelivery).filter_by(broker=broker, message_id=message_id, has_failed=False)
    session.execute(statement.values(has_failed=True))


def list_failing_brokers(session: Session) -> list[str]:
    """A failure is recorded for one of a queue's first messages, so the rest is not read."""
    return [
        broker.name
        for broker in _list_brokers(session)
        if any(
            session.scalars(
                select(PendingDelivery.has_failed)
                .filter_by(broker=broker.name)
                .order_by(PendingDelivery.message_id)
                .limit(BATCH_SIZE)
            ).all()
        )
    ]


def is_every_queue_longer(session: Session, length: int) -> bool:
    """Of the brokers that take rpmsmith's own topics. False if there is none."""
    query = select(PendingDelivery.message_id).offset(length).limit(1)
    names = [broker.name for broker in _list_brokers(session) if broker.topics == "all"]
    return bool(names) and all(session.scalar(query.filter_by(broker=name)) for name in names)


def drop_removed_brokers(session: Session) -> None:
    """Call this at startup. Without any broker the queues are kept, until one is configured again."""
    names = [broker.name for broker in _list_brokers(session)]
    removed = select(PendingDelivery.broker).where(PendingDelivery.broker.not_in(names)).distinct()
    for name in session.scalars(removed).all() if names else ():
        log.warning("Broker %s was removed with unsent messages; `rpmsmith events --resend` sends them", name)
        is_only_broker = ~Message.pending_deliveries.any(PendingDelivery.broker != name)
        is_queued = Message.id.in_(select(PendingDelivery.message_id).filter_by(broker=name))
        statement = update(Message).where(Message.delivery == Delivery.WAITING, is_queued, is_only_broker)
        session.execute(statement.values(delivery=Delivery.RECORDED))
        session.execute(delete(PendingDelivery).filter_by(broker=name))


def _list_brokers(session: Session) -> list[BrokerConfig]:
    return [*get_installation(session).config.bus.brokers]
