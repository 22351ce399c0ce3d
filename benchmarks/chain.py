"""Chains, compared with `mock --chain`, and evaluations, in clean roots of the test distribution."""

import itertools
import os
import random
import shutil
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.buildroot import CHROOT, BuildRootBenchmark
from benchmarks.mock_peer import MockChroot
from rpmsmith_osutil.files import remove_tree
from tests.support.clients import read_log
from tests.support.daemon import DaemonHarness
from tests.support.distribution import get_distribution
from tests.support.mirror import Mirror
from tests.support.polling import wait_until
from tests.support.specs import render_spec

ROUND_COUNT = 3
MEMBER_COUNT = 5
EVALUATED_TAGS = "%global data %{name}.txt\nSource0: %{data}\n"

_project_names = (f"acme/chain{index}" for index in itertools.count())


def write_specs(directory: Path, requirements: list[list[int]], tags: str) -> list[Path]:
    """Member N requires the members `requirements[N]`."""
    directory.mkdir()
    paths = []
    for index, numbers in enumerate(requirements):
        build_requires = "".join(f"BuildRequires: member{number}\n" for number in numbers)
        build = "".join(f"test -e /opt/member{number}/content\n" for number in numbers)
        paths.append(directory / f"member{index}.spec")
        paths[-1].write_text(render_spec(f"member{index}", tags=tags + build_requires, build=build))
        (directory / f"member{index}.txt").write_text("data")
    return paths


def run_build(daemon: DaemonHarness, *arguments: object) -> dict:
    """Each build has a new project, so it cannot use the packages of an earlier one."""
    return daemon.run_json("build", "-p", next(_project_names), "-r", CHROOT, *arguments)


def measure_chain(benchmark: BuildRootBenchmark, daemon: DaemonHarness) -> None:
    requirements = [[index - 1] if index else [] for index in range(MEMBER_COUNT)]
    specs = write_specs(benchmark.directory / "five", requirements, "")
    label = f"a chain of {MEMBER_COUNT} packages, each of which needs the previous one"

    def measure_own_chain() -> float:
        daemon.wait_for_cleanup()
        return report.measure_seconds(lambda: run_build(daemon, "--chain", *reversed(specs)))

    measure_own_chain()
    if not shutil.which("mock"):
        report.print_row(label, f"{measure_own_chain():.2f} s; no mock on PATH", "8x", None)
        return
    with MockChroot(benchmark.directory / "mock", benchmark.metalink_urls) as mock:
        source_rpms = list(map(mock.create_source_rpm, specs))
        mock.build_chain(source_rpms[:1])  # fills its caches
        measure_mock_chain = partial(report.measure_seconds, lambda: mock.build_chain(source_rpms))
        own_time, mock_time = report.measure_interleaved(ROUND_COUNT, measure_own_chain, measure_mock_chain)
    report.print_speedup(label, own_time, "mock --chain", mock_time, 8)


def measure_ordering(directory: Path, daemon: DaemonHarness, count: int) -> float:
    """Return the time from the command's start until the first member starts. Every spec is evaluated."""
    generator = random.Random(count)
    requirements = [generator.sample(range(index), min(index, 3)) for index in range(count)]
    specs = write_specs(directory / f"ordering{count}", requirements, EVALUATED_TAGS)
    generator.shuffle(specs)
    builds = []

    def start_chain() -> None:
        builds.append(run_build(daemon, "--chain", "--nowait", *specs))
        wait_until(lambda: "Starting member0\n" in read_log(builds[0]["tasks"][0]), timeout=900)

    seconds = report.measure_seconds(start_chain)
    daemon.client.cancel(builds[0]["id"])
    daemon.wait(builds[0]["id"])
    daemon.wait_for_cleanup()
    return seconds


def measure_evaluation(directory: Path, daemon: DaemonHarness) -> None:
    def measure_submission(specs: list[Path]) -> float:
        builds = []
        seconds = report.measure_seconds(lambda: builds.append(run_build(daemon, "--nowait", *specs)))
        daemon.wait(builds[0]["id"])
        return seconds

    cases = {"literal": "Source0: %{name}.txt\n", "evaluated": EVALUATED_TAGS}
    literal_time, evaluated_time = report.measure_interleaved(
        3 * ROUND_COUNT,
        *(partial(measure_submission, write_specs(directory / name, [[]], cases[name])) for name in cases),
    )
    measured = f"{literal_time:.2f} s with literal sources, {evaluated_time:.2f} s with an evaluation"
    report.print_row("`build --nowait`", measured, "", None)


def main() -> None:
    os.umask(0o022)  # mock may run as another user
    directory = Path(tempfile.mkdtemp(prefix="rpmsmith-bench-"))
    directory.chmod(0o755)
    try:
        with Mirror(get_distribution().link_into(directory / "mirror")) as mirror:
            benchmark = BuildRootBenchmark(directory, mirror, ROUND_COUNT)
            with benchmark.start_daemon(benchmark.metalink_urls) as daemon:
                measure_chain(benchmark, daemon)
                measure_evaluation(directory, daemon)
                small_time, large_time = (measure_ordering(directory, daemon, count) for count in (200, 2000))
        report.print_upper_bound("evaluating and ordering 200 specs", small_time, 10, "s")
        report.print_upper_bound("2,000 specs, as a multiple of that", large_time / small_time, 12, "x")
    finally:
        remove_tree(directory)


if __name__ == "__main__":
    main()
