"""A task that has started waits for its storage to recover, as a pending task does."""

import time
from collections.abc import Callable
from contextlib import suppress

from rpmsmith_backend.errors import is_disk_full
from rpmsmith_backend.states import Blame, Code, Stage
from rpmsmith_backend.system import storage_health
from rpmsmith_backend.tasks.stages import STAGES
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.disk_reserve import BuilderDisk
from rpmsmith_worker.errors import ClaimLost, TaskEnded

POLL_INTERVAL = 1
MAX_RETRY_COUNT = 3  # after a write that failed for lack of space, on a disk that has space again


def run_with_storage_retry(context: TaskContext, run_stages: Callable[[], None]) -> None:
    """If `run_stages` fails while the storage is unusable, wait for the storage and call it again."""
    retry_count = 0
    while True:
        try:
            return run_stages()
        except ClaimLost:
            raise
        except Exception as error:
            if isinstance(error, TaskEnded) and error.reason.code.blame is not Blame.INFRASTRUCTURE:
                raise
            if not (problem := _find_storage_problem(context, error)):
                if not is_disk_full(error) or (retry_count := retry_count + 1) > MAX_RETRY_COUNT:
                    raise
                problem = f"a write failed: {error}"
        context.log.warning(f"Waiting, since {problem}")
        _wait_for_storage(context)


def _wait_for_storage(context: TaskContext) -> None:
    task, started_at = context.task, time.monotonic()
    context.cancellation.sleep(POLL_INTERVAL)
    while problem := _describe_problem(context):
        # This stage has no stage timeout, and its job keeps running while no slot follows it.
        if task.stage is Stage.BUILD and time.monotonic() - started_at > task.timeout:
            message = f"The task waited for its timeout of {task.timeout} seconds, since {problem}"
            raise TaskEnded(Code.STALLED, message)
        context.cancellation.sleep(POLL_INTERVAL)


def _find_storage_problem(context: TaskContext, error: Exception) -> str | None:
    if is_disk_full(error):
        return _describe_problem(context)
    return storage_health.describe_unwritable_directory(context.services.installation, include_builders=False)


def _describe_problem(context: TaskContext) -> str | None:
    """Space that the task itself uses counts as free, or a task that fills the disk would wait for itself."""
    installation = context.services.installation
    if problem := storage_health.describe_unwritable_directory(installation, include_builders=False):
        return problem
    pool = context.services.pools.get(str(context.task.pool))
    if pool and pool.local and STAGES[context.task.stage].needs_builder:
        # The task does not wait for itself, since sandboxes that take the reserve are removed.
        if BuilderDisk(installation).is_full():
            return f"the disk of {installation.builders} is full"
        shares_disk = installation.builders.stat().st_dev == installation.results.stat().st_dev
        if shares_disk and context.task.stage is not Stage.ALLOCATE:
            return None
    return storage_health.describe_low_disk_space(
        installation, include_builders=False, reclaimable_size=_measure_task_files(context)
    )


def _measure_task_files(context: TaskContext) -> int:
    size = 0
    for directory in filter(None, {context.staging_dir, context.own_staging_dir, context.result_dir}):
        for path in directory.rglob("*"):
            with suppress(FileNotFoundError):
                size += path.lstat().st_size
    return size
