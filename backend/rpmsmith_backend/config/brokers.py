"""The table `[bus]`, and its brokers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from rpmsmith_backend.validation import Constraint, File, Seconds, Strict

DEFAULT_BROKER = "default"  # the name of the broker that `bus.config` describes

BrokerName = Annotated[
    str, Constraint(pattern="^[A-Za-z0-9_.-]{1,64}$", message="should be up to 64 letters, digits and _.-")
]
HostAndPort = Annotated[
    str, Constraint(pattern=r"^[\[\]A-Za-z0-9_.:-]+:[1-9][0-9]{0,4}$", message="should be HOST:PORT")
]
HeaderValue = Annotated[str, Constraint(pattern=r"^[^\x00\r\n]+$", message="should be one line of text")]


@dataclass(frozen=True, kw_only=True)
class BrokerConfig(Strict):
    name: BrokerName
    topics: Literal["all", "copr"] = "all"

    def accepts_topic(self, topic: str) -> bool:
        return self.topics == "all" or topic.startswith("copr.")

    def list_files(self) -> dict[str, Path]:
        """Return the files that its keys name, by key."""
        return {key: value for key, value in vars(self).items() if isinstance(value, Path)}


@dataclass(frozen=True, kw_only=True)
class AmqpBroker(BrokerConfig):
    protocol: ClassVar[str] = "fedora-messaging"

    config: File


@dataclass(frozen=True, kw_only=True)
class StompBroker(BrokerConfig):
    protocol: ClassVar[str] = "stomp"

    hosts: Annotated[tuple[HostAndPort, ...], Constraint(min_length=1)]
    destination: HeaderValue
    username: HeaderValue | None = None
    password: HeaderValue | None = field(default=None, repr=False)
    tls: bool = False
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None

    def __post_init__(self) -> None:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if any(port >= 2**16 for _, port in self.addresses):
            raise ValueError("hosts: a port should be at most 65535")

    @property
    def addresses(self) -> list[tuple[str, int]]:
        return [
            (host.strip("[]"), int(port)) for host, _, port in (each.rpartition(":") for each in self.hosts)
        ]

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls or self.ca_file or self.cert_file)


@dataclass(frozen=True)
class Bus(Strict):
    config: File | None = None
    retention_days: Seconds = 90
    private_projects: bool = False
    frontend_projects: bool = False
    amqp: tuple[AmqpBroker, ...] = ()
    stomp: tuple[StompBroker, ...] = ()

    def __post_init__(self) -> None:
        if len({broker.name for broker in self.brokers}) < len(self.brokers):
            raise ValueError(f"two brokers have the same name; that of bus.config is {DEFAULT_BROKER!r}")

    @property
    def brokers(self) -> list[AmqpBroker | StompBroker]:
        default = [AmqpBroker(name=DEFAULT_BROKER, config=self.config)] if self.config else []
        return [*default, *self.amqp, *self.stomp]
