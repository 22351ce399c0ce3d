"""The latency of every page, listing and common command, with an empty database and with 100,000 builds.

A client on loopback times the requests, so each figure slightly exceeds the server's own time.
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from sqlite3 import connect

from benchmarks.report import measure_seconds, print_upper_bound
from rpmsmith_osutil.locks import is_locked
from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import render_spec

BUILD_COUNT, PROJECT_COUNT = 100_000, 1_000
PROJECT = "bench/real"
LOG = f"/api/v1/builds/1/tasks/{CHROOT}/logs"
PAGES = ["/", "/builds", "/builds?project=owner1/project1&state=pending", "/builds/1", "/metrics", "/healthz"]
PAGES += ["/results/", f"/results/{PROJECT}/{CHROOT}/", f"{LOG}/builder", "/api/v1/log"]
PAGES += [
    f"/api/v1/{path}"
    for path in (
        *("status", "projects", "tokens", "builds/1", "builds?limit=200", "builds?before=500"),
        *("builds?state=pending", "builds?state=failed", "builds?project=owner1/project1&state=succeeded"),
        *("events", "events?after=290000", "events?build=1"),
    )
]
PROJECT_SQL = f"'owner' || (n % 200) || '/project' || (n % {PROJECT_COUNT})"


def populate_database(daemon: HttpDaemonHarness, *, queued: bool) -> None:
    """Copy the rows of build 1, which really ran.

    With `queued`, the copies are pending and their messages unsent.
    """
    state = {"state": "'pending'"} if queued else {}
    pending_columns = {"started_at": "NULL", "ended_at": "NULL", "stages": "'{}'", "stage_started_at": "NULL"}
    changes = {
        "builds": {"id": "n", "project": PROJECT_SQL, "idempotency_key": "NULL", **state},
        "tasks": {
            "id": "n",
            "build_id": "n",
            "key": "n || '-' || chroot",
            "scope": PROJECT_SQL,
            "sandbox": PROJECT_SQL,
        }
        | {
            "owner": "'owner' || (n % 200)",
            "folder": "printf('%08d-hello', n)",
            **state,
            **(pending_columns if queued else {}),
        },
        "outbox": {"id": "NULL", "build_id": "n", **({"delivery": "'waiting'"} if queued else {})},
    }
    with closing(connect(daemon.state / "db/rpmsmith.sqlite")) as database, database:
        numbers = (
            "WITH RECURSIVE numbers(n) AS "
            f"(SELECT 2 UNION ALL SELECT n + 1 FROM numbers WHERE n < {BUILD_COUNT})"
        )
        for table, changed in changes.items():
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(changed.get(name, f'"{name}"') for name in columns)
            database.execute(
                f"{numbers} INSERT INTO {table} SELECT {values} FROM numbers, {table} ORDER BY n"
            )
        database.execute("UPDATE facts SET value = ? WHERE name = 'last build id'", [json.dumps(BUILD_COUNT)])
    for n in range(2, PROJECT_COUNT + 1 if queued else BUILD_COUNT + 1):
        (daemon.state / f"results/owner{n % 200}/project{n % PROJECT_COUNT}/{CHROOT}/{n:08}-hello").mkdir(
            parents=True
        )


def measure_median_ms(function: Callable[[], object], round_count: int) -> float:
    return statistics.median(measure_seconds(function) for _ in range(round_count)) * 1000


def measure_requests(label: str, daemon: HttpDaemonHarness) -> None:
    def request_page(path: str) -> None:
        assert daemon.get(path, Authorization=f"Bearer {token}").status == 200, path

    token = daemon.token
    times = {path: measure_median_ms(partial(request_page, path), 5) for path in PAGES}
    slowest = sorted(times, key=times.__getitem__, reverse=True)
    for path in slowest if "--all" in sys.argv else slowest[:3]:
        print_upper_bound(f"`GET {path}`, {label}", times[path], 100, "ms")
    print_upper_bound(
        f"The median of {len(PAGES)} addresses, {label}", statistics.median(times.values()), 100, "ms"
    )
    print_upper_bound(
        f"Upload, submit and cancel, {label}",
        measure_median_ms(lambda: daemon.client.cancel(daemon.submit(render_spec(), PROJECT)), 3),
        100,
        "ms",
    )


def measure_commands(label: str, daemon: HttpDaemonHarness) -> None:
    for arguments, limit in (("--help", 150), ("status 1", 300), ("status", 300), ("logs 1", 300)):
        print_upper_bound(
            f"`rpmsmith {arguments}`, {label}",
            measure_median_ms(partial(daemon.run_cli, *arguments.split()), 5),
            limit,
            "ms",
        )


def measure_first_build(label: str, daemon: HttpDaemonHarness) -> None:
    """Measure a build with no daemon running, excluding the build stage."""
    (file := daemon.dir / "hello.spec").write_text(render_spec())
    started = time.perf_counter()
    build = daemon.run_json("build", "-p", PROJECT, file)
    overhead = time.perf_counter() - started - build["tasks"][0]["stages"]["build"]
    os.kill(daemon.pid, signal.SIGTERM)
    wait_until(lambda: not is_locked(daemon.state / "run/daemon.lock"))
    print_upper_bound(f"A first `rpmsmith build` less rpmbuild, {label}", overhead, 4, "s")


def main() -> None:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    for label, queued in (("new", None), ("100,000 finished", False), ("100,000 queued", True)):
        with tempfile.TemporaryDirectory() as directory, HttpDaemonHarness(directory) as daemon:
            if queued is None:
                with HttpDaemonHarness(Path(directory, "warm-up")) as other:
                    other.start().build(render_spec())
            else:
                daemon.start().build(render_spec(), PROJECT)
                daemon.stop()
                populate_database(daemon, queued=queued)
                # The copies stay queued, so that their builds use no CPU during the measurement.
                daemon.configure(scheduling={"blocked_owners": [f"owner{n}" for n in range(200)]})
            measure_first_build(label, daemon)
            daemon.start().build(render_spec(), PROJECT)  # by its end, the scheduler has read the queue
            measure_requests(label, daemon)
            measure_commands(label, daemon)


if __name__ == "__main__":
    main()
