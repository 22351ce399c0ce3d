"""An operator's commands and the brokers' throughput, at a usual size and at ten times that."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.growth import FACTOR, print_growth
from benchmarks.report import measure_seconds, print_row
from benchmarks.usage import create_history
from rpmsmith_backend.config.brokers import AmqpBroker, StompBroker
from rpmsmith_backend.daemon.bus_publisher import create_publish_function
from rpmsmith_backend.store.tables import Message
from tests.support.daemon import DaemonHarness
from tests.support.polling import wait_until
from tests.support.services import RabbitMQ
from tests.support.specs import render_spec

BUILD_COUNT, MESSAGE_COUNT = 10_000, 200
COMMANDS = [
    *("usage --by project", "project list", "status --label commit=77", "audit", "builders", "chroot list"),
    *("logs --json", "reload", "token create reader --owner owner1 --read-only", "backup backup.zip"),
]
COPY_FIRST_MESSAGE = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
INSERT INTO outbox (uuid, destination, build_id, task_key, scope, topic, body, delivery, tries, created_at)
SELECT uuid || n, destination, build_id, task_key, scope, topic, body, delivery, tries, created_at
FROM outbox, numbers WHERE id = 1
"""


def measure_commands(directory: Path, scale: int) -> dict[str, float]:
    with DaemonHarness(directory) as daemon:
        create_history(daemon.state, BUILD_COUNT * scale)
        run_cli = partial(daemon.start().run_cli, cwd=directory)
        return {
            f"`{command}`, with {BUILD_COUNT:,} builds": measure_seconds(partial(run_cli, *command.split()))
            for command in COMMANDS
        }


def measure_brokers(broker: RabbitMQ, directory: Path, scale: int) -> dict[str, float]:
    """Time `events --resend` until the broker has confirmed the last message."""
    broker.bind_queue("amqp")
    amqp = {"name": "amqp", "config": broker.write_config(directory / "bus.toml", "amqp")}
    stomp = broker.configure_stomp("stomp")
    brokers = AmqpBroker(**amqp), StompBroker(**stomp)
    with DaemonHarness(directory, bus={"amqp": [amqp], "stomp": [stomp]}) as daemon:

        def wait_for_delivery() -> None:
            wait_until(lambda: not daemon.client.overview()["unsent_messages"], 600)

        def resend_messages(name: str, after: int) -> None:
            assert daemon.client.resend(after, broker=name)["count"] == MESSAGE_COUNT * scale
            wait_for_delivery()

        daemon.start().build(render_spec())
        wait_for_delivery()
        after = max(event["sequence"] for event in daemon.client.events())
        daemon.execute_sql(COPY_FIRST_MESSAGE.format(count=MESSAGE_COUNT * scale))
        event = next(daemon.client.events())
        row = Message(
            topic=event["topic"], body=event["body"], uuid=event["id"], created_at=event["created_at"]
        )
        times = {}
        for config in brokers:
            name, publish_message = config.name, create_publish_function(config)
            publish_message(row)  # connects
            broker.take_deliveries(name)
            case = f"{MESSAGE_COUNT} messages over {name.upper()}"
            times[case] = measure_seconds(partial(resend_messages, name, after))
            library_time = sum(
                measure_seconds(partial(publish_message, row)) for _ in range(MESSAGE_COUNT * scale)
            )
            print_row(
                f"{MESSAGE_COUNT * scale} messages with only the {name.upper()} library",
                f"{library_time:.2f} s",
                "",
                None,
            )
            assert len(broker.take_deliveries(name)) == 2 * MESSAGE_COUNT * scale
        return times


def measure_growth(measure: Callable[[Path, int], dict[str, float]]) -> None:
    with tempfile.TemporaryDirectory() as usual, tempfile.TemporaryDirectory() as large:
        print_growth(measure(Path(usual), 1), measure(Path(large), FACTOR))


def main() -> None:
    measure_growth(measure_commands)
    with RabbitMQ() as broker:
        measure_growth(partial(measure_brokers, broker))


if __name__ == "__main__":
    main()
