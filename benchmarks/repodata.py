"""Repodata updates, compared with createrepo_c (with Copr's flags) and createrepo-agent.

Run as `python -m benchmarks.repodata`. Every package has about 10 KB of XML. The initial packages of a large
repository are hard links with distinct metadata, since no measured program opens them.
"""

import gzip
import hashlib
import importlib.util
import itertools
import multiprocessing
import os
import random
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from pydoc_data.topics import topics

import createrepo_c

from benchmarks import report
from rpmsmith_createrepo.package import Package, describe, format_stamp
from rpmsmith_createrepo.repository import Change, Repository
from rpmsmith_signer.signer import open_signer
from rpmsmith_worker.results.rpm_parser_pool import RpmParserPool

RPMS_PER_BUILD = 13
BUILD_BYTES = 30 << 20
NAME_PLACEHOLDER = "pkg000000"  # in every name; each copy of a build substitutes a name of the same length

UPDATE_CASES = "add 13 RPMs (30 MB)", "remove a build"
UPDATE_TARGETS = {  # by package count, the speedups of each case
    100: [{"createrepo_c": 1}],
    10_000: [{"createrepo_c": 20, "createrepo-agent": 15}, {"createrepo_c": 20, "createrepo-agent": 5}],
    50_000: [{"createrepo_c": 20, "createrepo-agent": 25}, {"createrepo_c": 20, "createrepo-agent": 5}],
}

CREATEREPO_C = str(Path(createrepo_c.__file__).parent / "data/bin/createrepo_c")  # without its Python wrapper
COPR_FLAGS = [
    "--no-database",
    "--ignore-lock",
    "--local-sqlite",
    "--workers",
    "8",
    "--general-compress-type=gz",
]
RPMSMITH = str(Path(sys.executable).with_name("rpmsmith"))

# A child's peak RSS includes that of its parent, so a small process starts it.
PEAK_RSS_SCRIPT = """import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(status != 0)"""


def run_program(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def count_packages(directory: Path) -> int:
    primary = createrepo_c.Repomd(str(directory / "repodata/repomd.xml"))["primary"]
    with gzip.open(directory / primary.location_href) as file:
        return int(re.findall(rb'packages="(\d+)"', file.read(500))[0])


def assert_package_count(directory: Path, package_count: int) -> None:
    if count_packages(directory) != package_count:
        raise SystemExit(f"{directory} lists {count_packages(directory)} packages, not {package_count}")


def build_rpms(top_directory: Path, seed: int, payload_bytes: int) -> list[Path]:
    """Build RPMs with real file names and prose, so that their XML compresses realistically."""
    generator = random.Random(seed)
    stdlib = Path(sysconfig.get_path("stdlib"))
    paths = [str(path.relative_to(stdlib)) for path in sorted(stdlib.glob("[!s]*/**/*.py*"))]
    paths = [path for path in paths if re.fullmatch(r"[\w/.-]+", path)]
    words = re.findall(r"[A-Za-z]+", " ".join(topics.values()))

    def generate_prose(length: int) -> str:
        start = generator.randrange(len(words) - length)
        return " ".join(words[start : start + length])

    spec = [
        f"Name: {NAME_PLACEHOLDER}\nVersion: 1.{seed}\nRelease: 1\nSummary: s\nLicense: MIT\n%description\ns"
    ]
    install = ["%install\nmkdir -p %{buildroot}/opt"]
    for number in range(RPMS_PER_BUILD):
        requires = ", ".join(f"lib{word}.so.1()(64bit)" for word in generator.sample(words, 16))
        spec += [f"%package p{number}\nSummary: {generate_prose(6)}\nRequires: {requires}"]
        spec += [f"%description p{number}\n{generate_prose(50)}\n%files p{number}\n/opt/{number}"]
        start = generator.randrange(len(paths) - 55)
        spec += [
            f"%ghost %attr(644,root,root) /usr/lib/{NAME_PLACEHOLDER}/{path}"
            for path in paths[start : start + 55]
        ]
        install += [f"head -c {payload_bytes // RPMS_PER_BUILD} /dev/urandom > %{{buildroot}}/opt/{number}"]
    changes = [
        f"* Mon Jan 01 2024 Packager <packager@example.com> - 1.{n}\n- {generate_prose(14)}"
        for n in range(10)
    ]
    top_directory.mkdir()
    (top_directory / "spec").write_text("\n".join([*spec, *install, "%changelog", *changes, ""]))
    defines = [f"_topdir {top_directory}", "_binary_payload w0.gzdio", "__os_install_post %{nil}"]
    command = [
        "rpmbuild",
        "-bb",
        "--nodeps",
        *(f"--define={define}" for define in defines),
        str(top_directory / "spec"),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return sorted(top_directory.glob("RPMS/*/*.rpm"))


class RepodataBenchmark:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.state = root / "state"
        self.small = [build_rpms(root / f"small{seed}", seed, 100_000) for seed in range(8)]
        self.large = build_rpms(root / "large", 8, BUILD_BYTES)
        self.ids = itertools.count(1)
        signer = open_signer(root / "keys")
        self.sign = partial(signer.sign_detached, signer.key("bench/repodata", create=True))

    def open_repository(self, directory: Path) -> Repository:
        return Repository(directory, cache_dir=self.root / "cache", sign=self.sign, marked_only=True, grace=0)

    def copy_build(self, directory: Path, templates: Sequence[Path] = ()) -> list[Path]:
        number = next(self.ids)
        name = f"pkg{number:06}"
        build_directory = directory / f"{number:08}-{name}"
        build_directory.mkdir(parents=True)
        for template in templates or self.small[number % len(self.small)]:
            content = template.read_bytes().replace(NAME_PLACEHOLDER.encode(), name.encode())
            (build_directory / template.name.replace(NAME_PLACEHOLDER, name)).write_bytes(content)
        return sorted(build_directory.iterdir())

    def grow_repository(self, directory: Path, package_count: int) -> None:
        """Add packages until the repository lists `package_count`."""
        repository = self.open_repository(directory)
        repository.apply(Change())
        clones = itertools.islice(self._generate_clones(directory), package_count - count_packages(directory))
        while batch := list(itertools.islice(clones, 20_000)):
            repository.apply(Change(packages=batch))
        assert_package_count(directory, package_count)
        os.sync()

    def _generate_clones(self, directory: Path) -> Iterator[Package]:
        builds = [[(rpm, describe(rpm, f"DIRECTORY/{rpm.name}")) for rpm in build] for build in self.small]
        for build in itertools.cycle(builds):
            number = next(self.ids)
            name, build_directory = f"pkg{number:06}", f"{number:08}-pkg{number:06}"
            (directory / build_directory).mkdir()
            for rpm, package in build:
                href = f"{build_directory}/{rpm.name.replace(NAME_PLACEHOLDER, name)}"
                os.link(rpm, directory / href)
                checksum = hashlib.sha256(href.encode()).hexdigest()
                xml = package.xml
                for old, new in (
                    (NAME_PLACEHOLDER, name),
                    ("DIRECTORY", build_directory),
                    (package.checksum, checksum),
                ):
                    xml = tuple(fragment.replace(old.encode(), new.encode()) for fragment in xml)
                yield package._replace(
                    href=href,
                    name=package.name.replace(NAME_PLACEHOLDER, name),
                    source_rpm=package.source_rpm.replace(NAME_PLACEHOLDER, name),
                    checksum=checksum,
                    stamp=format_stamp(rpm.stat()),
                    xml=xml,
                )


@cache
def get_rpm_parsers() -> RpmParserPool:
    return RpmParserPool(min(os.process_cpu_count() or 1, 4))


def describe_rpms(rpms: Sequence[Path]) -> list[Package]:
    """Read `rpms` as the daemon does, in its long-lived parser processes."""
    return get_rpm_parsers().describe_all([(rpm, f"{rpm.parent.name}/{rpm.name}") for rpm in rpms])


Step = Callable[[list[Path]], object]


def create_measurements(
    benchmark: RepodataBenchmark, directory: Path, add: Step, remove: Step, incoming: Path | None = None
) -> list[Callable[[], float]]:
    """Return two measurements, which add a build and remove it. Each verifies the package count."""
    initial_count = count_packages(directory)
    rpms: list[Path] = []

    def measure_addition() -> float:
        rpms[:] = benchmark.copy_build(incoming or directory, benchmark.large)
        os.sync()  # otherwise the measured syncs would write these files
        describe_rpms(
            benchmark.small[0]
        )  # the daemon's parsers are running, since they have checked the RPMs
        seconds = report.measure_seconds(lambda: add(rpms))
        assert_package_count(directory, initial_count + RPMS_PER_BUILD)
        return seconds

    def measure_removal() -> float:
        os.sync()
        seconds = report.measure_seconds(lambda: remove(rpms))
        assert_package_count(directory, initial_count)
        shutil.rmtree(rpms[0].parent, ignore_errors=True)
        return seconds

    return [measure_addition, measure_removal]


def create_library_measurements(benchmark: RepodataBenchmark, directory: Path) -> list[Callable[[], float]]:
    return create_measurements(
        benchmark,
        directory,
        lambda rpms: benchmark.open_repository(directory).apply(Change(packages=describe_rpms(rpms))),
        lambda rpms: benchmark.open_repository(directory).apply(Change(remove=[rpms[0].parent.name])),
    )


def create_command_measurements(benchmark: RepodataBenchmark, directory: Path) -> list[Callable[[], float]]:
    command = RPMSMITH, "--state-dir", benchmark.state, "repo", directory
    return create_measurements(
        benchmark,
        directory,
        lambda rpms: run_program(*command, "--add", rpms[0].parent.name),
        lambda rpms: run_program(*command, "--delete", rpms[0].parent.name),
    )


def create_createrepo_measurements(
    benchmark: RepodataBenchmark, directory: Path
) -> list[Callable[[], float]]:
    update = "--update", "--skip-stat", "--recycle-pkglist"
    command = CREATEREPO_C, directory, *COPR_FLAGS, "--cachedir", benchmark.root / "checksums", *update

    def add(rpms: list[Path]) -> None:
        (benchmark.root / "pkglist").write_text("".join(f"{rpm.relative_to(directory)}\n" for rpm in rpms))
        run_program(*command, "--pkglist", benchmark.root / "pkglist")

    return create_measurements(
        benchmark,
        directory,
        add,
        lambda rpms: run_program(*command, "--excludes", f"*{rpms[0].parent.name}/*"),
    )


@contextmanager
def open_agent_measurements(
    benchmark: RepodataBenchmark, directory: Path
) -> Iterator[list[Callable[[], float]]]:
    """Start createrepo-agent in this process, and load the repository before any measurement."""
    import createrepo_agent

    arches = [directory.name]
    with (
        createrepo_agent.Server(str(directory.parent)),
        createrepo_agent.Client(str(directory.parent)) as client,
    ):

        def add(rpms: list[Path]) -> None:
            for rpm in rpms:
                client.add(str(rpm), arches)
            client.commit()

        def remove(rpms: list[Path]) -> None:
            for rpm in rpms:
                client.remove_name(rpm.name.rsplit("-", 2)[0], arches)
            client.commit()

        steps = create_measurements(benchmark, directory, add, remove, benchmark.root / "incoming")
        for step in steps:
            step()
        yield steps


def copy_repository(directory: Path, copy: Path) -> Path:
    """Copy the repository to `copy` without its signature, for another program to update."""
    copy.parent.mkdir(exist_ok=True)
    run_program("cp", "-alL", directory, copy)
    (copy / "repodata/repomd.xml.asc").unlink()
    (copy / "repodata/repomd.xml").unlink()
    shutil.copy(directory / "repodata/repomd.xml", copy / "repodata")
    return copy


def measure_updates(
    benchmark: RepodataBenchmark, directory: Path, package_count: int, round_count: int
) -> None:
    with ExitStack() as stack:
        temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=benchmark.root)))
        steps = {
            "daemon": create_library_measurements(benchmark, directory),
            "createrepo_c": create_createrepo_measurements(
                benchmark, copy_repository(directory, temporary_directory / "copr")
            ),
        }
        if package_count == 10_000:
            steps["command"] = create_command_measurements(
                benchmark, copy_repository(directory, temporary_directory / "command")
            )
            # This fills the command's cache.
            Repository(temporary_directory / "command", cache_dir=benchmark.state / "cache").apply(Change())
        if package_count > 100 and importlib.util.find_spec("createrepo_agent"):
            steps["createrepo-agent"] = stack.enter_context(
                open_agent_measurements(
                    benchmark, copy_repository(directory, temporary_directory / "a/x86_64")
                )
            )
        medians = iter(report.measure_interleaved(round_count, *itertools.chain(*steps.values())))
        seconds = {name: (next(medians), next(medians)) for name in steps}

    for n, (case, targets) in enumerate(zip(UPDATE_CASES, UPDATE_TARGETS[package_count], strict=False)):
        case += f" at {package_count:,} packages"
        for baseline_name, target in targets.items():
            if baseline_name in seconds:
                report.print_speedup(
                    f"{case}, in the daemon",
                    seconds["daemon"][n],
                    baseline_name,
                    seconds[baseline_name][n],
                    target,
                )
            else:
                report.print_row(
                    f"{case}, in the daemon", f"{baseline_name} is not installed", f"{target}x", is_met=False
                )
        if "command" in seconds:
            actual_time, baseline_time = seconds["command"][n], seconds["createrepo_c"][n]
            report.print_speedup(f"{case}, whole process", actual_time, "createrepo_c", baseline_time, 8)


def measure_simultaneous_publishes(benchmark: RepodataBenchmark, directory: Path) -> None:
    """Measure simultaneous publishes only, since the daemon describes a build's RPMs before it publishes."""

    def measure_publish(build_count: int) -> float:
        initial_count = count_packages(directory)
        builds = [benchmark.copy_build(directory) for _ in range(build_count)]
        changes = [Change(packages=describe_rpms(rpms)) for rpms in builds]
        os.sync()
        barrier = threading.Barrier(build_count + 1)

        def publish(change: Change) -> None:
            barrier.wait()
            benchmark.open_repository(directory).apply(change)

        with ThreadPoolExecutor(build_count) as pool:
            published = pool.map(publish, changes)
            seconds = report.measure_seconds(lambda: (barrier.wait(), list(published)))
        assert_package_count(directory, initial_count + build_count * RPMS_PER_BUILD)
        benchmark.open_repository(directory).apply(Change(remove=[rpms[0].parent.name for rpms in builds]))
        for rpms in builds:
            shutil.rmtree(rpms[0].parent)
        return seconds

    one, fifty = report.measure_interleaved(5, partial(measure_publish, 1), partial(measure_publish, 50))
    measured = f"{fifty * 1000:,.0f} ms; one build {one * 1000:,.0f} ms: {fifty / one:.1f}x"
    case = "50 described builds publishing at once at 10,000 packages"
    report.print_row(case, measured, "at most 5x", fifty <= 5 * one)


def measure_full_index(benchmark: RepodataBenchmark, payload_bytes: int) -> None:
    directory = benchmark.root / "full"
    templates = build_rpms(benchmark.root / f"payload{payload_bytes}", 9, payload_bytes * RPMS_PER_BUILD)
    rpms = [rpm for _ in range(154) for rpm in benchmark.copy_build(directory, templates)]
    for rpm in rpms[2000:]:
        rpm.unlink()

    cache_directory = benchmark.root / "cold"

    def measure_without_cache(index: Callable[[], object]) -> float:
        for build_directory in directory / "repodata", cache_directory:
            shutil.rmtree(build_directory, ignore_errors=True)
        os.sync()
        seconds = report.measure_seconds(index)
        assert_package_count(directory, 2000)
        return seconds

    def index_in_child() -> None:
        """Index in a forked child, which has no threads, so that the library uses every core."""
        apply = Repository(directory, cache_dir=cache_directory).apply
        process = multiprocessing.get_context("fork").Process(target=apply, args=[Change(full=True)])
        process.start()
        process.join()

    library, command, baseline_time = report.measure_interleaved(
        5,
        partial(measure_without_cache, index_in_child),
        partial(
            measure_without_cache,
            partial(run_program, RPMSMITH, "--state-dir", cache_directory, "repo", directory),
        ),
        partial(
            measure_without_cache,
            partial(run_program, CREATEREPO_C, directory, *COPR_FLAGS, "--cachedir", cache_directory),
        ),
    )
    case = f"full index of 2,000 RPMs of {rpms[0].stat().st_size / 1000:,.0f} KB from nothing"
    report.print_speedup(f"{case}, in a warm process", library, "createrepo_c", baseline_time, 1)
    report.print_speedup(f"{case}, whole process", command, "createrepo_c", baseline_time, 1)
    shutil.rmtree(directory)


def measure_peak_memory(benchmark: RepodataBenchmark, directory: Path, package_count: int) -> None:
    build_directory = benchmark.copy_build(directory, benchmark.large)[0].parent
    (directory / "repodata/repomd.xml.asc").unlink()  # this add has no key
    add = f"""from pathlib import Path
from rpmsmith_createrepo.repository import Change, Repository
cache_dir = Path({str(benchmark.root / "cache")!r})
Repository(Path({str(directory)!r}), cache_dir=cache_dir, marked_only=True).apply(
    Change(add=[{build_directory.name!r}]))"""
    kilobytes = int(run_program(sys.executable, "-c", PEAK_RSS_SCRIPT, sys.executable, "-c", add))
    assert_package_count(directory, package_count + RPMS_PER_BUILD)
    report.print_upper_bound(
        f"peak memory of an add at {package_count:,} packages", kilobytes * 1024 / 1e6, 100, "MB"
    )


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="rpmsmith-") as root:
        benchmark = RepodataBenchmark(Path(root))
        for payload_bytes in 8_000, 500_000:
            measure_full_index(benchmark, payload_bytes)
        directory = benchmark.root / "repository"
        for package_count, round_count in (100, 7), (10_000, 5), (50_000, 3), (250_000, 0):
            benchmark.grow_repository(directory, package_count)
            if round_count:
                measure_updates(benchmark, directory, package_count, round_count)
            if package_count == 10_000:
                measure_simultaneous_publishes(benchmark, directory)
            measure_peak_memory(benchmark, directory, package_count)


if __name__ == "__main__":
    main()
