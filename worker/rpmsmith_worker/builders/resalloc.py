"""VMs from a resalloc server. Tickets never expire, so each request is recorded before it is sent."""

import logging
import re
import time
from contextlib import suppress
from functools import partial
from itertools import islice

import paramiko
import yaml
from sqlalchemy import select
from tenacity import Retrying, retry_if_result, wait_exponential

from rpmsmith_backend.config.pools import HOST, PoolConfig, ResallocPoolConfig
from rpmsmith_backend.store import tickets
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Lease, Task
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.builders.base import BuilderRequirements, Host
from rpmsmith_worker.builders.health import CHECK_TIMEOUT, require_programs, suggest_remedy
from rpmsmith_worker.builders.remote_pool import RemotePool
from rpmsmith_worker.builders.resalloc_client import REQUEST_TIMEOUT, ResallocClient, ResallocFault
from rpmsmith_worker.builders.ssh_config import SshConfig
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, ClaimLost
from rpmsmith_worker.remote.ssh import SshCredentials

log = logging.getLogger(__name__)

# A pending ticket is polled after a quarter of the time that it has waited, within these limits.
MIN_POLL_INTERVAL, MAX_POLL_INTERVAL, POLL_BACKOFF = 0.1, 30, 1.25
TICKET_CHECK_INTERVAL = 15
RETRY_BACKOFF, MAX_RETRY_DELAY = 4, 300
SEARCH_PERIOD = 30  # seconds for which the server may still process a request that lost its response
MAX_CANDIDATE_COUNT = 20


class ResallocPool(RemotePool):
    config: ResallocPoolConfig

    def __init__(self, config: PoolConfig, database: Database) -> None:
        super().__init__(config, database)
        self._client = ResallocClient(self.config.url)
        self._checked_at: dict[str, float] = {}

    def acquire(
        self, lease: Lease, requirements: BuilderRequirements, cancellation: CancellationToken
    ) -> Host:
        self.reject_mounts(requirements)
        tags = sorted({"copr_builder", f"arch_{requirements.arch or 'noarch'}", *requirements.tags})
        with cancellation.pause_stage_timeout():
            if requirements.attempt > 1:
                delay = self.config.retry_delay * RETRY_BACKOFF ** min(requirements.attempt - 2, 32)
                cancellation.sleep(min(delay, MAX_RETRY_DELAY))
            cancellation.run(lambda: self._take_ticket(lease, tags, requirements.sandbox))
            ticket = lease.handle["ticket"]
            requirements.log.info(f"Waiting for resalloc ticket {ticket}, with tags {', '.join(tags)}")
            poll = Retrying(
                retry=retry_if_result(lambda output: output is None),
                wait=wait_exponential(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL, POLL_BACKOFF),
                sleep=cancellation.sleep,
            )
            collect = partial(cancellation.run, partial(self._collect_ticket, ticket))
            host, port, name = parse_spawn_output(poll(requirements.retry_during_outage, collect))
        self.update_handle(lease, host=host, port=port)
        return Host(f"ResallocHost, ticket_id={ticket}" + f", name={name}" * bool(name), host)

    def create_credentials(
        self, lease: Lease, ssh_config: SshConfig, keys: list[paramiko.PKey]
    ) -> SshCredentials:
        def is_trusted(key: paramiko.PKey) -> bool:
            if "host_key" not in lease.handle:
                self.update_handle(lease, host_key=key.get_base64())
            return bool(key.get_base64() == lease.handle["host_key"])

        return SshCredentials(ssh_config.user, keys, is_trusted)

    def check_builder(self, lease: Lease) -> None:
        now = time.monotonic()
        if now - self._checked_at.get(lease.id, -TICKET_CHECK_INTERVAL) >= TICKET_CHECK_INTERVAL:
            self._checked_at[lease.id] = now
            # The build does not need the server, and a cancel must not wait for it.
            with suppress(DependencyUnavailable):
                self._collect_ticket(lease.handle["ticket"], timeout=1)

    def record_failure(self, lease: Lease) -> None:
        """resalloc prefers a VM that the sandbox has used, so only an open ticket keeps a retry from it."""
        if "host" in lease.handle:
            with suppress(BuilderLost, ClaimLost):  # resalloc has withdrawn the VM itself
                with suppress(DependencyUnavailable):
                    self._collect_ticket(lease.handle["ticket"], timeout=1)
                self.update_handle(lease, set_aside={"task": lease.task_id, "since": time.time()})

    def release_and_delete(self, lease: Lease) -> None:
        """The row stays for the periodic cleanup while its ticket is set aside, or is being searched for."""
        if tickets.is_request_open(lease):
            if lease.task_id is not None or not self._find_lost_ticket(lease):
                return
        elif self._is_set_aside(lease):
            return
        super().release_and_delete(lease)

    def release(self, lease: Lease) -> None:
        self._checked_at.pop(lease.id, None)
        if lease.handle.get("used"):
            with suppress(BuilderLost), self.connect_to_host(lease, CancellationToken()) as connection:
                self.clean_up_lease(connection, lease)
        if ticket := lease.handle.get("ticket"):
            self._client.close_ticket(ticket)

    def check_health(self, target: str) -> str:
        """Take no ticket, since it would use up a VM."""
        require_programs("ssh")
        with suggest_remedy("start resalloc-server, or correct the pool's url"):
            self._client.find_ticket(0, CHECK_TIMEOUT)
        return "the resalloc server responds; no VM was taken"

    def _take_ticket(self, lease: Lease, tags: list[str], sandbox: str) -> None:
        """After a cancel this continues in the background, and the periodic cleanup closes the ticket."""
        after_ticket = self._client.find_newest_id()
        try:
            self.update_handle(lease, after_ticket=after_ticket, sandbox=sandbox)
            ticket = self._client.take_ticket(tags, sandbox)
        except ResallocFault, ClaimLost:
            self.update_handle(lease, after_ticket=None)  # no ticket was issued
            raise
        self.update_handle(lease, ticket=ticket)

    def _collect_ticket(self, ticket_id: int, timeout: float = REQUEST_TIMEOUT) -> bytes | None:
        """Return the spawn script's output, or None while the ticket has no VM."""
        if not (ticket := self._client.find_ticket(ticket_id, timeout)):
            raise BuilderLost(f"resalloc no longer knows ticket {ticket_id}")
        if ticket.is_closed or ticket.has_failed:
            problem = "was closed by another client" if ticket.is_closed else "has lost its VM"
            raise BuilderLost(f"resalloc ticket {ticket_id} {problem}")
        return ticket.output

    def _is_set_aside(self, lease: Lease) -> bool:
        """Only while the task may need another VM, so that failing tasks cannot occupy the whole pool."""
        entry = lease.handle.get("set_aside")
        if not entry or not 0 <= time.time() - entry["since"] < self.config.set_aside:
            return False
        query = select(Task.pool).filter_by(id=entry["task"], reason_code=None)
        return self.database.read_with_retry(lambda session: session.scalar(query)) == self.key

    def _find_lost_ticket(self, lease: Lease) -> bool:
        """Search the open tickets after the request that no lease has. Return False to search again.

        The server does not tell whose a ticket is, so the first is adopted only with `exclusive_server`.
        """
        configs = (each for each in self.installation.config.pools if isinstance(each, ResallocPoolConfig))
        pools = [self.key, *(each.name for each in configs if each.url == self.config.url)]
        deadline = lease.changed_at + SEARCH_PERIOD
        # Checked first: a request that ends during the search may have prevented an adoption.
        is_last_search = time.time() > deadline and not self.database.read_with_retry(
            partial(tickets.has_live_request, pools=pools, since=deadline)
        )
        if not self.config.exclusive_server:
            return is_last_search and not self._update_candidates(lease, pools)
        for ticket_id in self._client.list_open_ids(lease.handle["after_ticket"]):
            adopt = partial(tickets.adopt_ticket, lease=lease, ticket_id=ticket_id, pools=pools)
            if self.database.write_with_retry(adopt):
                if self._client.is_open(ticket_id):
                    log.warning("Closing resalloc ticket %s, whose request lost its response", ticket_id)
                    lease.handle = {**lease.handle, "ticket": ticket_id}
                    return True
                with suppress(ClaimLost):  # its own lease has just closed it
                    self.update_handle(lease)
        return is_last_search

    def _update_candidates(self, lease: Lease, pools: list[str]) -> list[int]:
        """Store and return the open tickets that may be the lost one. Other clients close theirs in time."""
        if (previous_ids := lease.handle.get("candidates")) is None:
            open_ids = self._client.list_open_ids(lease.handle["after_ticket"])
        else:
            open_ids = filter(self._client.is_open, previous_ids)
        held_ids = self.database.read_with_retry(partial(tickets.list_held_ids, pools=pools))
        ids = list(islice((each for each in open_ids if each not in held_ids), MAX_CANDIDATE_COUNT))
        if ids and ids != previous_ids:
            log.warning(
                "A request for sandbox %s lost its response. Close its resalloc ticket, if it is among %s",
                lease.handle.get("sandbox"),
                ", ".join(map(str, ids)),
            )
            self.database.write_with_retry(partial(tickets.store_candidates, lease=lease, ticket_ids=ids))
        return ids


def parse_spawn_output(output: bytes) -> tuple[str, int | None, str]:
    """Return the host, port and name from `output`: YAML, or only a host on the first line."""
    text = output.decode(errors="replace")
    first_line = text.partition("\n")[0].strip()
    with suppress(yaml.YAMLError, TypeError, KeyError, ValueError):
        # This loader keeps every value as text, so that an address cannot turn into a number.
        values = yaml.load(text, yaml.BaseLoader) if first_line == "---" else {"host": first_line}
        host, port = values["host"], int(values.get("ssh_port") or 0)
        if re.fullmatch(HOST, host) and 0 <= port < 2**16:
            return host, port or None, str(values.get("name", ""))[:200]
    raise BuilderLost(f"resalloc's description of the VM names no usable host: {text[:200]!r}")
