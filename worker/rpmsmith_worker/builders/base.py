"""The interface of a builder pool: acquire a builder, connect to it, and release it.

A custom driver subclasses Pool, and can import every name that it needs from this module.
"""

import dataclasses
import logging
import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy.orm import Session

from rpmsmith_backend.config.pools import DRIVERS, PoolConfig, load_pool_class
from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.store import hosts
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Lease
from rpmsmith_buildroot.layers import Layer
from rpmsmith_buildroot.session import Session as RootSession
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.builders.health import CheckError, CheckWarning
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, ClaimLost, ConnectionLost, TaskEnded
from rpmsmith_worker.remote.ssh import SshConnection, SshCredentials
from rpmsmith_worker.results.task_log import TaskLog

__all__ = [
    "BuilderLost",
    "BuilderRequirements",
    "CancellationToken",
    "CheckError",
    "CheckWarning",
    "Code",
    "ConnectionLost",
    "Database",
    "DependencyUnavailable",
    "Host",
    "Layer",
    "Lease",
    "Pool",
    "PoolConfig",
    "Reason",
    "RootSession",
    "SshConnection",
    "SshCredentials",
    "TaskEnded",
    "TaskLog",
    "create_pool",
]


@dataclass(frozen=True)
class BuilderRequirements:
    chroot: str
    arch: str | None
    tags: tuple[str, ...]
    owner: str
    sandbox: str  # a builder may be reused only for tasks with the same value
    network: bool = False
    # By absolute mount point, a directory relative to the work directory.
    mounts: Mapping[str, str] = field(default_factory=dict)
    has_clean_root: bool = False  # `mount_layers` will be called, and the job creates user namespaces
    extra_capacity: int = 0  # the tasks that a host may have beyond its capacity, for this task's sake
    attempt: int = field(default=1, compare=False)
    # Repeats a function while it raises DependencyUnavailable, which otherwise starts again with a new lease.
    retry_during_outage: Callable[[Callable[[], Any]], Any] = field(default=operator.call, compare=False)
    # The task's backend.log, for the progress of `acquire`.
    log: TaskLog | logging.Logger = field(default=logging.getLogger(__name__), compare=False)


@dataclass(frozen=True)
class Host:
    label: str  # for the log
    address: str  # for build.info and bus messages


# These keys only select a builder for a task. Every other key may be needed to reach or to release one.
SELECTION_KEYS = {
    *("chroots", "tags", "capacity", "booted_ahead"),
    *("hosts", "share_hosts", "host_owners", "set_aside", "check_interval"),
}


class Pool(ABC):
    # A driver declares keys of its own by annotating `config` with a dataclass that extends PoolConfig.
    config: PoolConfig
    local = True  # whether only this host can reach and release its builders
    can_mount_layers = False  # if False, every chroot is built with the builder's own tools
    is_retired = False  # a reload has removed the pool, which only finishes its running tasks

    def __init__(self, config: PoolConfig, database: Database) -> None:
        self.config, self.database, self.installation = config, database, database.installation
        self.key = f"{config.name}@{self.installation.config.host_name}" if self.local else config.name
        self.idle_timeout = self.installation.config.limits.ssh_silence
        # By lease id, a connection from `acquire`. `connect` takes it, or else `release_and_delete`.
        self._acquired_connections: dict[str, SshConnection] = {}

    def can_adopt_config(self, config: PoolConfig) -> bool:
        """Whether a reload may assign `config` to this object. Otherwise new tasks get a new object."""
        is_custom = self.config.driver not in DRIVERS  # its constructor may have read any key
        return type(config) is type(self.config) and all(
            getattr(config, key.name) == getattr(self.config, key.name)
            for key in dataclasses.fields(config)
            if is_custom or key.name not in SELECTION_KEYS
        )

    @abstractmethod
    def acquire(
        self, lease: Lease, requirements: BuilderRequirements, cancellation: CancellationToken
    ) -> Host:
        """Allocate a builder. Called once per lease, after its row is stored. `release` always follows."""

    @abstractmethod
    def connect(self, lease: Lease, cancellation: CancellationToken) -> SshConnection:
        """Return a connection whose `directory` is the lease's work directory. Any process may call it."""

    def connect_as_root(self, lease: Lease, cancellation: CancellationToken) -> SshConnection:
        """Return a connection without a `directory`, for installing a Copr user's SSH key."""
        raise TaskEnded(Code.UNSUPPORTED, f"Pool {self.config.name} cannot let users log in to its builders")

    def mount_layers(
        self, lease: Lease, session: RootSession, layers: list[Layer], cancellation: CancellationToken
    ) -> list[str]:
        """Make the layers of a clean root visible in the builder, and return their paths. Safe to repeat."""
        raise NotImplementedError

    def run_probe(self, connection: SshConnection, command: str) -> str:
        """Return the output of a command that only inspects a builder's installed programs."""
        return connection.run(command)

    def check_builder(self, lease: Lease) -> None:  # noqa: B027
        """Called every few seconds during the build. May raise BuilderLost or TaskEnded."""

    def describe_full_disk(self, connection: SshConnection) -> str | None:
        """Called after a failure. A message replaces its reason by `disk_full`, with no other attempt."""
        return None

    def start_monitoring(self) -> None:  # noqa: B027
        """Start threads that watch the builders. Each worker process calls it before it uses the database."""

    def stop_builder(self, lease: Lease, reason: Reason) -> None:  # noqa: B027
        """Kill the build at once, without waiting and without the database. `release` follows."""

    def get_stop_reason(self, lease: Lease) -> Reason | None:
        """Return why the pool has stopped a builder that is lost. Its task then ends and is not retried."""
        return None

    def record_failure(self, lease: Lease) -> None:  # noqa: B027
        """Called if the builder was lost or unusable. `release` follows."""

    @abstractmethod
    def release(self, lease: Lease) -> None:
        """Kill the lease's processes and free its builder, without a long wait. Raise to be retried later.

        It may be called twice, and for a lease whose `acquire` did not finish.
        """

    def run_maintenance(self) -> None:  # noqa: B027
        """Called every few seconds, in one worker process of each host."""

    def list_health_targets(self) -> list[str]:
        """Return the names of what `rpmsmith doctor` checks separately. "" is the whole pool."""
        return [""]

    def check_health(self, target: str) -> str:
        """For `rpmsmith doctor`: describe what works, or raise CheckError or CheckWarning.

        A daemon may be running, so it must not take one of the daemon's builders or write to the database.
        """
        return f"driver {self.config.driver} loads; no builder was taken"

    def report_loss(self, lease: Lease, error: BuilderLost) -> None:
        """Store `error` as the last error of the lease's host, and call `record_failure`."""
        host = hosts.get_lease_host(self.key, lease.handle)
        if not self.config.list_hosts() or lease.handle.get("host"):
            self.database.write_with_retry(lambda session: hosts.record_error(session, host, str(error)))
        self.record_failure(lease)

    def update_handle(self, lease: Lease, **values: Any) -> None:
        """Store `values` in `lease.handle`, for `connect` and `release`.

        If the lease has lost its task, store them anyway so that it can be released, and raise ClaimLost.
        """
        lease.handle = {**lease.handle, **values}

        def store_handle(session: Session) -> bool:
            row = session.get(Lease, lease.id) or Lease(id=lease.id, pool=lease.pool)
            row.handle, row.changed_at = lease.handle, time.time()
            session.add(row)
            return row.task_id is not None

        if not self.database.write_with_retry(store_handle):
            raise ClaimLost

    def release_and_delete(self, lease: Lease) -> None:
        """Release a lease that no longer belongs to a task, and delete its row."""
        if unused_connection := self._acquired_connections.pop(lease.id, None):
            unused_connection.close()
        self.release(lease)

        def delete_row(session: Session) -> None:
            row = session.get(Lease, lease.id)
            if row and row.handle == lease.handle:
                session.delete(row)

        self.database.write_with_retry(delete_row)


def create_pool(config: PoolConfig, database: Database) -> Pool:
    pool_class: type[Pool] = load_pool_class(config.driver)
    return pool_class(config, database)
