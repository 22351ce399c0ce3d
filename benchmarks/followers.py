"""The daemon's CPU time while many clients follow a log that does not grow."""

import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.report import print_row, print_upper_bound
from rpmsmith_backend.api.pages.build import MAX_REFRESH_INTERVAL
from rpmsmith_backend.layout import BUILDER_LOG
from rpmsmith_cli.client import LONG_POLL_SECONDS
from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.specs import render_spec

CLIENT_COUNT, TARGET_PERCENT = 200, 5
SILENT_SCRIPT = "set +x; echo; echo at the gate; sleep 1000"
DURATION, LOG_IDLE_SECONDS = 10, 600


def measure_cpu_percent(daemon: HttpDaemonHarness) -> float:
    """Return the CPU time of all the daemon's processes, in percent of a core."""
    processes = daemon.list_processes()
    initial_time = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(DURATION)
    return 100 * (sum(sum(process.cpu_times()[:2]) for process in processes) - initial_time) / DURATION


def measure_clients(
    daemon: HttpDaemonHarness,
    case: str,
    run_client: Callable[[int], object],
    build_count: int = 1,
    period: float = 3,
    log_idle_seconds: float = 0,
) -> None:
    """`run_client` returns when its build ends. The first build runs, and the others are pending.

    The clients start at even intervals within `period`, which is that of their requests if they repeat them.
    The running build's log appears to have been idle for `log_idle_seconds` seconds.
    """
    build_ids = [daemon.submit(render_spec(build=SILENT_SCRIPT)) for _ in range(build_count)]
    daemon.wait_for_gate(build_ids[0])
    os.utime(
        Path(daemon.get_task(build_ids[0])["result_dir"], BUILDER_LOG), (time.time() - log_idle_seconds,) * 2
    )
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        clients = []
        for index in range(CLIENT_COUNT):
            clients.append(executor.submit(run_client, build_ids[index % build_count]))
            time.sleep(period / CLIENT_COUNT)
        time.sleep(2)
        percent = measure_cpu_percent(daemon)
        assert not any(client.done() for client in clients)
        for build_id in reversed(build_ids):
            daemon.client.cancel(build_id)
        for client in clients:
            client.result()
    print_upper_bound(f"{CLIENT_COUNT} {case}", percent, TARGET_PERCENT, "% of a core")


def main() -> None:
    pools = [{"name": "local", "capacity": 1}]
    with tempfile.TemporaryDirectory() as directory, HttpDaemonHarness(directory, pools=pools) as daemon:

        def follow_log(build_id: int) -> None:
            list(daemon.create_client(daemon.token).log(build_id, CHROOT, "builder", follow=True))

        def wait_for_build(build_id: int) -> None:
            daemon.create_client(daemon.token).wait(build_id)

        def refresh_page(build_id: int) -> None:
            """Send what a visible tab sends."""
            while True:
                with closing(daemon.connect()) as connection:
                    connection.request("GET", f"/builds/{build_id}")
                    page = connection.getresponse().read().decode()
                if "canceled" in page:
                    return
                time.sleep(int(re.findall(r'data-refresh="(\d+)"', page)[0]))

        daemon.start().wait_for_gate(build_id := daemon.submit(render_spec(build=SILENT_SCRIPT)))
        time.sleep(3)
        print_row(
            "One running build, and no client", f"{measure_cpu_percent(daemon):.1f}% of a core", "", None
        )
        daemon.client.cancel(build_id)
        measure_clients(daemon, "clients that follow an idle log", follow_log)
        measure_clients(daemon, "clients that each follow another idle log", follow_log, CLIENT_COUNT)
        measure_clients(
            daemon, "clients that wait for a build's end", wait_for_build, period=LONG_POLL_SECONDS
        )
        measure_clients(daemon, "visible tabs with a new build's page", refresh_page, period=2)
        case = f"visible tabs with a build's page, whose log has been idle for {LOG_IDLE_SECONDS} s"
        measure_clients(
            daemon, case, refresh_page, period=MAX_REFRESH_INTERVAL, log_idle_seconds=LOG_IDLE_SECONDS
        )


if __name__ == "__main__":
    main()
