"""The promises, verified after the last fault."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from tests.chaos.workload import ROLLING, get_package, get_project, is_deletable, print_progress
from tests.support.clients import is_signed, list_locations, read_log
from tests.support.daemon import CHROOT
from tests.support.polling import wait_until
from tests.support.replay import read_local_repositories, replay_changes


def count_violations(workload, broker, build_count, dnf_root):
    """Return the number of violations of each promise."""
    daemon = workload.daemon
    with suppress(AssertionError):
        wait_until(lambda: not daemon.execute_sql("SELECT 1 FROM projects WHERE is_resigning"), timeout=180)
        wait_until(
            lambda: (
                not daemon.client.overview()["unsent_messages"]
                and not daemon.execute_sql("SELECT * FROM leases")
            )
        )
        daemon.wait_for_cleanup()
    kept = {number: task for number, task in workload.succeeded.items() if number not in workload.deleted}
    rpms = Counter(
        Path(directory, href)
        for directory in {task["repo_dir"] for task in workload.succeeded.values()}
        for href in list_locations(directory)
    )
    newest_rolling = {
        get_project(number): number for number in sorted(kept) if get_package(number)[0] == ROLLING
    }
    unprunable = [
        task
        for number, task in kept.items()
        if get_package(number)[0] != ROLLING or number in newest_rolling.values()
    ]

    @cache
    def is_repository_signed(directory):
        return is_signed(
            directory.parent / "pubkey.gpg", *(directory / each for each in list_locations(directory))
        )

    def is_installable(task):
        own_rpms = list(Path(task["result_dir"]).glob("*.rpm"))
        is_listed = len(own_rpms) == 2 and all(rpm in rpms for rpm in own_rpms)
        return is_listed and is_repository_signed(Path(task["repo_dir"]))

    def has_run_twice(task):
        """A job that cannot write its exit status is lost, so a full disk justifies another attempt."""
        met_full_disk = any(
            start < task["ended_at"] and task["started_at"] < end for start, end in workload.full_disk_periods
        )
        allowed_count = task["attempts"] if met_full_disk else 1
        if (log := read_log(task, "builder-live.log")).count("Executing(%build)") > allowed_count:
            print_progress(f"build {task['build_id']} ran twice: {task}\n{log}\n{read_log(task)}")
            return True
        return False

    for project, number in workload.forks:
        if not is_deletable(number):
            repo_file = min((daemon.state / "results" / project / CHROOT).glob("*.repo"))
            workload.install(repo_file, get_package(number)[0], dnf_root)
    topics, bodies = defaultdict(dict), defaultdict(dict)  # by message id, which drops the duplicates
    for message_id, topic, body in broker.drain_queue("chaos"):
        bodies[topic.removeprefix("chaos.rpmsmith.")].setdefault(message_id, body)
        if topic.startswith("chaos.copr."):
            topics[body["build"]].setdefault(message_id, topic.removeprefix("chaos.copr."))
    replayed = replay_changes(bodies["repository.changed"].values())
    listed = read_local_repositories(daemon.state)
    finished_counts = Counter(body["build"] for body in bodies["build.finished"].values())
    kept_directories = {Path(task["result_dir"]) for task in kept.values()}
    return {
        "lost": build_count - len(workload.succeeded) + sum(not is_installable(task) for task in unprunable),
        "published twice": sum(count - 1 for count in Counter(rpm.name for rpm in rpms.elements()).values()),
        "listed without a succeeded build": sum(
            rpm.parent not in kept_directories or not rpm.exists() for rpm in rpms
        ),
        "run twice without a full disk": sum(map(has_run_twice, unprunable)),
        "builders or staging directories leaked": len(daemon.execute_sql("SELECT * FROM leases"))
        + len([*daemon.state.glob("builders/sandbox-*"), *daemon.state.glob("staging/*-*")]),
        "sandbox processes leaked": _count_leaked_launchers(daemon),
        "without their start and end messages, in order": sum(
            list(topics[task["build_id"]].values()) != ["build.start", "chroot.start", "build.end"]
            for task in workload.succeeded.values()
        ),
        "without one end message": sum(
            list(topics[build_id].values()).count("build.end") != 1 for build_id in workload.build_ids
        ),
        "without one build.finished": sum(finished_counts[build_id] != 1 for build_id in workload.build_ids),
        "repositories that differ from their replayed messages": sum(
            replayed.get(repository) != listed.get(repository) for repository in replayed | listed
        ),
        "projects whose key.changed messages miss a key": _count_broken_key_chains(
            bodies["key.changed"].values(),
            {key["project"]: key["fingerprint"] for key in daemon.run_json("key", "list")},
        ),
        "unfinished key changes": len(daemon.execute_sql("SELECT 1 FROM projects WHERE is_resigning")),
        "unexpected failures": len(workload.unexpected_failures),
        "failed installs": len(workload.install_errors),
    }


def _count_broken_key_chains(bodies, current_keys):
    """Each message must follow the key of the previous one, and the last must name the current key."""
    last_keys, broken_projects = {}, set()
    for body in bodies:
        if last_keys.get(body["project"]) not in (None, body["previous_fingerprint"]):
            broken_projects.add(body["project"])
        last_keys[body["project"]] = body["fingerprint"]
    return len(
        broken_projects | {project for project, key in last_keys.items() if key != current_keys[project]}
    )


def _count_leaked_launchers(daemon):
    """Count the bwrap processes whose sandbox has been removed. Each has the sandbox's log as its output."""
    outputs = []
    for process in psutil.process_iter(["name"]):
        with suppress(OSError):
            if process.info["name"] == "bwrap":
                outputs.append(os.readlink(f"/proc/{process.pid}/fd/1"))
    return sum(path.startswith(str(daemon.state)) and path.endswith(" (deleted)") for path in outputs)
