"""The status page with a long history, a long queue and a large project, and following a 1 GiB log."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from playwright.sync_api import expect

from benchmarks.generated_repository import write_generated_repodata
from benchmarks.latency import BUILD_COUNT, populate_database
from benchmarks.report import measure_seconds, print_row, print_upper_bound
from benchmarks.usage import fetch_path
from tests.backend.api.browser import launch_chromium
from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

PACKAGE_COUNT, PROJECT, ROUND_COUNT = 10_000, "bench/large", 20
PATHS = [
    *("/", "/builds", "/builds?before=500", "/builds?state=failed", "/builds?state=pending"),
    *("/builds?search=HELL", "/builds?search=absent", "/builds?search=hell&state=failed"),
    *("/builds?search=absent&state=succeeded", "/builds?search=hell&state=succeeded"),
    *("/builds?search=%C3%BCber&state=succeeded", "/builds?search=project999&state=succeeded"),
    *("/builds?project=owner1/project1", "/builds/1", "/builds/1/log", "/builders", "/api"),
    *("/projects", "/projects?search=absent", f"/projects/{PROJECT}", f"/projects/{PROJECT}?search=absent"),
    f"/results/{PROJECT}/{CHROOT}/",
]
LOG_SIZE = 2**30
LOG_LINE = (
    "\x1b[01mmodule.c:10:5:\x1b[m \x1b[01;35mwarning:\x1b[m unused variable 'count' [-Wunused-variable]\n"
)
# The longest delay of a timer is how long the tab did not respond.
START_TIMER = """() => {
    let last = performance.now();
    window.longestDelay = 0;
    setInterval(() => {
        longestDelay = Math.max(longestDelay, performance.now() - last - 10);
        last = performance.now();
    }, 10);
}"""


def create_large_project(daemon: HttpDaemonHarness) -> None:
    (chroot_dir := daemon.state / "results" / PROJECT / CHROOT).mkdir(parents=True)
    write_generated_repodata(chroot_dir, PACKAGE_COUNT)
    for index in range(PACKAGE_COUNT):
        (chroot_dir / f"{index:08}-package").mkdir()
    fetch_path(daemon, f"/projects/{PROJECT}")
    wait_until(lambda: daemon.client.call("GET", f"/projects/{PROJECT}/check", wait=30)["current"], 600)


def measure_pages(directory: Path, *, queued: bool) -> None:
    with HttpDaemonHarness(directory) as daemon:
        daemon.start().build(render_spec())
        daemon.client.call("POST", "/drain")
        daemon.stop()
        populate_database(daemon, queued=queued)
        create_large_project(daemon.start())
        time.sleep(10)  # the scheduler reads the queue, and the projects are imported
        measure_requests(daemon, f"{BUILD_COUNT:,} {'queued' if queued else 'finished'}", PATHS)


def measure_requests(daemon: HttpDaemonHarness, label: str, paths: list[str]) -> None:
    """The server's CPU time includes its background threads. Unlike the other times, it excludes waiting."""
    server = psutil.Process(daemon.pid)
    for path in paths:
        headers = {"Authorization": f"Bearer {daemon.token}"} if path == "/builders" else {}
        (request := partial(fetch_path, daemon, path, **headers))()
        initial_cpu_time = sum(server.cpu_times()[:2])
        times = [1000 * measure_seconds(request) for _ in range(ROUND_COUNT)]
        cpu_time = 1000 * (sum(server.cpu_times()[:2]) - initial_cpu_time) / ROUND_COUNT
        details = f"median {statistics.median(times):.0f} ms, CPU {cpu_time:.0f} ms"
        case = f"`{path}`, {label}: 95th percentile ({details})"
        print_upper_bound(case, statistics.quantiles(times, n=20)[-1], 100, "ms")


def measure_log(directory: Path) -> None:
    """The benchmark appends to the log of a running build, at about 32 MiB/s."""
    with HttpDaemonHarness(directory) as daemon, launch_chromium() as browser:
        daemon.start().wait_for_gate(build_id := daemon.submit(render_spec(build=f"set +x; {GATED}")))
        page, heap_sizes, node_counts = browser.new_page(), [], []
        page.goto(f"{daemon.url}/builds/{build_id}")
        page.evaluate(START_TIMER)
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")
        block = (LOG_LINE * (16 * 2**20 // len(LOG_LINE))).encode()
        with Path(daemon.get_task(build_id)["result_dir"], "builder-live.log").open("ab") as log:
            while log.tell() < LOG_SIZE:
                log.write(block)
                time.sleep(0.5)
                metrics = {
                    each["name"]: each["value"] for each in session.send("Performance.getMetrics")["metrics"]
                }
                heap_sizes.append(metrics["JSHeapUsedSize"] / 2**20)
                node_counts.append(metrics["Nodes"])
            log.write(b"the last line\n")
        expect(page.locator("#log")).to_contain_text("the last line")
        case = "Following a 1 GiB log in which every line is coloured"
        print_upper_bound(f"{case}: the tab's longest pause", page.evaluate("longestDelay"), 200, "ms")
        print_upper_bound(f"{case}: the largest JavaScript heap", max(heap_sizes), 50, "MiB")
        halves = (max(node_counts[: len(node_counts) // 2]), max(node_counts[len(node_counts) // 2 :]))
        print_row(f"{case}: the most nodes in each half", "{:,.0f} and {:,.0f}".format(*halves), "", None)
        measure_requests(daemon, "1 GiB", [f"/builds/{build_id}/log"])
        daemon.client.cancel(build_id)
        daemon.wait(build_id)
        seconds = measure_seconds(partial(fetch_path, daemon, f"/builds/{build_id}/log"))
        print_row("Filling the pane from that log, once it is compressed", f"{seconds:.2f} s", "", None)


def main() -> None:
    for measure in (partial(measure_pages, queued=False), partial(measure_pages, queued=True), measure_log):
        with tempfile.TemporaryDirectory() as directory:
            measure(Path(directory, "daemon"))


if __name__ == "__main__":
    main()
