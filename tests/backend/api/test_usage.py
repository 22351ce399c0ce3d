"""`rpmsmith usage`, and who may use the operator's routes."""

import pytest
from sqlalchemy import true

from rpmsmith_backend.daemon.disk_usage import DiskUsageMeter
from rpmsmith_backend.errors import Forbidden, Unauthorized
from rpmsmith_backend.store.tables import ProjectRow
from rpmsmith_backend.tasks import usage
from tests.support.polling import wait_until
from tests.support.scheduler import SchedulerHarness
from tests.support.specs import render_spec


def wait_for_usage(client, by):
    wait_until(lambda: not any(row["measuring"] for row in client.list_usage(by)))
    return {row["project"] or row["owner"]: row for row in client.list_usage(by)}


def count_allocated_bytes(*directories):
    paths = [path for directory in directories for path in (directory, *directory.rglob("*"))]
    return sum(
        {status.st_ino: status.st_blocks * 512 for status in (path.lstat() for path in paths)}.values()
    )


def test_usage_follows_builds_forks_and_deletions(http_daemon, finished_build):
    client = http_daemon.create_client(http_daemon.client.create_token("usage", ["meter"])["secret"])
    tasks = [http_daemon.build(render_spec(), project) for project in ("meter/a", "meter/a:pr:7")]
    client.act("POST", "/projects/meter/a/fork", {"destination": "meter/b"})
    rows, directory = wait_for_usage(client, "project"), http_daemon.state / "results/meter"
    assert {name: (row["tasks"], row["disk_bytes"]) for name, row in rows.items()} == {
        "meter/a": (2, count_allocated_bytes(directory / "a", directory / "a:pr:7")),
        "meter/b": (0, count_allocated_bytes(directory / "b")),
    }
    seconds = sum(task["stages"]["build"] + task["stages"]["download"] for task in tasks)
    assert rows["meter/a"]["builder_seconds"] == pytest.approx(seconds, abs=0.001)
    assert client.list_usage("owner")[0]["disk_bytes"] == sum(row["disk_bytes"] for row in rows.values())

    client.act("DELETE", "/projects/meter/a")
    assert wait_for_usage(client, "project")["meter/a"] == {**rows["meter/a"], "disk_bytes": 0}
    names = [line.split()[0] for line in http_daemon.run_cli("usage", "--by", "project").stdout.splitlines()]
    assert names.index("meter/b") < names.index("meter/a") and finished_build["project"] in names


def test_an_imported_project_is_measured_without_following_links(tmp_path):
    database = SchedulerHarness(tmp_path).database
    (directory := tmp_path / "results/old/tree").mkdir(parents=True)
    (directory / "file").write_bytes(b"x" * 100_000)
    (directory / "hard link").hardlink_to(directory / "file")
    (directory / "symbolic link").symlink_to(tmp_path / "db")
    with database.begin_write() as session:
        session.add(ProjectRow(owner="old", name="tree"))
        session.flush()
        usage.insert_missing_rows(session)
        assert [row["measuring"] for row in usage.list_usage(session, "owner", true())] == [True]
    assert [DiskUsageMeter(database).measure_next_project() for _ in range(2)] == [True, False]
    with database.begin_read() as session:
        assert [row["disk_bytes"] for row in usage.list_usage(session, "owner", true())] == [
            count_allocated_bytes(directory)
        ]
    database.engine.dispose()


def test_the_operators_routes_reject_other_callers(workerless_daemon):
    secret = workerless_daemon.client.create_token("not-an-operator", ["acme"])["secret"]
    for token, error_class in ((None, Unauthorized), (secret, Forbidden)):
        client = workerless_daemon.create_client(token)
        for method, path in (
            ("GET", "/builders"),
            ("POST", "/builders/host/disable"),
            ("POST", "/builders/host/enable"),
            ("POST", "/reload"),
            ("GET", "/log/entries"),
        ):
            with pytest.raises(error_class):
                client.call(method, path)
    with pytest.raises(Unauthorized):
        workerless_daemon.create_client().list_usage()
