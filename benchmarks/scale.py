"""The daemon under load: many builds in flight, a long queue, many small builds, and huge outputs."""

import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.floor import MinimalPipeline
from benchmarks.report import measure_interleaved, measure_seconds, print_row, print_upper_bound
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.store.database import Database
from tests.support.clients import read_log
from tests.support.daemon import DaemonHarness
from tests.support.polling import wait_until
from tests.support.scheduler import SchedulerHarness, enqueue_copies
from tests.support.specs import GATED, render_spec

MB = 1_000_000
LOGGING_SCRIPT = (
    "set +x; mkfifo idle; echo at the gate; while :; do echo a line each second; read -t 1 <>idle || :; done"
)


@contextmanager
def start_daemon(capacity: int = 2) -> Iterator[DaemonHarness]:
    pools = [{"name": "local", "capacity": capacity}]
    with tempfile.TemporaryDirectory() as directory, DaemonHarness(directory, pools=pools) as daemon:
        yield daemon.start()


def measure_concurrent_builds(build_count: int = 500) -> None:
    with start_daemon(build_count) as daemon:
        builds = [daemon.submit(render_spec(build=LOGGING_SCRIPT)) for _ in range(build_count)]
        for build in builds:
            daemon.wait_for_gate(build)
        processes, tasks = daemon.list_processes(), [daemon.get_task(build) for build in builds]

        def get_cpu_and_line_count() -> tuple[float, int]:
            lines = sum(read_log(task, "builder-live.log").count("each second") for task in tasks)
            return sum(sum(process.cpu_times()[:2]) for process in processes), lines

        (cpu_before, lines_before), started = get_cpu_and_line_count(), time.monotonic()
        time.sleep(30)
        (cpu, lines), elapsed = get_cpu_and_line_count(), time.monotonic() - started
        assert {daemon.get_task(build)["attempts"] for build in builds} == {1}
        case = f"{build_count} builds in flight, {(lines - lines_before) / elapsed:.0f} log lines a second"
        print_upper_bound(
            f"{case}: memory",
            sum(process.memory_full_info().pss for process in processes) / MB,
            500,
            "MB PSS",
        )
        print_upper_bound(f"{case}: CPU", (cpu - cpu_before) / elapsed, 0.25, "cores")


def measure_scheduling_step() -> None:
    with tempfile.TemporaryDirectory() as directory:
        harnesses = [SchedulerHarness(Path(directory, str(size)), capacity=100) for size in (10_000, 100_000)]
        for harness, size in zip(harnesses, (10_000, 100_000), strict=True):
            enqueue_copies(harness.database, harness.submit(), size, owners=size // 100)

        def measure_step(harness: SchedulerHarness) -> float:
            harness.end(harness.run_step()[0])
            return measure_seconds(harness.scheduler.run_step)

        small, large = measure_interleaved(100, *(partial(measure_step, harness) for harness in harnesses))
        measured = f"{large * 1000:.1f} ms; at 10,000, {small * 1000:.1f} ms: {large / small:.2f}x"
        print_row("a scheduling step with 100,000 queued", measured, "at most 2x", large <= 2 * small)


def measure_new_owner_delay() -> None:
    with start_daemon(1) as daemon:
        running_build = daemon.submit(render_spec(build=GATED), "owner0/p")
        enqueue_copies(
            Database(Installation(daemon.state, Config())),
            daemon.submit(render_spec(), "owner0/p"),
            100_000,
            owners=1,
        )
        daemon.submit(render_spec(), "owner0/p")
        wait_until(lambda: not daemon.execute_sql("SELECT 1 FROM tasks WHERE unseen LIMIT 1"))
        delays = []
        for number in range(5):
            daemon.wait_for_gate(running_build)
            new_build = daemon.submit(render_spec(build=GATED), f"new{number}/p")
            freed_at = time.time()
            daemon.open_gate()  # the build ends, and its builder is released, within this time too
            daemon.wait_for_gate(running_build := new_build)
            delays.append(daemon.get_task(new_build)["started_at"] - freed_at)
        print_upper_bound("a new owner's start with 100,000 queued", statistics.median(delays), 1, "s")


def measure_trivial_builds(build_count: int = 100) -> None:
    """Measure the whole machine's CPU time, which includes the sandboxes and sshd.

    Everything runs two at a time, since a process takes more CPU time while the other core is busy.
    """

    def measure_cpu(run_build: Callable[[int], object], clean_up: Callable[[], None] = lambda: None) -> float:
        def get_busy_seconds() -> float:
            times = psutil.cpu_times()
            return times.user + times.nice + times.system + times.irq + times.softirq

        before = get_busy_seconds()
        with ThreadPoolExecutor(2) as executor:
            list(executor.map(run_build, range(build_count)))
        clean_up()
        return (get_busy_seconds() - before) / build_count

    with start_daemon() as daemon, closing(MinimalPipeline(daemon.dir / "floor")) as pipeline:
        daemon.build(render_spec())
        (daemon.dir / "a.spec").write_text(render_spec())

        def run_rpmbuild(number: int) -> None:
            command = ["rpmbuild", "-ba", "--quiet", "--noclean", f"-D_topdir {daemon.dir}/top{number}"]
            subprocess.run([*command, daemon.dir / "a.spec"], check=True)

        def build_in_daemon(number: int) -> None:
            assert daemon.build(render_spec(f"p{number}"))["state"] == "succeeded"

        def build_in_sandbox(number: int) -> list[Path]:
            with pipeline.open_sandbox() as connection:
                return pipeline.build_rpms(connection, render_spec(f"p{number}"))

        rpmbuild_cpu = measure_cpu(run_rpmbuild)
        print_upper_bound(
            f"{build_count} trivial builds: CPU each beyond rpmbuild's {rpmbuild_cpu:.2f} s",
            measure_cpu(build_in_daemon, daemon.wait_for_cleanup) - rpmbuild_cpu,
            0.1,
            "s",
        )
        for case, run_build in {
            "a sandbox and one SSH command": build_in_sandbox,
            "the same, with syncing, checking, signing and indexing": lambda number: pipeline.publish_rpms(
                build_in_sandbox(number)
            ),
        }.items():
            print_row(
                f"of that, without a daemon: {case}",
                f"{measure_cpu(run_build) - rpmbuild_cpu:.3f} s",
                "",
                None,
            )


def measure_large_outputs() -> None:
    def get_peak_megabytes(daemon: DaemonHarness) -> float:
        statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in daemon.list_processes())
        return sum(int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) for status in statuses) * 1024 / MB

    plain = "%define _binary_payload w.ufdio\n%define __os_install_post %{nil}"
    cases = {
        "a 2 GiB result": render_spec("big", tags=plain).replace("echo hello", "head -c 2G /dev/zero"),
        "a 1 GiB log": render_spec(
            "loud", build="yes a line of some length, as a compiler prints them | head -c 1G"
        ),
    }
    for name, text in cases.items():
        with start_daemon() as daemon:
            daemon.build(render_spec())
            before, build = get_peak_megabytes(daemon), daemon.submit(text)
            assert daemon.wait(build)["state"] == "succeeded"
            assert sum(map(len, daemon.client.log(build, daemon.get_task(build)["chroot"], "builder"))) > 100
            print_upper_bound(
                f"{name}: growth of the daemon's peak memory", get_peak_megabytes(daemon) - before, 100, "MB"
            )


def measure_restart_and_cancel() -> None:
    with start_daemon() as daemon:

        def restart_daemon(build: int) -> None:
            task = daemon.start().get_task(build)
            wait_until(lambda: read_log(task).count("Downloading the builder-live.log") == 2)

        cancel_times, restart_times = [], []
        for _ in range(5):
            build = daemon.submit(render_spec(build=LOGGING_SCRIPT))
            daemon.wait_for_gate(build)
            daemon.kill()
            restart_times.append(measure_seconds(partial(restart_daemon, build)))
            cancel_times.append(measure_seconds(partial(daemon.run_cli, "cancel", build)))
        print_upper_bound(
            "from a restart after kill -9 to following the build again, worst of 5",
            max(restart_times),
            10,
            "s",
        )
        print_upper_bound("`rpmsmith cancel` of a running build, worst of 5", max(cancel_times), 2, "s")


def main() -> None:
    for benchmark in (
        measure_restart_and_cancel,
        measure_scheduling_step,
        measure_new_owner_delay,
        measure_trivial_builds,
        measure_large_outputs,
        measure_concurrent_builds,
    ):
        benchmark()


if __name__ == "__main__":
    main()
