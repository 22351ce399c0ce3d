"""Publish a new build into 2,000 packages on S3, compared with createrepo_c, gpg and rclone.

Both start from signed RPMs in a local repository, and end when SeaweedFS serves signed repodata that lists
them. rpmsmith indexes and announces the build as a worker does, and its daemon publishes on a request.
"""

import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.fork import CHROOT, start_daemon
from benchmarks.repodata import (
    COPR_FLAGS,
    CREATEREPO_C,
    RPMS_PER_BUILD,
    RepodataBenchmark,
    describe_rpms,
    run_program,
)
from benchmarks.report import measure_interleaved, measure_seconds, print_row, print_speedup
from benchmarks.signing import PROJECT, open_benchmark
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.names import Project
from rpmsmith_backend.store.database import Database
from rpmsmith_worker.results.announcements import Announcer
from rpmsmith_worker.results.disk_repository import DiskRepository
from rpmsmith_worker.results.publishing.chroot_publisher import UPLOAD_THREAD_COUNT
from rpmsmith_worker.results.publishing.s3_store import S3Store
from rpmsmith_worker.results.results_tree import ResultsTree
from tests.support.destinations import download_packages
from tests.support.seaweedfs import BUCKET, PROGRAMS, S3Target, SeaweedFS

BUILD_COUNT, ROUND_COUNT = 154, 5
BASELINE_NAME = "createrepo_c, gpg and rclone"
CREATE_CLIENT = "import boto3; boto3.client('s3')"


def publish_with_baseline(
    directory: Path, gnupg: Path, server: SeaweedFS, *, names_the_build: str = ""
) -> None:
    """With `names_the_build`, rclone is told which directory is new, and does not list the bucket."""
    run_program(CREATEREPO_C, directory, *COPR_FLAGS, "--update", "--skip-stat")
    run_program("gpg", "--homedir", gnupg, "--batch", "--yes", "-ab", directory / "repodata/repomd.xml")
    remote = f":s3,provider=SeaweedFS,env_auth,no_check_bucket,endpoint='{server.url}':{BUCKET}/baseline"
    rclone = (PROGRAMS / "rclone", "--config=", "--size-only", "--fast-list", "--transfers=8")
    if names_the_build:
        run_program(
            *rclone, "copy", "--no-traverse", directory / names_the_build, f"{remote}/{names_the_build}"
        )
    else:
        run_program(*rclone, "sync", "--exclude=/repodata/**", directory, remote)
    run_program(*rclone, "sync", "--ignore-times", directory / "repodata", f"{remote}/repodata")


def main() -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with SeaweedFS() as server, open_benchmark() as signing:
        os.environ.update(server.environment)
        root, target = signing.work_directory, S3Target(server, "rpmsmith")
        builds, baseline_dir = RepodataBenchmark(root), root / "baseline"
        installation = Installation(root / "state", Config())
        announcer = Announcer(Database(installation), lambda _: None)
        with (
            start_daemon(signing) as client,
            ResultsTree(installation, None, announcer.announce_publication) as tree,
        ):
            repository = DiskRepository(tree, Project.parse(PROJECT), CHROOT)

            def add_build(rpms: list[Path]) -> None:
                repository.add_packages(rpms[0].parent.name, describe_rpms(rpms), devel=False)

            def measure_rpmsmith(templates: list[Path], publish: Callable[[], object]) -> float:
                rpms = builds.copy_build(repository.path, templates)
                os.sync()
                return measure_seconds(lambda: (add_build(rpms), publish()))

            def measure_baseline(templates: list[Path], is_named: bool) -> float:
                name = builds.copy_build(baseline_dir, templates)[0].parent.name * is_named
                os.sync()
                return measure_seconds(
                    lambda: publish_with_baseline(baseline_dir, signing.gnupg, server, names_the_build=name)
                )

            def measure_uploads(templates: list[Path]) -> float:
                def upload_rpm(rpm: Path) -> None:
                    with rpm.open("rb") as file:
                        store.upload(f"{prefix}/{rpm.name}", file)

                store, prefix = S3Store(f"s3://{BUCKET}/floor", None), uuid.uuid4()
                with ThreadPoolExecutor(UPLOAD_THREAD_COUNT) as executor:
                    return measure_seconds(lambda: list(executor.map(upload_rpm, templates)))

            for _ in range(BUILD_COUNT):
                add_build(rpms := builds.copy_build(repository.path))
                shutil.copytree(rpms[0].parent, baseline_dir / rpms[0].parent.name)
            by_api = partial(client.publish_project, PROJECT, target.location)
            by_command = partial(
                subprocess.run,
                [*signing.rpmsmith, "publish", "-p", PROJECT, target.location],
                check=True,
                stdout=subprocess.DEVNULL,
            )
            by_api()
            publish_with_baseline(baseline_dir, signing.gnupg, server)
            for size, templates in (("0.2 MB", builds.small[0]), ("30 MB", builds.large)):
                api, command, baseline, named, uploads, startup = measure_interleaved(
                    ROUND_COUNT,
                    *(partial(measure_rpmsmith, templates, each) for each in (by_api, by_command)),
                    *(partial(measure_baseline, templates, each) for each in (False, True)),
                    partial(measure_uploads, templates),
                    partial(measure_seconds, partial(run_program, sys.executable, "-c", CREATE_CLIENT)),
                )
                case = f"publish 13 RPMs ({size}) into 2,000 on S3"
                print_speedup(case, api, BASELINE_NAME, baseline, 3)
                print_speedup(case, api, "the same, with rclone copying only the build", named, 3)
                print_speedup(
                    f"{case}, by a new `rpmsmith publish` process", command, BASELINE_NAME, baseline, 3
                )
                floors = f"the RPMs' uploads {uploads * 1000:.0f} ms, starting boto3 {startup * 1000:.0f} ms"
                print_row(f"{case}, lower bounds", floors, "none", None)
        if len(download_packages(target.url, CHROOT)) != (BUILD_COUNT + 4 * ROUND_COUNT) * RPMS_PER_BUILD:
            raise RuntimeError("the bucket does not list every package")


if __name__ == "__main__":
    main()
