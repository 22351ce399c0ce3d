"""While the storage is read-only, full or corrupt, tasks wait, and the health check and `status` say why."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from tests.support.fault_injection import configure_faulty_pool, inject_fault
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.mount_namespace import MountNamespace
from tests.support.polling import is_listening, wait_until
from tests.support.specs import render_spec


@pytest.fixture(scope="module")
def namespace():
    with MountNamespace() as namespace:
        yield namespace


@pytest.fixture(scope="module")
def tmpfs_daemon(namespace, tmp_path_factory):
    """Its results and its database are each on a small tmpfs."""
    config = {"pools": [configure_faulty_pool()], "workers": {"lease_seconds": 12}}
    with HttpDaemonHarness(tmp_path_factory.mktemp("tmpfs_daemon"), **config) as daemon:
        namespace.mount_tmpfs(daemon.state / "results", "size=8m,nr_inodes=400")
        namespace.mount_tmpfs(daemon.state / "db", "size=16m")
        yield daemon.start(prefix=namespace.prefix)


def assert_unhealthy(daemon, *expected_texts):
    response = daemon.get("/healthz")
    assert (response.status, response.json()["storage"]) == (503, False)
    problems = "\n".join(daemon.client.overview()["problems"])
    assert all(text in problems for text in expected_texts), problems


def wait_until_healthy(daemon):
    wait_until(lambda: daemon.get("/healthz").status == 200)


def start_suspended_task(daemon, step, **options):
    """Return the id of a build that hangs before `step`, and the file whose removal lets it continue."""
    hang_file = inject_fault(daemon, f"hang before {step}")
    build_id = daemon.submit(render_spec(step), **options)
    wait_until(lambda: hang_file.read_text() == "hanging")
    return build_id, hang_file


@pytest.mark.parametrize("step", ["download", "move"])
def test_tasks_wait_while_the_results_are_read_only(tmpfs_daemon, namespace, step):
    results = tmpfs_daemon.state / "results"
    running_id, hang_file = start_suspended_task(tmpfs_daemon, step)
    wait_until(lambda: namespace.remount(results, "ro"))
    hang_file.unlink()
    pending_id = tmpfs_daemon.submit(render_spec("pending"))
    action_id = tmpfs_daemon.client.call("POST", "/projects/acme/tools/regenerate", {})["id"]
    message = f"{results} is on a read-only filesystem"
    assert_unhealthy(tmpfs_daemon, message, "remount")
    wait_until(lambda: f"[{running_id}-" in "".join(list_waits(tmpfs_daemon)))
    assert message in tmpfs_daemon.get_task(pending_id)["waiting"]
    assert namespace.remount(results, "rw")
    assert [tmpfs_daemon.wait(each)["reason"] for each in (running_id, pending_id)] == [None, None]
    assert tmpfs_daemon.client.call("GET", f"/actions/{action_id}", wait=60)["state"] == "succeeded"
    wait_until_healthy(tmpfs_daemon)


def test_a_running_build_waits_only_for_its_timeout(tmpfs_daemon, namespace):
    results = tmpfs_daemon.state / "results"
    build_id, hang_file = start_suspended_task(tmpfs_daemon, "build", timeout=1)
    wait_until(lambda: namespace.remount(results, "ro"))
    hang_file.unlink()
    reason = tmpfs_daemon.wait(build_id)["reason"]
    assert reason["code"] == "stalled" and "read-only" in reason["message"]
    assert namespace.remount(results, "rw")
    wait_until_healthy(tmpfs_daemon)


def list_waits(daemon):
    return [line for line in daemon.read_daemon_log().splitlines() if "Waiting, since" in line]


@pytest.mark.slow
def test_a_task_waits_while_other_files_fill_the_disk(tmpfs_daemon, namespace):
    build_id, hang_file = start_suspended_task(tmpfs_daemon, "signature")
    filler = namespace.fill_disk(tmpfs_daemon.state / "results/.filler")
    hang_file.unlink()
    wait_until(lambda: f"[{build_id}-" in "".join(list_waits(tmpfs_daemon)))
    assert_unhealthy(tmpfs_daemon, "results has less than", "rpmsmith prune")
    filler.unlink()
    assert tmpfs_daemon.wait(build_id)["reason"] is None
    wait_until_healthy(tmpfs_daemon)


def test_a_lack_of_inodes_is_reported(tmpfs_daemon, namespace):
    (directory := namespace.resolve(tmpfs_daemon.state / "results/.inodes")).mkdir()
    with pytest.raises(OSError, match="No space"):
        for index in range(400):
            (directory / str(index)).touch()
    assert_unhealthy(tmpfs_daemon, "free inodes")
    shutil.rmtree(directory)
    wait_until_healthy(tmpfs_daemon)


def test_a_full_database_disk_is_reported_without_a_write(tmpfs_daemon, namespace):
    filler = namespace.fill_disk(tmpfs_daemon.state / "db/filler")
    assert_unhealthy(tmpfs_daemon, "db has less than")
    assert "Problem: " in tmpfs_daemon.run_cli("status").stdout
    filler.unlink()
    wait_until_healthy(tmpfs_daemon)


def corrupt_table(database_file, table):
    with closing(sqlite3.connect(database_file)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (page,) = database.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", [table]).fetchone()
        (page_size,) = database.execute("PRAGMA page_size").fetchone()
    with database_file.open("r+b") as file:
        file.seek((page - 1) * page_size)
        file.write(b"\xa5" * page_size)


@pytest.mark.slow
def test_a_corrupt_database_is_reported_and_restarts_no_process(tmp_path):
    with HttpDaemonHarness(tmp_path) as daemon:
        database_file = daemon.state / "db/rpmsmith.sqlite"
        database = Database(Installation(daemon.state, Config()))
        database.write_with_retry(schema.migrate)
        database.engine.dispose()
        corrupt_table(database_file, "outbox")

        daemon.start_process()
        wait_until(lambda: is_listening(daemon.port))
        wait_until(lambda: not daemon.get("/healthz").json()["database"])
        assert daemon.get("/healthz").status == 503
        response = daemon.call_api("POST", "/uploads", b"x")
        assert f"{database_file} is corrupt" in response.json()["error"]
        message = daemon.run_cli("status").stdout
        assert f"{database_file} is corrupt" in message and "rpmsmith restore" in message
        wait_until(lambda: daemon.execute_sql("SELECT * FROM workers"))
        assert "restarting it" not in daemon.read_daemon_log()
        daemon.stop()

        # The daemon cannot even migrate this one.
        database_file.write_bytes(b"not a database" * 1000)
        for path in database_file.parent.glob("*.sqlite-*"):
            path.unlink()
        daemon.start_process()
        wait_until(lambda: is_listening(daemon.port))
        assert daemon.get("/healthz").status == 503
        assert "rpmsmith restore" in daemon.run_cli("status", status=1).stderr
        daemon.stop()

        database_file.unlink()
        wait_until_healthy(daemon.start())
