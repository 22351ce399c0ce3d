"""`--keep`: a failed task's builder stays leased, for shell sessions."""

from rpmsmith_backend.formatting import format_duration
from rpmsmith_backend.states import State
from rpmsmith_backend.tasks import kept_builders
from rpmsmith_worker.builders.health import CHECK_TIMEOUT, cancel_after
from rpmsmith_worker.builders.remote_pool import STOP_GRACE_PERIOD
from rpmsmith_worker.context.task_context import TaskContext


def is_keep_requested(context: TaskContext) -> bool:
    return "keep_time" in context.task.record


def try_keep_builder(context: TaskContext) -> bool:
    """Stop the job, and keep the builder if the task has failed and requests that. Safe to repeat."""
    task = context.task
    if not (is_keep_requested(context) and task.reason and task.reason.code.state is State.FAILED):
        return False
    lease = context.claim.find_lease()
    if not lease or not (pool := context.services.pools.get(lease.pool)):
        context.log.warning("No builder is kept, since the task no longer has one")
        return False
    try:
        # The task's own token may have been interrupted, as by its timeout.
        with (
            cancel_after(CHECK_TIMEOUT + STOP_GRACE_PERIOD) as cancellation,
            pool.connect(lease, cancellation) as connection,
        ):
            command = f"test -e job/started && {{ bash job/control stop {STOP_GRACE_PERIOD}; true; }}"
            status, _ = connection.run_unchecked(command, timeout=CHECK_TIMEOUT + STOP_GRACE_PERIOD)
    except Exception as error:
        context.log.warning(f"The builder is not kept: {error}")
        return False
    if status:
        context.log.warning("The builder is not kept, since the build has not started on it")
        return False
    context.claim.write(kept_builders.keep_lease)
    duration = format_duration(task.record["keep_time"])
    context.log.info(f"Keeping the builder for {duration}: rpmsmith shell {task.build_id} -r {task.chroot}")
    return True
