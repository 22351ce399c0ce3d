"""Clean build roots, compared with the `mock` on PATH, on one loopback mirror of the test distribution.

The time to %prep runs from the start of the command to a timestamp that %prep prints.
"""

import argparse
import itertools
import os
import random
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.generated_repository import write_generated_repodata
from benchmarks.mock_peer import MockChroot
from rpmsmith_buildroot.child_call import SOLVER_MODULE
from rpmsmith_osutil.files import remove_tree
from tests.support.clients import read_log
from tests.support.daemon import CHROOT as HOST_CHROOT
from tests.support.daemon import DaemonHarness
from tests.support.distribution import BASE_GROUP, REPOSITORY_PATH, create_repository, get_distribution
from tests.support.distribution_packages import ARCH
from tests.support.distribution_repository import File, PackageSpec
from tests.support.mirror import Hold, Mirror
from tests.support.polling import wait_until
from tests.support.specs import render_spec

CHROOT = f"testdistro-1-{ARCH}"
PROJECT = "acme/tools"
GENERATED_PACKAGE_COUNT = 60_000
SIMULTANEOUS_BUILD_COUNT = 20
BUILD_REQUIRES = ("gcc",)

_versions = itertools.count(1)

type Builder = Callable[[Path], float]
"""Builds a spec file and returns the time to %prep, in seconds."""


def render_benchmark_spec(build_requires: Sequence[str]) -> str:
    """Each spec has a new version, so that no build is skipped."""
    return render_spec(
        version=next(_versions),
        tags="".join(f"BuildRequires: {name}\n" for name in build_requires),
        build="gcc --version" if "gcc" in build_requires else "",
        extra="%prep\ndate +prep_timestamp=%%s.%%N",
    )


def create_library_spec(name: str) -> PackageSpec:
    """A package of 50 headers and a library of 500 kB."""
    headers = {f"/usr/include/{name}/{index}.h": f"int function{index}(void);\n" * 200 for index in range(50)}
    library = File(random.Random(name).randbytes(500_000), 0o755)
    return PackageSpec(name, arch=ARCH, requires=["glibc"], files={**headers, f"/usr/lib/{name}.so": library})


class BuildRootBenchmark:
    def __init__(self, directory: Path, mirror: Mirror, round_count: int) -> None:
        self.directory, self.mirror, self.round_count = directory, mirror, round_count
        self.has_mock = shutil.which("mock") is not None
        self.unused_libraries = [f"library{index}-devel" for index in range(2 * round_count)]
        libraries = map(create_library_spec, self.unused_libraries)
        create_repository(mirror.directory / "updates", libraries, compression="zst")
        self.metalink_urls = [mirror.get_metalink_url(path) for path in (REPOSITORY_PATH, "updates")]
        self._directories = (directory / str(index) for index in itertools.count())

    @contextmanager
    def start_daemon(self, metalink_urls: Sequence[str], **config: object) -> Iterator[DaemonHarness]:
        """A daemon that has CHROOT and PROJECT, and an empty cache."""
        with DaemonHarness(next(self._directories), **config) as daemon:
            daemon.start()
            repositories = [f"--repo=metalink={url}" for url in metalink_urls]
            key_file = get_distribution().key_file
            daemon.run_cli("chroot", "add", CHROOT, *repositories, "--gpgkey", key_file, "--base", BASE_GROUP)
            daemon.run_cli("build", "-p", PROJECT, "-r", HOST_CHROOT, self.write_spec(()))
            yield daemon

    @contextmanager
    def start_builders(self, metalink_urls: Sequence[str]) -> Iterator[tuple[DaemonHarness, list[Builder]]]:
        """Yield the daemon, and the builders of rpmsmith and mock. Both have empty caches."""
        with ExitStack() as stack:
            daemon = stack.enter_context(self.start_daemon(metalink_urls))
            builders: list[Builder] = [partial(measure_daemon_build, daemon)]
            if self.has_mock:
                mock = stack.enter_context(MockChroot(next(self._directories), metalink_urls))
                builders.append(partial(measure_mock_build, mock))
            yield daemon, builders

    def write_spec(self, build_requires: Sequence[str]) -> Path:
        spec_file = self.directory / "hello.spec"
        spec_file.write_text(render_benchmark_spec(build_requires))
        return spec_file

    def measure_round(self, builders: list[Builder], build_requires: Sequence[str]) -> list[float]:
        spec_file = self.write_spec(build_requires)
        return [measure_build(spec_file) for measure_build in builders]

    def report_rounds(self, case: str, target: float, measure_round: Callable[[], list[float]]) -> None:
        actual_time, *mock_times = report.compute_medians([measure_round() for _ in range(self.round_count)])
        label = f"time to %prep: {case}"
        if mock_times:
            report.print_speedup(label, actual_time, "mock", mock_times[0], target)
        else:
            report.print_row(label, f"{actual_time * 1000:,.0f} ms; no mock on PATH", f"{target:g}x", None)

    def measure_cached(self) -> None:
        with self.start_builders(self.metalink_urls) as (daemon, builders):

            def measure_new_requirement(*cached_requirements: str) -> list[float]:
                return self.measure_round(builders, [*cached_requirements, self.unused_libraries.pop()])

            def measure_whole_build(chroot: str) -> float:
                spec_file = self.write_spec(BUILD_REQUIRES)
                daemon.wait_for_cleanup()
                command = ("build", "--quiet", "-p", PROJECT, "-r", chroot, spec_file)
                return report.measure_seconds(lambda: daemon.run_cli(*command))

            measure_round = partial(self.measure_round, builders, BUILD_REQUIRES)
            measure_round()
            self.report_rounds("everything cached", 10, measure_round)
            self.report_rounds("one new BuildRequires, alone", 4, measure_new_requirement)
            self.report_rounds(
                "one new BuildRequires, added to gcc", 4, partial(measure_new_requirement, *BUILD_REQUIRES)
            )
            root_time, host_time = report.measure_interleaved(
                3 * self.round_count, *(partial(measure_whole_build, name) for name in (CHROOT, HOST_CHROOT))
            )
            label = f"what a cached root adds to a build of {host_time:.2f} s in the host's chroot"
            report.print_upper_bound(label, root_time - host_time, 0.3, "s")

    def measure_uncached(self) -> None:
        def measure_round() -> list[float]:
            with self.start_builders(self.metalink_urls) as (_, builders):
                return self.measure_round(builders, BUILD_REQUIRES)

        self.report_rounds("nothing cached", 2.5, measure_round)

    def measure_large_metadata(self) -> None:
        write_generated_repodata(self.mirror.directory / "generated", GENERATED_PACKAGE_COUNT)
        metalink_urls = [*self.metalink_urls, self.mirror.get_metalink_url("generated")]
        size = f"{GENERATED_PACKAGE_COUNT:,} packages"
        with self.start_builders(metalink_urls) as (daemon, builders):
            memory_cases = {"new metadata": BUILD_REQUIRES, "a path from filelists": ["/usr/include/zlib.h"]}
            for case, build_requires in memory_cases.items():
                peak = measure_solver_memory(daemon, partial(builders[0], self.write_spec(build_requires)))
                report.print_upper_bound(
                    f"peak memory of resolving against {size}: {case}", peak / 10**6, 300, "MB"
                )
            measure_round = partial(self.measure_round, builders, BUILD_REQUIRES)
            measure_round()
            self.report_rounds(f"everything cached, metadata of {size}", 10, measure_round)

    def measure_simultaneous(self) -> None:
        expected_layer_count, _ = self.count_root_operations(1)
        layer_count, downloads = self.count_root_operations(SIMULTANEOUS_BUILD_COUNT)
        report.print_row(
            f"{SIMULTANEOUS_BUILD_COUNT} simultaneous builds that need one new root",
            f"{layer_count} layers installed; {downloads.total()} downloads of {len(downloads)} packages",
            f"{expected_layer_count} layers, as for one build; one download each",
            layer_count == expected_layer_count > 0 and downloads.total() == len(downloads),
        )

    def count_root_operations(self, build_count: int) -> tuple[int, Counter[str]]:
        """The number of layers that `build_count` builds install, and the downloads of each package."""
        pools = [{"name": "local", "capacity": build_count}]
        with self.start_daemon(self.metalink_urls, pools=pools) as daemon:
            self.mirror.requests.clear()
            hold = self.mirror.set_fault("*.rpm", Hold())  # no root is complete until every build runs
            specs = [render_benchmark_spec(BUILD_REQUIRES) for _ in range(build_count)]
            build_ids = [daemon.submit(text, PROJECT, chroots=[CHROOT]) for text in specs]
            wait_until(lambda: all(daemon.get_task(build_id)["started_at"] for build_id in build_ids))
            self.mirror.clear_faults()
            hold.release()
            tasks = [daemon.wait(build_id) for build_id in build_ids]
            assert all(task["state"] == "succeeded" for task in tasks), [task["reason"] for task in tasks]
            layer_count = sum(len(re.findall(r"\bInstalling ", read_log(task))) for task in tasks)
        return layer_count, Counter(self.mirror.list_requests("*.rpm"))


def measure_time_to_prep(run_build: Callable[[], str]) -> float:
    """`run_build` returns the build's log."""
    os.sync()  # so that this build does not wait for the writeback of the previous one
    start_time = time.time()
    return float(re.findall(r"prep_timestamp=(\d+\.\d+)", run_build())[-1]) - start_time


def measure_daemon_build(daemon: DaemonHarness, spec_file: Path) -> float:
    def run_build() -> str:
        [task] = daemon.run_json("build", "-p", PROJECT, "-r", CHROOT, spec_file)["tasks"]
        daemon.wait_for_cleanup()  # so that the cleanup does not compete with mock
        return read_log(task, "builder-live.log")

    return measure_time_to_prep(run_build)


def measure_mock_build(mock: MockChroot, spec_file: Path) -> float:
    return measure_time_to_prep(partial(mock.rebuild_source_rpm, mock.create_source_rpm(spec_file)))


def measure_solver_memory(daemon: DaemonHarness, run_build: Callable[[], object]) -> int:
    """The highest peak RSS, in bytes, of the daemon's solver processes during `run_build`."""
    peaks = []
    with ThreadPoolExecutor(1) as executor:
        build = executor.submit(run_build)
        while not build.done():
            for process in daemon.list_processes(SOLVER_MODULE):
                with suppress(OSError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks += [int(size) * 1024 for size in re.findall(r"VmHWM:\s*(\d+) kB", status)]
            time.sleep(0.005)
        build.result()
    assert peaks, f"no process of {SOLVER_MODULE} was observed"
    return max(peaks)


CASES = {
    "cached": BuildRootBenchmark.measure_cached,
    "large": BuildRootBenchmark.measure_large_metadata,
    "uncached": BuildRootBenchmark.measure_uncached,
    "simultaneous": BuildRootBenchmark.measure_simultaneous,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.umask(0o022)  # mock may run as another user, who must read the spec and the configuration
    directory = Path(tempfile.mkdtemp(prefix="rpmsmith-bench-"))
    directory.chmod(0o755)
    try:
        with Mirror(get_distribution().link_into(directory / "mirror")) as mirror:
            benchmark = BuildRootBenchmark(directory, mirror, options.rounds)
            for case in options.cases or CASES:
                CASES[case](benchmark)
    finally:
        remove_tree(directory)


if __name__ == "__main__":
    main()
