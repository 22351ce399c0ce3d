"""A worker process: it registers, starts its slots, and sends heartbeats until it receives SIGTERM."""

import gc
import logging
import os
import secrets
import signal
import time
from collections import Counter
from contextlib import suppress

from sqlalchemy.orm import Session

from rpmsmith_backend.errors import ConfigError
from rpmsmith_backend.scheduling import recovery
from rpmsmith_backend.store import hosts, schema
from rpmsmith_backend.store.database import OUTAGE_ERRORS, get_database_time
from rpmsmith_backend.store.redis_client import JobKind
from rpmsmith_backend.store.tables import HostRow, Worker
from rpmsmith_backend.system.storage_health import describe_storage_problem
from rpmsmith_backend.system.supervisor import ChildSettings, initialize_child, receive_updates
from rpmsmith_backend.tasks.origins import INTERACTIVE_CAPACITY
from rpmsmith_osutil.locks import try_lock
from rpmsmith_osutil.signals import create_signal_event
from rpmsmith_osutil.threads import start_thread
from rpmsmith_worker.context.services import WorkerServices
from rpmsmith_worker.runtime.cleanup import start_cleanup
from rpmsmith_worker.runtime.slots import start_slots

log = logging.getLogger("rpmsmith_worker.runtime.main")


class WorkerProcess:
    def __init__(self, services: WorkerServices, worker_id: str, slot_count: int) -> None:
        self._services, self._id, self._slot_count = services, worker_id, slot_count
        self._thread_counts = Counter[JobKind]()

    def run(self) -> None:
        services, database = self._services, self._services.database
        for pool in services.pools.values():
            pool.start_monitoring()
        self._start_missing_slots()
        receive_updates(self._apply_update)
        try:
            schema.wait_for_migration(database)
        except ConfigError as error:
            log.error("The worker cannot start: %s", error)
            os._exit(1)
        database.write_with_retry(self._register)
        services.redis_client.notify_change()
        start_cleanup(services)
        while database.write_with_retry(self._send_heartbeat, is_urgent=True):
            time.sleep(services.installation.config.workers.lease_seconds / 6)
        log.error("This worker's lease has expired, and its tasks belong to another worker")
        os._exit(1)

    def _apply_update(self, settings: ChildSettings) -> None:
        """Running tasks are not affected. Surplus slots stay idle: the scheduler assigns them nothing."""
        for pool in self._services.apply_config(settings.installation.config):
            pool.start_monitoring()
        (self._slot_count,) = settings.arguments
        self._start_missing_slots()
        # After an outage, the next heartbeat stores the change.
        with suppress(*OUTAGE_ERRORS), self._services.database.begin_write() as session:
            if schema.is_current(session):
                self._send_heartbeat(session)
        self._services.redis_client.notify_change()

    def _start_missing_slots(self) -> None:
        action_slot_count = self._services.installation.config.workers.action_slots
        required_counts = Counter[JobKind](
            {"task": self._slot_count + INTERACTIVE_CAPACITY, "action": action_slot_count}
        )
        for kind, count in (required_counts - self._thread_counts).items():
            start_slots(self._services, kind, self._id, count)
        self._thread_counts |= required_counts

    def _register(self, session: Session) -> None:
        host = self._services.installation.config.host_name
        session.merge(self._update_row(session, Worker(id=self._id, host=host, pid=os.getpid())))
        if session.get(HostRow, host):
            hosts.mark_up(session, host)

    def _send_heartbeat(self, session: Session) -> bool:
        if row := session.get(Worker, self._id):
            self._update_row(session, row)
        return row is not None

    def _update_row(self, session: Session, row: Worker) -> Worker:
        installation = self._services.installation
        pools = [pool for pool in self._services.pools.values() if not pool.is_retired]
        row.heartbeat_at = get_database_time(session)
        row.slots, row.action_slots = self._slot_count, installation.config.workers.action_slots
        row.pools = [pool.config.describe(pool.key) for pool in pools]
        row.pool_hosts = {pool.key: pool.config.list_hosts() for pool in pools}
        row.paused = describe_storage_problem(installation, include_builders=True)
        return row


def main() -> None:
    installation, echo, (slot_count,) = initialize_child(receives_updates=False)
    worker_id = secrets.token_hex(6)
    liveness_lock = try_lock(installation.get_worker_lock(worker_id))  # noqa: F841 (held until this process dies)
    services, stop = WorkerServices(installation, echo), create_signal_event(signal.SIGTERM)
    gc.freeze()  # or each full collection scans all modules, and stalls every slot
    start_thread("heartbeat", WorkerProcess(services, worker_id, slot_count).run)
    stop.wait()
    with suppress(*OUTAGE_ERRORS), services.database.begin_write() as session:
        recovery.deregister_worker(session, worker_id, crashed=False)
    services.redis_client.delete_queues(worker_id)
    services.redis_client.notify_change()
    os._exit(0)  # the slots stop where they are, just as after a crash


if __name__ == "__main__":
    main()
