"""A fixed list of hosts, which are reached over SSH and reused.

The leases record which hosts are in use. A key-value entry has their owners, and `hosts` their health.
"""

import hashlib
import secrets
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import paramiko
from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.config.pools import HOST_OWNERS, PoolConfig, SshPoolConfig
from rpmsmith_backend.states import Code
from rpmsmith_backend.store import hosts
from rpmsmith_backend.store.database import Database, get_database_time, get_value, set_value
from rpmsmith_backend.store.tables import HostRow, Lease
from rpmsmith_worker.builders.base import BuilderRequirements, Host
from rpmsmith_worker.builders.health import (
    CHECK_TIMEOUT,
    CheckError,
    cancel_after,
    probe_build_tool,
    require_programs,
    suggest_remedy,
)
from rpmsmith_worker.builders.remote_pool import RemotePool
from rpmsmith_worker.builders.ssh_config import SshConfig
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, ClaimLost, TaskEnded
from rpmsmith_worker.remote.ssh import SshCredentials

POLL_INTERVAL = 0.25
MAX_CONCURRENT_CHECKS = 16


@dataclass(frozen=True)
class HostAvailability:
    """The pool's hosts, for one owner."""

    allowed: list[str]
    enabled: list[str]  # of those, the ones that are not disabled
    healthy: list[str]  # of those, the ones that a task may try now
    free: list[str]  # of those, the ones below their capacity, best first


class SshPool(RemotePool):
    config: SshPoolConfig

    def __init__(self, config: PoolConfig, database: Database) -> None:
        super().__init__(config, database)
        self._created_at = time.monotonic()

    def acquire(
        self, lease: Lease, requirements: BuilderRequirements, cancellation: CancellationToken
    ) -> Host:
        """An unreachable or unfit host counts as an attempt of the task only if no other host is left."""
        self.reject_mounts(requirements)
        failed_hosts = set[str]()
        while True:
            host = self._wait_for_host(lease, requirements, cancellation)
            try:
                self._prepare_host(lease, cancellation)
            except BuilderLost as error:
                self.report_loss(lease, error)
                self.update_handle(lease, host=None, used=False)
                failed_hosts.add(host)
                if failed_hosts.issuperset(
                    self.database.read_with_retry(partial(self._get_availability, requirements)).healthy
                ):
                    error.args = (f"{host}: {error}",)
                    raise
                requirements.log.warning(f"Setting host {host} aside: {error}")
            else:
                self.database.write_with_retry(partial(self._bind_host, host, requirements.owner))
                return Host(
                    f"{host}, pool={self.config.name}, lease={lease.id}", self.load_ssh_config(lease).address
                )

    def create_credentials(
        self, lease: Lease, ssh_config: SshConfig, keys: list[paramiko.PKey]
    ) -> SshCredentials:
        known_hosts = ssh_config.load_known_hosts()
        return SshCredentials(ssh_config.user, keys, known_hosts.is_trusted, known_hosts.types)

    def record_failure(self, lease: Lease) -> None:
        if host := lease.handle.get("host"):
            self.database.write_with_retry(
                lambda session: hosts.mark_down(session, host, self.config.set_aside)
            )

    def release(self, lease: Lease) -> None:
        if lease.handle.get("used"):
            try:
                with self.connect_to_host(lease, CancellationToken()) as connection:
                    self.clean_up_lease(connection, lease)
            except BuilderLost as error:
                # The release of a host that was removed from the pool is not retried.
                if lease.handle["host"] in self.config.hosts:
                    raise BuilderLost(f"{lease.handle['host']}: {error}") from None

    def run_maintenance(self) -> None:
        """Check the hosts that are due, so that a failure is found before a task meets it."""
        if not self.is_retired:
            with ThreadPoolExecutor(MAX_CONCURRENT_CHECKS, "host check") as executor:
                list(executor.map(self._check_host, self.database.read_with_retry(self._list_due_hosts)))

    def list_health_targets(self) -> list[str]:
        return list(self.config.hosts)

    def check_health(self, target: str) -> str:
        """Make a task's checks. The lease is not stored, since that would bind the host to an owner."""
        require_programs("ssh")
        config, lease = self.config, Lease(id=secrets.token_hex(8), handle={"host": target})
        options = f"-F {config.ssh_config} " if config.ssh_config else ""
        options += f"-l {config.user} " if config.user else ""
        with suggest_remedy(f"make `ssh {options}{target} true` work without a prompt, as this user"):
            return f"logged in; it has {self._probe_host(lease)}"

    def _probe_host(self, lease: Lease) -> str:
        """Describe the host's build tool, or raise BuilderLost or CheckError."""
        with (
            cancel_after(CHECK_TIMEOUT) as cancellation,
            self.connect_to_host(lease, cancellation) as connection,
        ):
            self.prepare_work_directory(connection, lease)
            self.clean_up_lease(connection, lease)
            return probe_build_tool(connection, self.config.recipe)

    def _list_due_hosts(self, session: Session) -> list[str]:
        """The first checks are delayed by one interval, so that a short-lived daemon logs in nowhere."""
        config, now = self.config, get_database_time(session)
        rows = {row.name: row for row in session.scalars(select(HostRow))}
        busy_hosts = {handle["host"] for handle in _list_active_handles(session)}
        has_started = time.monotonic() - self._created_at > config.check_interval

        def is_due(host: str) -> bool:
            if (row := rows.get(host)) and row.down_since is not None:
                return row.suspended_until <= now
            is_stale = not row or now - (row.checked_at or 0) > config.check_interval
            return has_started and is_stale and host not in busy_hosts

        return list(filter(is_due, config.hosts))

    def _check_host(self, host: str) -> None:
        # The id is constant, so that a check removes the directory that a killed one has left.
        identity = f"{self.installation.config.host_name} {self.installation.state_dir} {self.key} {host}"
        lease = Lease(
            id=hashlib.sha256(identity.encode()).hexdigest()[:16], handle={"host": host, "owner": ""}
        )
        try:
            self._probe_host(lease)
        except BuilderLost as error:
            self.report_loss(lease, error)
        except CheckError as error:
            self.report_loss(lease, BuilderLost(error.problem))
        else:
            self.database.write_with_retry(lambda session: hosts.mark_up(session, host))

    def _wait_for_host(
        self, lease: Lease, requirements: BuilderRequirements, cancellation: CancellationToken
    ) -> str:
        owner, logged_reason = requirements.owner, ""
        while True:
            availability = self.database.read_with_retry(partial(self._get_availability, requirements))
            if not availability.allowed:
                # Waiting would never end, and would use capacity that the hosts' owners need.
                raise TaskEnded(
                    Code.UNSUPPORTED,
                    f"Every host of pool {self.config.name} is bound to an owner other than {owner}. "
                    "The operator can add a host, or set host_owners or share_hosts",
                )
            if availability.free and (
                host := self.database.write_with_retry(partial(self._reserve_host, lease, requirements))
            ):
                lease.handle = {"host": host, "owner": owner}
                return host
            reason = "busy" if availability.healthy else "set aside after a failure"
            reason = reason if availability.enabled else "disabled"
            if reason != logged_reason:
                requirements.log.info(f"Waiting for a host: all that {owner} may use are {reason}")
            logged_reason = reason
            cancellation.sleep(POLL_INTERVAL)

    def _reserve_host(self, lease: Lease, requirements: BuilderRequirements, session: Session) -> str | None:
        row = session.get(Lease, lease.id)
        if not row or row.task_id is None:
            raise ClaimLost
        if not row.handle.get("host") and (free := self._get_availability(requirements, session).free):
            row.handle = {"host": free[0], "owner": requirements.owner}
        return row.handle.get("host")

    def _prepare_host(self, lease: Lease, cancellation: CancellationToken) -> None:
        """Clean up after each lease whose release has failed, and create this lease's work directory."""
        unreleased_leases = self.database.read_with_retry(
            lambda session: session.scalars(select(Lease).filter_by(pool=self.key, task_id=None)).all()
        )
        with ExitStack() as stack:
            connection = stack.enter_context(self.connect_to_host(lease, cancellation))
            for unreleased_lease in unreleased_leases:
                if unreleased_lease.handle.get("host") == lease.handle["host"]:
                    self.clean_up_lease(connection, unreleased_lease)
            self.update_handle(lease, used=True)
            self.prepare_work_directory(connection, lease)
            self._acquired_connections[lease.id] = connection
            stack.pop_all()

    def _bind_host(self, host: str, owner: str, session: Session) -> None:
        hosts.mark_up(session, host)
        if not self.config.share_hosts:
            set_value(session, HOST_OWNERS, {**get_value(session, HOST_OWNERS, {}), host: owner})

    def _get_availability(self, requirements: BuilderRequirements, session: Session) -> HostAvailability:
        config, now, owner = self.config, get_database_time(session), requirements.owner
        capacity = config.builds_per_host + requirements.extra_capacity
        bound_owners = get_value(session, HOST_OWNERS, {})
        rows = session.scalars(select(HostRow).where(HostRow.name.in_(config.hosts))).all()
        active_handles = _list_active_handles(session)
        load = Counter(handle["host"] for handle in active_handles)
        # A host is bound only after it has responded. Until then, its lease excludes other owners.
        foreign_hosts = {
            handle["host"] for handle in active_handles if handle["owner"] != owner and not config.share_hosts
        }
        allowed = config.list_allowed_hosts(owner, bound_owners)
        disabled = {row.name for row in rows if row.is_disabled}
        enabled = [host for host in allowed if host not in disabled]
        # A host that is down is left to the periodic check, unless the task has no other.
        down = {row.name: row.suspended_until for row in rows if row.down_since is not None}
        healthy = [host for host in enabled if host not in down]
        healthy = healthy or [host for host in enabled if down[host] <= now]
        free = [host for host in healthy if load[host] < capacity and host not in foreign_hosts]
        # An owner's own hosts come first, so that the unbound ones are left for others.
        unbound = config.list_allowed_hosts("", bound_owners)
        return HostAvailability(
            allowed, enabled, healthy, sorted(free, key=lambda host: (host in unbound, load[host]))
        )


def _list_active_handles(session: Session) -> list[dict[str, Any]]:
    """Return the handles of the tasks of every ssh pool, since two pools may list one host."""
    handles = session.scalars(select(Lease.handle).where(Lease.task_id.is_not(None)))
    return [handle for handle in handles if "owner" in handle]
