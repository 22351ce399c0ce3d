"""Checks that each broker accepts a login. No message is sent."""

import ssl
from collections.abc import Iterator
from functools import partial
from typing import Any

from rpmsmith_backend.config.brokers import DEFAULT_BROKER, AmqpBroker, Bus, StompBroker
from rpmsmith_backend.daemon import main
from rpmsmith_cli.doctor.check import CONNECT_TIMEOUT, Check
from rpmsmith_worker.builders.health import CheckError, CheckWarning


def list_checks(bus: Bus) -> Iterator[Check]:
    if not bus.brokers:
        yield Check("broker", lambda: "none is configured, so messages are only recorded", "")
    for broker in bus.brokers:
        is_default = broker.name == DEFAULT_BROKER
        yield Check(
            "broker" if is_default else f"broker {broker.name}",
            partial(_check_amqp, broker) if isinstance(broker, AmqpBroker) else partial(_check_stomp, broker),
            f"start the broker, or correct {'the file at bus.config' if is_default else 'its settings'}",
        )


def _check_stomp(broker: StompBroker) -> str:
    main.check_broker(broker)
    from rpmsmith_backend.brokers.stomp import StompConnection

    errors = []
    for address in broker.addresses:
        try:
            StompConnection(broker, address).close()
        except ConnectionError as error:
            errors.append(str(error))
    if len(errors) == len(broker.hosts):
        raise ConnectionError("; ".join(errors))
    if errors:
        raise CheckWarning("; ".join(errors), "start that host, or remove it from hosts")
    return f"logged in to {', '.join(broker.hosts)}"


def _check_amqp(broker: AmqpBroker) -> str:
    import pika
    from fedora_messaging.config import LazyConfig

    main.check_broker(broker)
    settings = LazyConfig().load_config(str(broker.config))
    parameters = pika.URLParameters(settings["amqp_url"])
    parameters.stack_timeout = CONNECT_TIMEOUT
    if parameters.ssl_options:
        _use_certificates(parameters, settings["tls"])
    address, exchange = f"{parameters.host}:{parameters.port}", settings["publish_exchange"]
    try:
        with pika.Connection(parameters) as connection:
            connection.channel().exchange_declare(exchange, passive=True)
    except pika.exceptions.ChannelClosedByBroker as error:
        raise CheckError(error.reply_text, "declare the exchange, or correct publish_exchange") from None
    except (pika.exceptions.AMQPError, OSError) as error:
        raise ConnectionError(f"cannot log in to {address}: {error!r}") from None
    return f"logged in to {address}, which has the exchange {exchange}"


def _use_certificates(parameters: Any, tls: dict[str, str | None]) -> None:
    import pika

    context = ssl.create_default_context()
    if tls["ca_cert"]:
        context.load_verify_locations(tls["ca_cert"])
    if tls["certfile"] and tls["keyfile"]:
        context.load_cert_chain(tls["certfile"], tls["keyfile"])
        parameters.credentials = pika.credentials.ExternalCredentials()
    parameters.ssl_options = pika.SSLOptions(context, parameters.host)
