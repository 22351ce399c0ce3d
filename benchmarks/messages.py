"""The delay from a repository's switch to a consumer's callback, and the listing of a large project."""

import json
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.generated_repository import write_generated_repodata
from benchmarks.report import measure_seconds, print_row, print_upper_bound
from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.services import RabbitMQ
from tests.support.specs import render_spec

BUILD_COUNT, PACKAGE_COUNT, PROJECT = 20, 10_000, "bench/large"
CONSUMER = """
import json, time

def consume(message):
    if message.topic.endswith("repository.changed"):
        print(json.dumps({"build": message.body["build"], "received_at": time.time()}), flush=True)
"""


def print_distribution(case: str, seconds: list[float]) -> None:
    print_upper_bound(f"{case}: median", 1000 * statistics.median(seconds), 100, "ms")
    print_upper_bound(f"{case}: 95th percentile", 1000 * statistics.quantiles(seconds, n=20)[-1], 100, "ms")


def measure_listing(daemon: HttpDaemonHarness) -> None:
    (chroot_dir := daemon.state / "results" / PROJECT / CHROOT).mkdir(parents=True)
    write_generated_repodata(chroot_dir, PACKAGE_COUNT)
    client = daemon.create_client()
    request_page = partial(client.call, "GET", f"/projects/{PROJECT}/packages")
    case = f"`/packages` of {PACKAGE_COUNT:,} packages"
    seconds = measure_seconds(request_page)
    print_row(f"{case}, the first request after another program wrote them", f"{seconds:.2f} s", "", None)
    packages = list(client.list_packages(PROJECT))
    assert len(packages) == PACKAGE_COUNT
    while daemon.client.overview()["unsent_messages"]:
        time.sleep(0.1)
    for name, query in {
        "a page of 100": {},
        "the next 1,000, latest only": {"latest": True, "limit": 1000, "after": request_page()["next_after"]},
        "one name": {"name": packages[-1]["name"]},
    }.items():
        print_distribution(
            f"{case}, {name}", [measure_seconds(partial(request_page, **query)) for _ in range(50)]
        )


def measure_delay(daemon: HttpDaemonHarness, consumer: subprocess.Popen, project: str) -> float:
    """The link `signed` is created immediately before the rename that switches the repodata."""
    build_id = daemon.submit(render_spec(version=str(time.time_ns())), project)
    task = daemon.wait(build_id)
    records = (json.loads(line) for line in consumer.stdout if line.startswith(b"{"))
    received_at = next(record["received_at"] for record in records if record["build"] == build_id)
    return received_at - Path(task["repo_dir"], "repodata/signed").lstat().st_mtime


def main() -> None:
    with tempfile.TemporaryDirectory() as name, RabbitMQ() as broker:
        directory = Path(name)
        (directory / "callback.py").write_text(CONSUMER)
        bus, callback = (
            {"config": broker.write_config(directory / "bus.toml", "bench")},
            f"{name}/callback.py:consume",
        )
        with (
            HttpDaemonHarness(directory, bus=bus) as daemon,
            broker.start_consumer(directory, "bench", callback, stdout=subprocess.PIPE) as consumer,
        ):
            try:
                measure_listing(daemon.start())
                for project, size in (
                    ("bench/small", "a new project"),
                    (PROJECT, f"{PACKAGE_COUNT:,} packages"),
                ):
                    # The first build also opens the broker connection, or indexes the generated repodata.
                    _, *delays = (measure_delay(daemon, consumer, project) for _ in range(BUILD_COUNT + 1))
                    print_distribution(f"From a repository's switch to a consumer's callback, {size}", delays)
            finally:
                consumer.kill()


if __name__ == "__main__":
    main()
