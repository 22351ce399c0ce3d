"""Each broker's queue of bus messages."""

import random
from functools import partial

import pytest
from sqlalchemy import select

from rpmsmith_backend.config.brokers import Bus, StompBroker
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.daemon.bus_publisher import publish_batch
from rpmsmith_backend.names import Project
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.permissions import LOCAL
from rpmsmith_backend.store.tables import Delivery, Message
from rpmsmith_backend.tasks import deliveries, outbox

TOPICS = {"a": "all", "b": "all", "c": "copr"}


def create_config(names):
    brokers = (
        StompBroker(name=name, topics=TOPICS[name], hosts=("h:1",), destination="/d") for name in names
    )
    return Config(bus=Bus(stomp=tuple(brokers)))


@pytest.fixture
def database(tmp_path):
    database = Database(Installation(tmp_path, create_config("abc")))
    database.write_with_retry(schema.migrate)
    yield database
    database.engine.dispose()


def add_message(session, topic):
    message = outbox.enqueue_project_message(session, Project("a", "b"), topic, {}, Delivery.WAITING)
    session.flush()
    return message.id


def list_states(session):
    return list(session.scalars(select(Message.delivery).order_by(Message.id)))


def test_a_message_waits_until_each_of_its_brokers_has_confirmed_it(database):
    generator, queues, topics = random.Random(15), {name: [] for name in TOPICS}, {}
    with database.begin_write() as session:
        for _ in range(150):
            name, operation = generator.choice("abc"), generator.choice(("add", "resend", *["confirm"] * 6))
            if operation == "add":
                topic = generator.choice((outbox.BUILD_END, outbox.KEY_CHANGED))
                topics[message_id := add_message(session, topic)] = topic
                for each in "abc" if topic == outbox.BUILD_END else "ab":
                    queues[each].append(message_id)
            elif operation == "resend":
                after = max(0, len(topics) - 2)
                ids = {
                    each
                    for each in topics
                    if each > after and (name != "c" or topics[each] == outbox.BUILD_END)
                }
                assert outbox.resend_messages(session, after, None, name) == len(ids)
                queues[name] = sorted({*queues[name], *ids})
            elif queues[name]:
                deliveries.record_deliveries(
                    name, dict.fromkeys(queues[name][: (count := generator.randint(1, 2))]), session
                )
                del queues[name][:count]
            assert [row.id for row in deliveries.list_ready_messages(name, session)] == queues[name]
            waiting_ids = set().union(*queues.values())
            assert list_states(session) == ["waiting" if each in waiting_ids else "sent" for each in topics]
            assert deliveries.is_every_queue_longer(session, 1) == all(len(queues[each]) > 1 for each in "ab")


def test_a_batch_parks_only_its_invalid_message_and_events_name_the_remaining_brokers(database):
    with database.begin_write() as session:
        for _ in range(3):
            add_message(session, outbox.KEY_CHANGED)
        deliveries.record_deliveries("a", {1: None, 2: "invalid"}, session)
        deliveries.record_deliveries("b", {1: None}, session)
    with database.begin_read() as session:
        events = outbox.list_events(session, LOCAL, 0, 10)
    assert [(each["delivery"], each["waiting_for"]) for each in events] == [
        ("sent", []),
        ("parked", ["b"]),
        ("waiting", ["a", "b"]),
    ]


def test_a_failure_within_a_batch_keeps_that_message_and_the_later_ones_queued(database):
    def publish_message(row):
        if row.id == 2:
            raise ConnectionError

    for _ in range(3):
        database.write_with_retry(lambda session: add_message(session, outbox.KEY_CHANGED))
    list_queue = partial(database.read_with_retry, partial(deliveries.list_ready_messages, "a"))
    assert not publish_batch(database, "a", publish_message, list_queue())
    assert [row.id for row in list_queue()] == [2, 3]
    assert database.read_with_retry(deliveries.list_failing_brokers) == ["a"]


def test_only_a_removed_brokers_queue_is_dropped(database):
    with database.begin_write() as session:
        deliveries.record_deliveries("a", {add_message(session, outbox.KEY_CHANGED): None}, session)
        add_message(session, outbox.KEY_CHANGED)
    for names, expected in (("", ["waiting", "waiting"]), ("a", ["recorded", "waiting"])):
        database.installation.replace_config(create_config(names))
        database.write_with_retry(deliveries.drop_removed_brokers)
        assert database.read_with_retry(list_states) == expected
    with database.begin_write() as session:
        deliveries.record_deliveries("a", {2: None}, session)
        assert list_states(session) == ["recorded", "sent"]
