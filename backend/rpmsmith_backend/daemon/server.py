"""The daemon's main process: the API, the scheduler and the periodic jobs."""

import asyncio
import gc
import logging
import socket
import threading
import time
from contextlib import suppress

import uvicorn
from sqlalchemy import select
from starlette.types import Receive, Scope, Send

from rpmsmith_backend.api.app import create_app
from rpmsmith_backend.api.context import Context
from rpmsmith_backend.builds import internal_builds
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.copr.action_rows import delete_unstarted_actions
from rpmsmith_backend.daemon.disk_usage import DiskUsageMeter
from rpmsmith_backend.daemon.reloading import ConfigReloader
from rpmsmith_backend.daemon.repository_scanner import RepositoryScanner
from rpmsmith_backend.errors import Unavailable
from rpmsmith_backend.projects import action_queue, catalog, ownership, relocation, visibility
from rpmsmith_backend.projects.key_changes import KeyChangeResumer
from rpmsmith_backend.projects.publish_schedule import PublishScheduler
from rpmsmith_backend.scheduling import recovery
from rpmsmith_backend.scheduling.scheduler import Scheduler
from rpmsmith_backend.shell_protocol import MAX_PAYLOAD_SIZE
from rpmsmith_backend.states import ACTIVE, UNFINISHED, Origin, State
from rpmsmith_backend.store import audit, schema, tokens, uploads
from rpmsmith_backend.store.database import OUTAGE_ERRORS, Database, describe_cause, set_value
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_backend.store.spare_space import maintain_spare_space
from rpmsmith_backend.store.tables import Action, Delivery, Lease, Message, Task
from rpmsmith_backend.system.storage_health import describe_corruption
from rpmsmith_backend.tasks import outbox, usage
from rpmsmith_backend.tasks.deliveries import drop_removed_brokers
from rpmsmith_backend.tasks.origins import FRONTEND_ERROR
from rpmsmith_osutil.files import remove_abandoned_writes
from rpmsmith_osutil.threads import start_thread

log = logging.getLogger(__name__)

# Seconds without activity after which an on-demand daemon exits. The longer timeout applies while messages
# are unsent or builders unreleased, which the next daemon would otherwise handle.
IDLE_TIMEOUT, IDLE_TIMEOUT_WITH_CLEANUP = 10, 60
PERIODIC_JOB_INTERVAL = 3600
STARTUP_RETRY_INTERVAL = 2


class Server:
    def __init__(
        self,
        installation: Installation,
        stop_event: threading.Event,
        reloader: ConfigReloader,
        *,
        on_demand: bool,
    ) -> None:
        self.installation, self.stop_event, self.on_demand = installation, stop_event, on_demand
        self.database, self.redis_client = Database(installation), RedisClient(installation)
        self.scheduler = Scheduler(self.database, self.redis_client)
        self.context = Context(self.database, self.redis_client, self.scheduler, reloader)
        self._open_request_count = 0

    def prepare_database(self) -> None:
        """Try to migrate and recover. An outage is stored, so that the API can report it."""
        try:
            if self.installation.corruption_marker.exists():
                self.database.verify_integrity()
            self._migrate_and_recover()
            self.context.startup_error = None
        except OUTAGE_ERRORS as error:
            cause = describe_corruption(self.installation) or describe_cause(error)
            if self.on_demand:
                raise Unavailable(f"cannot open the database: {cause}") from None
            if not self.context.startup_error:
                log.warning("Waiting for the database: %s", cause)
            self.context.startup_error = error

    def record_reload(self, is_applied: bool) -> None:
        if not self.context.startup_error:
            with suppress(*OUTAGE_ERRORS), self.database.begin_write() as session:
                audit.add_entry(
                    session, "reload_config", "SIGHUP", audit.SUCCEEDED if is_applied else audit.REJECTED
                )

    def _migrate_and_recover(self) -> None:
        with self.database.begin_write() as session:
            schema.migrate(session)
            ownership.check_ids(session)
            tokens.create_initial_token(session)
            for worker in recovery.list_lost_workers(session, expire=False):
                recovery.deregister_worker(session, worker.id, crashed=True)
            delete_unstarted_actions(session)
            drop_removed_brokers(session)
            visibility.reconcile_projects(session)
            # The frontend may have withdrawn the tasks that were queued before this start.
            initial_error = "the frontend's queue has not been listed yet; `rpmsmith serve` does that"
            set_value(session, FRONTEND_ERROR, initial_error if self.installation.config.copr else None)
        catalog.import_projects(self.database)
        relocation.update_urls(self.database)

    def run(self, unix_listener: socket.socket, tcp_listener: socket.socket | None) -> None:
        address = f" on http://{_format_address(tcp_listener)}" if tcp_listener else ""
        log.info("Serving %s%s", self.installation.state_dir, address)
        if not self.installation.config.bus.brokers:
            log.info("No broker is configured (bus.config), so messages are only recorded")
        listeners = [unix_listener, tcp_listener] if tcp_listener else [unix_listener]
        # Outside the main thread, uvicorn leaves the daemon's signal handlers in place.
        http_thread = start_thread("http", lambda: asyncio.run(self._serve_http(listeners)))
        while self.context.startup_error and not self.stop_event.wait(STARTUP_RETRY_INTERVAL):
            self.prepare_database()
        if not self.context.startup_error:
            start_thread("scheduler", self.scheduler.run)
            start_thread("spare-space", lambda: maintain_spare_space(self.installation))
            start_thread("periodic-jobs", self._run_periodic_jobs)
            meter = DiskUsageMeter(self.database)
            self.redis_client.subscribe(lambda _: meter.wake.set())
            start_thread("disk-usage", meter.run)
            start_thread("key-changes", KeyChangeResumer(self.database).run)
            start_thread("publish-schedule", PublishScheduler(self.database).run)
            start_thread("repository-scanner", RepositoryScanner(self.database).run)
        http_thread.join()

    async def _serve_http(self, listeners: list[socket.socket]) -> None:
        self.context.start()
        app = create_app(self.context)
        gc.freeze()  # or each full collection scans all modules, and stalls requests for 100 ms

        async def count_requests(scope: Scope, receive: Receive, send: Send) -> None:
            self._open_request_count += 1
            try:
                await app(scope, receive, send)
            finally:
                self._open_request_count -= 1

        config = uvicorn.Config(
            count_requests,
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="websockets-sansio",
            ws_max_size=1 + MAX_PAYLOAD_SIZE,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # a client whose output is blocked answers late
            proxy_headers=False,
            timeout_graceful_shutdown=1,
        )
        http_server = uvicorn.Server(config)
        serve_task = asyncio.create_task(http_server.serve(listeners))
        active_at = time.monotonic()
        while not self.stop_event.is_set() and not serve_task.done():
            await asyncio.sleep(0.2)
            if self.on_demand:
                now = time.monotonic()
                active_at = now if self._open_request_count else max(active_at, self.context.changed_at)
                if now - active_at > IDLE_TIMEOUT and not await asyncio.to_thread(
                    self._has_work, include_cleanup=now - active_at < IDLE_TIMEOUT_WITH_CLEANUP
                ):
                    break
        http_server.should_exit = True
        self.context.close()
        await serve_task

    def _has_work(self, *, include_cleanup: bool) -> bool:
        if describe_corruption(self.installation):
            return False  # a restore needs the daemon's lock
        pending_native_tasks = select(Task.id).filter_by(state=State.PENDING, origin=Origin.NATIVE)
        queries = [
            pending_native_tasks,
            select(Task.id).where(Task.state.in_(ACTIVE)),
            select(Action.id).where(Action.state.in_(UNFINISHED)),
            select(Lease.task_id).where(Lease.kept_until.is_not(None)),
        ]
        if include_cleanup:
            queries += [select(Message.id).filter_by(delivery=Delivery.WAITING), select(Lease.task_id)]
        try:
            with self.database.begin_read() as session:
                return any(session.execute(query.limit(1)).first() for query in queries)
        except OUTAGE_ERRORS:
            return True

    def _run_periodic_jobs(self) -> None:
        while True:
            try:
                self.database.write_with_retry(action_queue.enqueue_daily_actions)
                for delete_batch in (outbox.delete_expired_messages, audit.delete_expired_entries):
                    while self.database.write_with_retry(delete_batch):
                        time.sleep(0.1)  # lets other writers proceed
                self.database.write_with_retry(internal_builds.delete_expired_builds)
                self.database.write_with_retry(usage.insert_missing_rows)
                uploads.delete_expired_uploads(self.database)
                self.context.upload_quota.load_usage()
                for directory in self.installation.keys.iterdir():
                    remove_abandoned_writes(directory)
            except OSError as error:
                log.warning("Cannot remove expired uploads or temporary files: %s", error)
            time.sleep(PERIODIC_JOB_INTERVAL)
            with suppress(*OUTAGE_ERRORS):
                catalog.import_projects(self.database)


def _format_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
