"""Wait for a build to end, and map its state to an exit status."""

import sys

from rpmsmith_backend.formatting import format_state_detail
from rpmsmith_backend.responses import BuildInfo
from rpmsmith_backend.states import FINAL, State
from rpmsmith_cli.client import Client
from rpmsmith_cli.display import StatusLine
from rpmsmith_cli.log_merger import LogMerger

# The seconds between two polls of a pending task. Its log appears at most a tenth of its wait late.
MIN_POLL_INTERVAL, MAX_POLL_INTERVAL, BACKOFF_FACTOR = 0.25, 30, 1.1


def wait_quietly(client: Client, build_id: int) -> BuildInfo:
    """Wait for the build. Show a status line if stderr is a terminal, and nothing otherwise."""
    if not sys.stderr.isatty():
        return client.wait(build_id)
    line = StatusLine()
    try:
        while (build := client.build(build_id, wait=0.5))["state"] not in FINAL:
            line.show(
                f"Build {build_id}: "
                + "; ".join(f"{task['state']}, {format_state_detail(task)}" for task in build["tasks"])
            )
    finally:
        line.clear()
    return build


def wait_with_log(client: Client, build: BuildInfo) -> BuildInfo:
    for index, chroot in enumerate(task["chroot"] for task in build["tasks"]):
        line, wait = StatusLine(), MIN_POLL_INTERVAL
        while (task := client.build(build["id"], wait=wait)["tasks"][index])["state"] == State.PENDING:
            line.show(f"Waiting: {task['waiting']}")
            wait = min(wait * BACKOFF_FACTOR, 1 if sys.stderr.isatty() else MAX_POLL_INTERVAL)
        line.clear()
        LogMerger(client, build["id"], chroot).follow_task()
    return client.wait(build["id"])


def get_exit_status(build: BuildInfo) -> int:
    return int(build["state"] in (State.FAILED, State.CANCELED))
