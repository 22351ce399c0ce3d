"""The deadline of a task's build. It survives a restart, and a step of the wall clock does not move it."""

import time

from rpmsmith_backend.store.tables import Task
from rpmsmith_osutil.boot import get_boot_id


def store_deadline(task: Task, timeout: float) -> None:
    task.deadline = time.time() + timeout
    task.monotonic_deadline, task.deadline_boot_id = time.monotonic() + timeout, get_boot_id()


def load_deadline(task: Task, timeout: float) -> float:
    """Return the deadline as a value of `time.monotonic`, at most `timeout` seconds from now.

    Only the wall clock is valid on another host or after a reboot, which a remote builder survives.
    """
    now = time.monotonic()
    if task.monotonic_deadline is not None and task.deadline_boot_id == get_boot_id():
        return min(task.monotonic_deadline, now + timeout)
    return now + min(task.deadline - time.time(), timeout)
