"""Real builds, project changes and installs under random kills and a full disk: `make chaos`."""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.chaos.faults import enter_mount_namespace, inject_faults, mount_small_disk
from tests.chaos.verification import count_violations
from tests.chaos.workload import Workload
from tests.support.daemon import DaemonHarness
from tests.support.services import RabbitMQ

CAPACITY = 8
BASE_TIMEOUT, TIMEOUT_PER_BUILD = 600, 5
BASE_DISK_SIZE, DISK_SIZE_PER_BUILD = 512 << 20, 128 << 10


def run_workload(workload, broker, options, dnf_root):
    """Return the count of each fault."""
    deadline = time.monotonic() + BASE_TIMEOUT + TIMEOUT_PER_BUILD * options.builds
    with ThreadPoolExecutor(2) as users, ThreadPoolExecutor(2 * CAPACITY) as submitters:
        builds = [submitters.submit(workload.build, number) for number in range(options.builds)]
        loops = [
            users.submit(workload.change_projects, random.Random(options.seed)),
            users.submit(workload.install_repeatedly, random.Random(options.seed), dnf_root),
        ]

        def is_done():
            if time.monotonic() > deadline:
                print(f"Timeout: {len(workload.succeeded)} builds have succeeded", flush=True)
                save_log(workload.daemon, options.log)
                workload.daemon.__exit__()
                os._exit(1)  # the other threads wait without a timeout
            return all(build.done() for build in builds)

        try:
            counts = inject_faults(workload, broker, random.Random(options.seed), is_done)
        finally:
            workload.is_finished = True
        for future in (*builds, *loops):
            future.result()
    return counts


def save_log(daemon, path):
    if path:
        shutil.copy(daemon.state / "log/rpmsmith.log", path)


def format_counts(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--builds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--interval", type=float, default=3, help="mean seconds between two faults, and between two changes"
    )
    parser.add_argument("--log", help="copy the daemon's log to this file")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options, started_at = parser.parse_args(), time.monotonic()
    enter_mount_namespace()
    with tempfile.TemporaryDirectory() as name, RabbitMQ() as broker:
        directory = Path(name)
        broker.bind_queue("chaos")
        config = {
            "bus": {"config": broker.write_config(directory / "bus.toml", "chaos")},
            "signing": {"grace_period": 30},  # longer than one run of dnf
            "pools": [{"name": "local", "capacity": CAPACITY}],
        }
        with (
            mount_small_disk(directory / "state", BASE_DISK_SIZE + DISK_SIZE_PER_BUILD * options.builds),
            DaemonHarness(directory, **config) as daemon,
        ):
            workload = Workload(daemon.start(), options.interval)
            fault_counts = run_workload(workload, broker, options, directory / "dnf")
            violations = count_violations(workload, broker, options.builds, directory / "dnf")
            save_log(daemon, options.log)
    print(f"{options.builds} builds in {time.monotonic() - started_at:.0f} s with seed {options.seed}")
    print("Faults:", format_counts(fault_counts))
    print("Meanwhile:", format_counts(workload.counts))
    print("Violations:", format_counts(violations))
    sys.exit(any(violations.values()))


if __name__ == "__main__":
    main()
