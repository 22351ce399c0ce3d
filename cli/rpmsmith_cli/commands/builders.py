"""`builders` and `tickets`."""

import time
from argparse import Namespace

from rpmsmith_backend.formatting import format_duration
from rpmsmith_backend.responses import BuilderInfo
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json, print_table

MAX_LISTED_TASKS = 3


def list_builders(options: Namespace) -> None:
    builders = create_client(options).list_builders()
    if options.json:
        print_json(builders)
        return
    print_table(
        ("HOST", "POOL", "HEALTH", "BUSY", "TASKS", "LAST ERROR"),
        (
            (
                builder["host"],
                builder["pool"],
                _format_health(builder),
                f"{len(builder['tasks'])}/{builder['capacity']}",
                _format_tasks(builder),
                _format_error(builder),
            )
            for builder in builders
        ),
    )


def disable_builder(options: Namespace) -> None:
    builders = create_client(options).disable_builder(options.host)
    if options.json:
        print_json(builders)
        return
    print(f"Host {options.host} gets no new task until `rpmsmith builders enable {options.host}`")
    if running := ", ".join(filter(None, map(_format_tasks, builders))):
        print(f"Still running there: {running}")


def enable_builder(options: Namespace) -> None:
    builders = create_client(options).enable_builder(options.host)
    if options.json:
        print_json(builders)
    else:
        print(f"Host {options.host} is enabled")


def list_tickets(options: Namespace) -> None:
    tickets = create_client(options).list_tickets()
    if options.json:
        print_json(tickets)
        return
    print_table(
        ("TICKET", "POOL", "STATE", "TASK", "HOST"),
        (
            (str(each["id"]), each["pool"], each["state"], each["task"] or "", each["host"] or "")
            for each in tickets
        ),
    )


def _format_health(builder: BuilderInfo) -> str:
    duration = f" for {_format_age(builder['down_since'])}" if builder["down_since"] else ""
    return builder["health"] + duration + ", disabled" * builder["disabled"]


def _format_tasks(builder: BuilderInfo) -> str:
    names = [
        f"{task['build']}-{task['chroot']}" + " (kept)" * bool(task.get("kept_until"))
        for task in builder["tasks"]
    ]
    suffix = f" and {len(names) - MAX_LISTED_TASKS} more" * (len(names) > MAX_LISTED_TASKS)
    return ", ".join(names[:MAX_LISTED_TASKS]) + suffix


def _format_error(builder: BuilderInfo) -> str:
    prefix = f"{_format_age(builder['last_error_at'])} ago: " if builder["last_error_at"] else ""
    return prefix + " ".join((builder["last_error"] or "").split())


def _format_age(timestamp: float) -> str:
    return format_duration(max(0, time.time() - timestamp))
