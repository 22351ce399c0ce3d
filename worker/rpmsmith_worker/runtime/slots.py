"""rq workers as threads. A job holds only a row's id and its fencing token."""

import logging
import os
import socket
import threading
import time
from contextlib import suppress
from contextvars import copy_context

from redis import RedisError
from rq import SimpleWorker
from rq.serializers import JSONSerializer
from rq.timeouts import BaseDeathPenalty
from sqlalchemy import select
from tenacity import before_sleep_log, retry, wait_exponential

from rpmsmith_backend.store import redis_client
from rpmsmith_backend.store.tables import Action, Task
from rpmsmith_backend.system.daemon_log import LogLabels, set_log_labels
from rpmsmith_osutil.threads import start_thread
from rpmsmith_worker.actions.runner import run_action
from rpmsmith_worker.claims.claim import claim_row
from rpmsmith_worker.context.services import WorkerServices
from rpmsmith_worker.runtime.task_runner import run_task

log = logging.getLogger(__name__)

RESTART_DELAY = 0.2
_slot_state = threading.local()


def run_job(kind: redis_client.JobKind, row_id: int, token: int) -> None:
    """The function that `redis_client.JOB` names. Until the row is claimed, the scheduler offers it again."""
    services: WorkerServices = _slot_state.services
    if slot := claim_row(services.database, Task if kind == "task" else Action, row_id, token):
        copy_context().run(_run_claimed_row, services, kind, row_id, slot)  # the log labels end with it


# rq would discard an exception, and the row would stay claimed by a slot that no longer runs it.
@retry(wait=wait_exponential(max=60), before_sleep=before_sleep_log(log, logging.ERROR, exc_info=True))
def _run_claimed_row(services: WorkerServices, kind: redis_client.JobKind, row_id: int, slot: str) -> None:
    if kind == "task":
        return run_task(services, row_id, slot)
    query = select(Action.scope).where(Action.id == row_id, Action.owner != "")
    labels = LogLabels(
        services.database.read_with_retry(lambda session: session.scalar(query)), f"action-{row_id}"
    )
    set_log_labels(lambda: labels)
    return run_action(services, row_id, slot)


def start_slots(services: WorkerServices, kind: redis_client.JobKind, worker_id: str, count: int) -> None:
    # The slots have their own client, since rq raises its timeouts to minutes.
    redis = redis_client.connect_redis(services.installation)
    redis.connection_pool.max_connections = 2 * count + 10

    def run_slot() -> None:
        _slot_state.services = services
        while True:
            with suppress(RedisError):
                queue = redis_client.get_queue(redis, kind, worker_id)
                # prepare_for_work would list all of Redis's clients, once for each slot.
                worker = _ThreadWorker(
                    [queue], connection=redis, serializer=JSONSerializer, prepare_for_work=False
                )
                worker.hostname, worker.pid = socket.gethostname(), os.getpid()
                worker.work(logging_level="CRITICAL")
            time.sleep(RESTART_DELAY)

    for index in range(count):
        start_thread(f"{kind}-slot-{index}", run_slot)


class _NoDeathPenalty(BaseDeathPenalty):
    """The pipeline enforces its own timeouts. rq's need signals, which a thread does not receive."""

    def setup_death_penalty(self) -> None:
        pass

    def cancel_death_penalty(self) -> None:
        pass


class _ThreadWorker(SimpleWorker):
    death_penalty_class = _NoDeathPenalty
    max_connection_wait_time = 1.0

    def _install_signal_handlers(self) -> None:
        """Only the main thread can. rq has no public switch, so its version is pinned and this is tested."""

    def subscribe(self) -> None:
        """No rq commands are sent, so no thread and no connection need to wait for them."""

    def procline(self, message: str) -> None:
        pass
