"""Runs a claimed task in its slot or, after several workers have died with it, in a process of its own."""

import os
import threading
from contextlib import suppress
from functools import partial

from rpmsmith_backend.scheduling import recovery
from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.system import supervisor
from rpmsmith_backend.system.daemon_log import LogLabels, set_log_labels
from rpmsmith_worker.claims.task_claim import TaskClaim
from rpmsmith_worker.context.services import WorkerServices
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import ClaimLost
from rpmsmith_worker.pipeline.runner import Pipeline

MAX_CRASH_COUNT = 3


def run_task(services: WorkerServices, task_id: int, slot: str, *, is_isolated: bool = False) -> None:
    services = services.create_snapshot()
    with suppress(ClaimLost), services.claim_monitor.monitor_task(task_id, slot) as cancellation:
        while True:
            claim = TaskClaim(services.database, services.redis_client, task_id, slot)
            set_log_labels(partial(_get_log_labels, claim))
            context = TaskContext(services, claim, cancellation)
            pipeline = Pipeline(context)
            if claim.row.crashes >= MAX_CRASH_COUNT:
                message = f"The task crashed or froze its worker {claim.row.crashes} times"
                return pipeline.finish_stage.abort_task(Reason(Code.WORKER_CRASHED, message))
            try:
                if is_isolated or claim.row.crash_score < recovery.ISOLATION_THRESHOLD:
                    return pipeline.run()
                _run_in_child_process(services, claim)
            except ClaimLost:
                raise
            except Exception as error:
                return pipeline.finish_stage.abort_task(context.convert_to_reason(error))


def _get_log_labels(claim: TaskClaim) -> LogLabels:
    return LogLabels(claim.row.build.project, claim.row.key, claim.row.stage)


def _run_in_child_process(services: WorkerServices, claim: TaskClaim) -> None:
    installation = services.installation
    child = supervisor.define_python_child(
        "task", "rpmsmith_worker.runtime.task_runner", installation, services.echo, claim.row.id, claim.slot
    )
    supervisor.run_child(child, installation.config.workers.lease_seconds, threading.Event())
    # If the claim is still valid, the child exited before it had finished the task.
    claim.record_crash()


def main() -> None:
    installation, echo, (task_id, slot) = supervisor.initialize_child()
    run_task(WorkerServices(installation, echo), task_id, slot, is_isolated=True)
    os._exit(0)


if __name__ == "__main__":
    main()
