"""`status`."""

import time
from argparse import Namespace
from functools import partial

from rpmsmith_backend.formatting import format_duration, format_elapsed_time, format_state_detail
from rpmsmith_backend.responses import BuildInfo, Overview
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_cli.arguments import parse_labels
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_build, print_json, print_table
from rpmsmith_cli.polling import get_exit_status, wait_quietly


def show_status(options: Namespace) -> int:
    client = create_client(options)
    if not options.wait:
        client.disable_outage_retries()  # the outage is the status
    if options.id is not None:
        build = wait_quietly(client, options.id) if options.wait else client.build(options.id)
        print_build(build, as_json=options.json)
        return get_exit_status(build) if options.wait else 0
    finished_builds, labels = [], parse_labels(options.labels)
    list_builds = partial(
        client.builds, options.project, owner=options.owner, package=options.package, labels=labels
    )
    while options.wait and (
        unfinished := [each for state in UNFINISHED for each in list_builds(state)["builds"]]
    ):
        finished_builds += [wait_quietly(client, build["id"]) for build in unfinished]
    builds = list_builds(options.state, limit=options.limit)["builds"]
    if options.json:
        print_json({**client.overview(), "builds": builds})
    else:
        print_overview(client.overview())
        _print_builds(builds)
    return max(map(get_exit_status, finished_builds), default=0)


def print_overview(overview: Overview) -> None:
    counts = ", ".join(f"{count} {state}" for state, count in overview["tasks"].items())
    print(f"Tasks: {counts}" + (" (draining: nothing new starts)" if overview["draining"] else ""))
    for pool in overview["pools"]:
        print(
            f"Pool {pool['name']}: {pool['busy']} of {pool['capacity']} busy ({', '.join(pool['chroots'])})"
        )
    if oldest_unsent_at := overview["oldest_unsent_at"]:
        print(
            f"Unsent messages: {overview['unsent_messages']}, "
            f"for up to {format_duration(time.time() - oldest_unsent_at)}"
        )
    for problem in overview["problems"]:
        print(f"Problem: {problem}")


def _print_builds(builds: list[BuildInfo]) -> None:
    print()
    if not builds:
        print("No builds")
        return
    print_table(
        ("ID", "PROJECT", "PACKAGE", "CHROOT", "STATE", "SUBMITTED", "TOOK", "NOTE"),
        (
            (
                build["id"],
                build["project"],
                build["package"] or "",
                task["chroot"],
                task["state"],
                time.strftime("%Y-%m-%d %H:%M", time.localtime(build["submitted_at"])),
                format_elapsed_time(task),
                format_state_detail(task),
            )
            for build in builds
            for task in build["tasks"]
        ),
    )
