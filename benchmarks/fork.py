"""Fork a project of 1,000 RPMs, compared with cp, rpmsign and createrepo_c; and list projects.

The fork is timed from the client's request to the daemon's response. It verifies each RPM's digests and syncs
its writes; the baseline does neither. In both cases the new key exists beforehand.
"""

import itertools
import os
import shutil
import sqlite3
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.repodata import COPR_FLAGS, CREATEREPO_C
from benchmarks.report import measure_interleaved, measure_seconds, print_speedup, print_upper_bound
from benchmarks.signing import SigningBenchmark, build_rpms, open_benchmark, run_program
from rpmsmith_cli.client import Client
from rpmsmith_createrepo.repository import Repository

BUILD_COUNT, RPMS_PER_BUILD = 100, 10
SOURCE, CHROOT = "o/source", "fedora-43-x86_64"


@contextmanager
def start_daemon(benchmark: SigningBenchmark) -> Iterator[Client]:
    with subprocess.Popen([*benchmark.rpmsmith, "serve"], stderr=subprocess.DEVNULL) as process:
        try:
            client = Client(benchmark.work_directory / "state/run/api.sock")
            while not client.overview()["workers"]:
                time.sleep(0.1)
            yield client
        finally:
            process.terminate()


def create_source_project(benchmark: SigningBenchmark, chroot_dir: Path) -> None:
    rpms = build_rpms(benchmark.work_directory / "top", [20_000] * BUILD_COUNT * RPMS_PER_BUILD)
    run_program(*benchmark.rpmsmith, "sign", "-p", SOURCE, *rpms)
    build_directories = [chroot_dir / f"{number + 1:08}-bench" for number in range(BUILD_COUNT)]
    for number, build_directory in enumerate(build_directories):
        build_directory.mkdir(parents=True)
        for name in ("build.info", "backend.log.gz", "builder-live.log.gz", "results.json", "success"):
            (build_directory / name).write_bytes(os.urandom(2000))
        for rpm in rpms[number::BUILD_COUNT]:
            rpm.rename(build_directory / rpm.name)
    run_program(
        *benchmark.rpmsmith,
        "repo",
        chroot_dir,
        *(f"--add={build_directory.name}" for build_directory in build_directories),
    )


def compare_forks(benchmark: SigningBenchmark, client: Client) -> None:
    results, numbers = benchmark.work_directory / "state/results", itertools.count()
    create_source_project(benchmark, results / SOURCE / CHROOT)

    def verify_fork(chroot_dir: Path) -> None:
        rpms = [
            chroot_dir / each.href
            for each in Repository(chroot_dir, cache_dir=benchmark.work_directory / "cache").listed()
        ]
        if len(rpms) != BUILD_COUNT * RPMS_PER_BUILD:
            raise RuntimeError(f"the fork lists {len(rpms)} RPMs")
        benchmark.verify_signatures(rpms[::10])
        shutil.rmtree(chroot_dir)

    def measure_fork() -> float:
        name = f"o/fork{next(numbers)}"
        run_program(*benchmark.rpmsmith, "key", "import", "-p", name, benchmark.work_directory / "secret")
        os.sync()
        duration = measure_seconds(
            lambda: client.act("POST", f"/projects/{SOURCE}/fork", {"destination": name})
        )
        verify_fork(results / name / CHROOT)
        return duration

    def measure_baseline(process_count: int) -> float:
        copy = benchmark.work_directory / f"copy{next(numbers)}"
        os.sync()
        duration = measure_seconds(lambda: run_program("cp", "-r", results / SOURCE / CHROOT, copy))
        shutil.rmtree(copy / "repodata")
        duration += measure_seconds(
            lambda: benchmark.run_rpmsign(sorted(copy.glob("*/*.rpm")), process_count)
        )
        duration += measure_seconds(lambda: run_program(CREATEREPO_C, copy, *COPR_FLAGS))
        verify_fork(copy)
        return duration

    times = measure_interleaved(3, measure_fork, lambda: measure_baseline(1), lambda: measure_baseline(2))
    for baseline_name, duration in zip(("rpmsign", "two rpmsign"), times[1:], strict=True):
        print_speedup(
            "fork a project of 1,000 RPMs", times[0], f"cp, {baseline_name} and createrepo_c", duration, 5
        )


def measure_listing(benchmark: SigningBenchmark, client: Client) -> None:
    names = [f"owner{number % 100}/project{number}" for number in range(1000)]
    for name, chroot in itertools.product(names, (CHROOT, "epel-9-x86_64", "fedora-43-aarch64")):
        (benchmark.work_directory / "state/results" / name / chroot).mkdir(parents=True)
    with (
        closing(sqlite3.connect(benchmark.work_directory / "state/db/rpmsmith.sqlite")) as database,
        database,
    ):
        database.executemany(
            "INSERT INTO builds (id, project, state, request, submitted_at) VALUES (?, ?, 'failed', '{}', 0)",
            ((10_000 + number, names[number % 1000]) for number in range(100_000)),
        )
    times = [measure_seconds(lambda: client.call("GET", "/projects", limit=200)) for _ in range(11)]
    print_upper_bound(
        "list 200 of 1,000 projects with 100,000 builds", statistics.median(times) * 1000, 100, "ms"
    )


def main() -> None:
    with open_benchmark() as benchmark, start_daemon(benchmark) as client:
        compare_forks(benchmark, client)
        measure_listing(benchmark, client)


if __name__ == "__main__":
    main()
