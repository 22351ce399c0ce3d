"""From signed RPMs to served by a real Pulp, compared with copr-backend's requests and polling."""

import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.report import compute_medians, measure_seconds, print_speedup, print_upper_bound
from benchmarks.signing import MB, build_rpms
from rpmsmith_backend.names import Project
from rpmsmith_createrepo.package import Package
from rpmsmith_worker.results.chroot_repository import ChrootRepository
from rpmsmith_worker.results.pulp import packages
from rpmsmith_worker.results.pulp.connection import PulpConnection
from tests.pulp.copr_backend import CoprBackend
from tests.pulp.harness import BUILD_IDS, StorageHarness
from tests.pulp.served import fetch_checksums
from tests.pulp.server import Pulp

ROUND_COUNT, PACKAGE_COUNT, CONCURRENT_BUILD_COUNT = 3, 2000, 20
LARGE_BUILD, SMALL_BUILD = [15 * MB, 8 * MB, 4 * MB] + [300_000] * 10, [10_000] * 13

type Build = tuple[str, list[Package]]


class PulpBenchmark:
    def __init__(self, pulp: Pulp, harness: StorageHarness, work_directory: Path) -> None:
        self.pulp, self.harness, self.work_directory = pulp, harness, work_directory
        self.connection, self.numbers = PulpConnection(harness.database), itertools.count()

    def create_repository(self, prns: list[str], *, by_copr: bool) -> ChrootRepository:
        repository = self.harness.open_repository(Project("bench", f"p{next(BUILD_IDS)}"))
        backend, name = CoprBackend(self.pulp), get_name(repository)
        backend.create_repository(name) if by_copr else repository.create()
        if prns:
            backend.modify(backend.find_href("repositories", name), add_content_units=prns)
        return repository

    def create_build(self, repository: ChrootRepository, sizes: list[int]) -> Build:
        name = f"bench{next(self.numbers)}"
        rpms = build_rpms(self.work_directory / name, sizes, name=name)
        return self.harness.write_build(repository, {rpm.name: rpm.read_bytes() for rpm in rpms})

    def upload_build(self, repository: ChrootRepository, build: Build) -> list[str]:
        def upload_rpm(rpm: Package) -> str:
            path, build_id = repository.path / rpm.href, int(build[0][:8])
            return packages.upload_rpm(self.connection.client, path, build_id, repository.chroot).prn

        return self.connection.run_transfers(upload_rpm, build[1])

    def verify_builds(self, repository: ChrootRepository, builds: list[Build]) -> None:
        served = set(fetch_checksums(self.pulp, get_name(repository)).values())
        assert {rpm.checksum for _, rpms in builds for rpm in rpms} <= served

    def measure_build(self, repository: ChrootRepository, *, is_baseline: bool) -> float:
        directory_name, rpms = build = self.create_build(repository, LARGE_BUILD)
        if is_baseline:
            backend, paths = (
                CoprBackend(self.pulp, is_baseline=True),
                [repository.path / x.href for x in rpms],
            )
            publish = partial(backend.add_build, get_name(repository), int(directory_name[:8]), paths)
        else:
            publish = partial(repository.add_packages, *build, devel=False)
        seconds = measure_seconds(publish)
        self.verify_builds(repository, [build])
        return seconds

    def compare_builds(self, prns: list[str]) -> None:
        def measure_round() -> list[float]:
            return [
                self.measure_build(self.create_repository(prns, by_copr=by_copr), is_baseline=is_baseline)
                for by_copr, is_baseline in ((False, False), (True, False), (True, True))
            ]

        *actual, baseline = compute_medians([measure_round() for _ in range(ROUND_COUNT)])
        for creator, seconds in zip(("rpmsmith", "copr-backend"), actual, strict=True):
            case = f"13 RPMs (30 MB) into Pulp, {len(prns):,} packages, repository of {creator}"
            print_speedup(case, seconds, "copr-backend's requests", baseline, 3)

    def measure_concurrent_builds(self, prns: list[str], count: int) -> list[float]:
        """Return the seconds in total, the seconds after the last upload, and the version count."""
        repository, upload_rpm = self.create_repository(prns, by_copr=False), packages.upload_rpm
        builds, upload_ends = [self.create_build(repository, SMALL_BUILD) for _ in range(count)], []

        def record_upload(*arguments: Any) -> packages.Unit:
            unit = upload_rpm(*arguments)
            upload_ends.append(time.perf_counter())
            return unit

        started_at = time.perf_counter()
        with patch.object(packages, "upload_rpm", record_upload), ThreadPoolExecutor(count) as executor:
            list(executor.map(lambda build: repository.add_packages(*build, devel=False), builds))
        ended_at = time.perf_counter()
        self.verify_builds(repository, builds)
        (stored,) = self.pulp.list_objects("repositories/rpm/rpm/", name=get_name(repository))
        version_count = int(stored["latest_version_href"].split("/")[-2]) - bool(prns)
        return [ended_at - started_at, ended_at - max(upload_ends), version_count]

    def compare_concurrent_builds(self, prns: list[str]) -> None:
        rounds = [
            self.measure_concurrent_builds(prns, 1)
            + self.measure_concurrent_builds(prns, CONCURRENT_BUILD_COUNT)
            for _ in range(ROUND_COUNT)
        ]
        _, single, _, total, concurrent, version_count = compute_medians(rounds)
        case = (
            f"{CONCURRENT_BUILD_COUNT} builds into Pulp, {len(prns):,} packages: {total:.1f} s and "
            f"{version_count} publications; {concurrent:.2f} s after the uploads, and {single:.2f} s for one"
        )
        print_upper_bound(case, concurrent / single, 3, "times")


def get_name(repository: ChrootRepository) -> str:
    return f"{repository.project}/{repository.chroot}"


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        Pulp() as pulp,
        closing(StorageHarness(Path(directory, "state"), pulp.render_config())) as harness,
    ):
        benchmark = PulpBenchmark(pulp, harness, Path(directory))
        source = benchmark.create_repository([], by_copr=False)
        builds = (benchmark.create_build(source, [1000] * 100) for _ in range(PACKAGE_COUNT // 100))
        for prns in ([], [prn for build in builds for prn in benchmark.upload_build(source, build)]):
            benchmark.compare_builds(prns)
            benchmark.compare_concurrent_builds(prns)


if __name__ == "__main__":
    main()
