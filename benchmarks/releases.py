"""`add` of 1,000 RPMs, compared with rpmsign and createrepo_c; and `project check`, with dnf repoclosure.

Each time is that of the whole command, with a running daemon and an existing key.
"""

import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import createrepo_c

from benchmarks.fork import start_daemon
from benchmarks.generated_repository import GLIBC_REQUIREMENTS, write_generated_repodata
from benchmarks.repodata import COPR_FLAGS, CREATEREPO_C
from benchmarks.report import (
    measure_interleaved,
    measure_seconds,
    print_row,
    print_speedup,
    print_upper_bound,
)
from benchmarks.signing import build_rpms, open_benchmark, run_program
from rpmsmith_buildroot.package_pool import create_pool
from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.clients import list_locations
from tests.support.daemon import RPMSMITH, DaemonHarness
from tests.support.distribution import create_repository
from tests.support.distribution_repository import PackageSpec, build_rpm
from tests.support.ready_rpms import add_rpms, create_rpm

RPM_COUNT, DISTRIBUTION_SIZE, BROKEN_COUNT = 1000, 60_000, 10
PROJECT = "acme/tools"


def compare_adding() -> None:
    with open_benchmark() as benchmark, start_daemon(benchmark):
        directory, numbers = benchmark.work_directory, itertools.count()
        rpms = build_rpms(directory / "top", [20_000] * RPM_COUNT)

        def verify_repository(repository_dir: Path) -> None:
            if len(hrefs := list_locations(repository_dir)) != RPM_COUNT:
                raise RuntimeError(f"the repository lists {len(hrefs)} RPMs")
            benchmark.verify_signatures([repository_dir / href for href in hrefs[::10]])

        def measure_add() -> float:
            name, outputs = f"o/add{next(numbers)}", []
            run_program(*benchmark.rpmsmith, "key", "import", "-p", name, directory / "secret")
            os.sync()
            command = (*benchmark.rpmsmith, "add", "--json", "-p", name, *rpms)
            duration = measure_seconds(lambda: outputs.append(run_program(*command)))
            verify_repository(Path(json.loads(outputs[0])["tasks"][0]["repo_dir"]))
            return duration

        def measure_baseline(process_count: int) -> float:
            copy = directory / f"copy{next(numbers)}"
            os.sync()
            duration = measure_seconds(lambda: run_program("cp", "-r", rpms[0].parent, copy))
            duration += measure_seconds(lambda: benchmark.run_rpmsign(sorted(copy.iterdir()), process_count))
            duration += measure_seconds(lambda: run_program(CREATEREPO_C, copy, *COPR_FLAGS))
            verify_repository(copy)
            shutil.rmtree(copy)
            return duration

        times = measure_interleaved(3, measure_add, lambda: measure_baseline(1), lambda: measure_baseline(2))
        for name, duration in zip(("rpmsign", "two rpmsign"), times[1:], strict=True):
            print_speedup("add 1,000 RPMs", times[0], f"cp, {name} and createrepo_c", duration, 4)


def create_project_rpms(directory: Path, distribution_dir: Path) -> list[Path]:
    """Each requires eight packages of the distribution and two of the project. The last few lack one."""
    generator, reader = random.Random(0), createrepo_c.RepositoryReader.from_path(str(distribution_dir))
    names = [package.name for package in reader.iter_packages()]
    specs = []
    for index in range(RPM_COUNT):
        requires = [*GLIBC_REQUIREMENTS, "/bin/sh"]
        requires += (f"{names[int(len(names) * generator.random() ** 3)]}.so.1()(64bit)" for _ in range(8))
        requires += (
            f"own{generator.randrange(min(index + 1, RPM_COUNT - BROKEN_COUNT))} = 1" for _ in range(2)
        )
        requires += [f"absent{index}"] * (index >= RPM_COUNT - BROKEN_COUNT)
        specs.append(PackageSpec(f"own{index}", requires=requires, files={f"/usr/bin/own{index}": ""}))
    return [build_rpm(spec, directory, None) for spec in specs]


def load_pool(solv_file: Path) -> None:
    pool = create_pool("x86_64")
    pool.add_repo("distribution").add_solv(str(solv_file))
    pool.createwhatprovides()


def compare_checks(directory: Path) -> None:
    (generated := directory / "generated").mkdir()
    write_generated_repodata(generated, DISTRIBUTION_SIZE)
    create_repository(directory / "base", [PackageSpec("base", provides=[*GLIBC_REQUIREMENTS, "/bin/sh"])])
    chroot = configure_chroot(generated.as_uri(), (directory / "base").as_uri())
    expected = {f"own{index}" for index in range(RPM_COUNT - BROKEN_COUNT, RPM_COUNT)}
    with DaemonHarness(directory / "daemon", chroots=[chroot]) as daemon:
        rpms = create_project_rpms(directory / "rpms", generated)
        (task,) = add_rpms(daemon.start(), PROJECT, *rpms, chroots=[TEST_CHROOT])["tasks"]
        urls = (Path(task["repo_dir"]).as_uri(), *chroot["repos"])
        dnf = [
            "dnf",
            "-q",
            f"--installroot={directory}/root",
            "--releasever=1",
            "--setopt=reposdir=/dev/null",
        ]
        dnf += [*(f"--repofrompath=r{n},{url}" for n, url in enumerate(urls)), "repoclosure", "--check=r0"]

        def measure_command(command: list[str], pattern: str) -> float:
            results = []
            duration = measure_seconds(
                lambda: results.append(
                    subprocess.run(command, env=daemon.env, capture_output=True, text=True)
                )
            )
            if set(re.findall(pattern, results[0].stdout, re.MULTILINE)) != expected:
                raise RuntimeError(f"{command[0]} has reported other packages: {results[0]}")
            return duration

        measurements = (
            lambda: measure_command([RPMSMITH, "project", "check", PROJECT], r"^  (own\d+)-"),
            lambda: measure_command(dnf, r"^package: (own\d+)-"),
        )
        numbers = itertools.count()

        def measure_after_change() -> float:
            add_rpms(daemon, PROJECT, create_rpm(directory, f"new{next(numbers)}"), chroots=[TEST_CHROOT])
            return measurements[0]()

        has_baseline = not subprocess.run([*dnf, "--help"], capture_output=True).returncode
        measure_interleaved(1, *measurements[: 1 + has_baseline])  # fills the caches
        for state, measure in (("unchanged", measurements[0]), ("after a build", measure_after_change)):
            case = f"check 1,000 packages against 60,000, {state}"
            times = measure_interleaved(7, measure, *measurements[1:] * has_baseline)
            if has_baseline:
                print_speedup(case, times[0], "dnf repoclosure", times[1], 3)
            else:
                print_row(case, f"{times[0] * 1000:,.0f} ms; dnf has no repoclosure plugin", "3x", None)
        solv_file = max(daemon.state.glob("build-roots/**/*.solv"), key=lambda path: path.stat().st_size)
        (load_time,) = measure_interleaved(5, lambda: measure_seconds(lambda: load_pool(solv_file)))
        print_row("lower bound: libsolv loads the 60,000", f"{load_time * 1000:,.0f} ms", "none", None)
        times = [
            measure_seconds(lambda: daemon.client.call("GET", f"/projects/{PROJECT}/check"))
            for _ in range(21)
        ]
        print_upper_bound("read the stored check", statistics.median(times) * 1000, 100, "ms")


def main() -> None:
    cases = sys.argv[1:] or ("add", "check")
    if "add" in cases:
        compare_adding()
    if "check" in cases:
        with tempfile.TemporaryDirectory() as directory:
            compare_checks(Path(directory))


if __name__ == "__main__":
    main()
