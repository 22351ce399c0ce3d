"""A daemon behind a frontend with a long queue: the cost of polling it, and the delay until a task starts."""

import json
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import report
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.store.database import Database, set_value
from tests.backend.copr.builder import POOL
from tests.backend.copr.daemon import CoprDaemonHarness, open_copr_daemon
from tests.support.polling import wait_until
from tests.support.specs import render_spec

JOB_COUNT, ROUND_COUNT = 100_000, 5
CHROOTS = [f"fedora-{version}-{arch}" for version in (43, 44) for arch in ("x86_64", "aarch64")]


def create_pending_jobs() -> list[dict[str, object]]:
    """Return jobs of 500 owners. No pool has their tag, so they stay queued."""
    return [
        {
            "task_id": f"{build}-{chroot}",
            "build_id": build,
            "project_owner": f"user{build % 500}",
            "sandbox": f"user{build % 500}/project{build % 7}--user{build % 500}",
            "background": build % 2 == 0,
            "chroot": chroot,
            "tags": ["elsewhere"],
            "allow_user_ssh": False,
        }
        for build in range(9_000_000, 9_000_000 + JOB_COUNT // len(CHROOTS))
        for chroot in CHROOTS
    ]


def measure_start_delay(copr: CoprDaemonHarness, listing_suffix: bytes) -> float:
    """Return the seconds from the poll that lists a task until the frontend receives `starting_build`."""
    frontend, timestamps = copr.frontend, {}

    def record_request(request: str) -> None:
        if "pending-jobs" in request and "listed" not in timestamps:
            frontend.files["/backend/pending-jobs/"] = (
                json.dumps(frontend.list_pending_jobs()).encode()[:-1] + listing_suffix
            )
            timestamps["listed"] = time.monotonic()
        elif "starting_build" in request:
            timestamps["starting"] = time.monotonic()

    build = frontend.submit(render_spec())
    frontend.before = record_request
    copr.wait_for_end(build.job)
    return timestamps["starting"] - timestamps["listed"]


def measure_import(copr: CoprDaemonHarness, listing: bytes) -> tuple[float, float]:
    """Return the seconds that importing `listing` takes, and a concurrent writer's longest wait."""
    database, waits = Database(Installation(copr.state, Config())), []
    copr.frontend.files["/backend/pending-jobs/"] = listing
    copr.wait_for_polls(1)
    started = time.monotonic()
    while copr.execute_sql("SELECT count(*) FROM tasks WHERE state = 'pending'") != [(JOB_COUNT,)]:
        waits.append(
            report.measure_seconds(
                lambda: database.write_with_retry(lambda session: set_value(session, "probe", time.time()))
            )
        )
        time.sleep(0.05)
    return time.monotonic() - started, max(waits)


def measure_cpu_per_poll(copr: CoprDaemonHarness) -> float:
    """Return the CPU seconds that all the daemon's processes use per poll."""

    def get_cpu_seconds() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in copr.list_processes())

    wait_until(lambda: copr.execute_sql("SELECT count(*) FROM tasks WHERE unseen") == [(0,)])
    copr.wait_for_polls(2)
    before = get_cpu_seconds()
    copr.wait_for_polls(ROUND_COUNT)
    return (get_cpu_seconds() - before) / ROUND_COUNT


def main() -> None:
    jobs = create_pending_jobs()
    listing = json.dumps(jobs).encode()
    with (
        tempfile.TemporaryDirectory() as name,
        open_copr_daemon(Path(name), poll_seconds=1, pools=[{**POOL, "tags": []}]) as copr,
    ):
        copr.start()
        delay = statistics.median(measure_start_delay(copr, b"]") for _ in range(ROUND_COUNT))
        report.print_upper_bound("Copr: from the poll to a task's start, empty queue", delay, 1, "s")

        duration, wait = measure_import(copr, listing)
        report.print_upper_bound(f"Copr: importing {JOB_COUNT:,} new jobs", duration, 20, "s")
        report.print_upper_bound("Copr: another writer's longest wait meanwhile", wait, 1, "s")
        report.print_upper_bound(
            f"Copr: an unchanged listing of {JOB_COUNT:,} jobs", measure_cpu_per_poll(copr), 1, "s of CPU"
        )
        delay = statistics.median(measure_start_delay(copr, b"," + listing[1:]) for _ in range(ROUND_COUNT))
        report.print_upper_bound(
            f"Copr: from the poll to a task's start, {JOB_COUNT:,} queued", delay, 1, "s"
        )


if __name__ == "__main__":
    main()
