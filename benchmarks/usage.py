"""Listings, filters, `usage` and the metrics, with a long history of which half is private."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from sqlalchemy import insert, select, update

from benchmarks.report import measure_seconds, print_upper_bound
from rpmsmith_backend.names import Project
from rpmsmith_backend.states import Origin, Stage, State
from rpmsmith_backend.store.tables import Build, Delivery, Label, Message, ProjectRow, ProjectUsage, Task
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.scheduler import SchedulerHarness, enqueue_copies

BUILD_COUNT, PROJECT_COUNT = 100_000, 1000

PATHS = [
    *("/metrics", "/", "/api/v1/projects", "/api/v1/projects/owner2/p", "/api/v1/events?after=50000"),
    *(f"/api/v1/builds?{query}" for query in ("", "owner=owner2", "package=none", "label=commit=77")),
    *(f"/api/v1/builds?{query}" for query in ("label=branch=1", "owner=owner2&state=failed&label=branch=1")),
]


def fetch_path(daemon: HttpDaemonHarness, path: str, **headers: str) -> None:
    assert daemon.get(path, **headers).status == 200


def create_history(state_dir: Path, build_count: int = BUILD_COUNT) -> None:
    harness = SchedulerHarness(state_dir)
    enqueue_copies(harness.database, harness.submit(), build_count, PROJECT_COUNT)
    with harness.database.begin_write() as session:
        session.execute(update(Build).values(state=State.SUCCEEDED))
        session.execute(update(Task).values(state=State.SUCCEEDED, stage=Stage.FINISH, needs_queueing=False))
        layout = harness.database.installation.layout
        for index in range(PROJECT_COUNT):
            project, is_private = Project(owner := f"owner{index}", "p"), bool(index % 2)
            layout.set_private(project, is_private)
            layout.get_project_dir(project).mkdir(parents=True)
            layout.get_pubkey_file(project).write_text("key")
            task_count = build_count // PROJECT_COUNT
            session.add(ProjectUsage(project=f"{owner}/p", owner=owner, task_count=task_count))
            session.add(ProjectRow(owner=owner, name="p", origin=Origin.NATIVE, is_private=is_private))
        rows = [
            {"build_id": index, "key": key, "value": str(index % count)}
            for index in session.scalars(select(Build.id))
            for key, count in (("commit", build_count), ("branch", 2))
        ]
        session.connection().execute(insert(Label), rows)
        messages = select(Build.id.label("build_id"), Build.scope).order_by(Build.id)
        statement = insert(Message).values(uuid="", destination="bus", task_key="", topic="", body={})
        statement = statement.values(delivery=Delivery.SENT, created_at=time.time())
        session.connection().execute(statement, session.execute(messages).mappings().all())


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, HttpDaemonHarness(directory) as daemon:
        create_history(daemon.state)
        client = daemon.start().create_client(daemon.token)
        wait_until(lambda: any(row["disk_bytes"] for row in client.list_usage()))
        assert len(client.list_usage("project")) >= PROJECT_COUNT
        for name, request in {
            "`usage --by owner`": partial(client.list_usage, "owner"),
            "`usage --by project`": partial(client.list_usage, "project"),
            **{f"`{path}`": partial(fetch_path, daemon, path) for path in PATHS},
        }.items():
            times = [1000 * measure_seconds(request) for _ in range(100)]
            case = f"{name}, {BUILD_COUNT:,} builds in {PROJECT_COUNT:,} projects"
            print_upper_bound(f"{case}: 95th percentile", statistics.quantiles(times, n=20)[-1], 100, "ms")
        fetch = partial(fetch_path, daemon, Authorization=f"Bearer {daemon.token}")
        differences = [
            measure_seconds(partial(fetch, "/private/owner1/p/pubkey.gpg"))
            - measure_seconds(partial(fetch, "/results/owner2/p/pubkey.gpg"))
            for _ in range(500)
        ]
        print_upper_bound(
            "A token's check in a download: median", 1000 * statistics.median(differences), 1, "ms"
        )


if __name__ == "__main__":
    main()
