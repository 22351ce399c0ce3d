"""Several hosts: PostgreSQL, an external Redis and a shared results tree."""

import signal
import time

import psycopg
import pytest

from tests.support.clients import read_log
from tests.support.fault_injection import configure_faulty_pool, inject_fault
from tests.support.polling import wait_until
from tests.support.services import PostgreSQL, Redis
from tests.support.specs import GATED, render_spec

pytestmark = pytest.mark.slow

LEASE = 4


@pytest.fixture
def services():
    with PostgreSQL() as database, Redis() as redis:
        yield database, redis


@pytest.fixture
def host(services, create_daemon, tmp_path):
    database, redis = services
    shared = {"database_url": database.url, "redis_url": redis.url, "shared_dir": str(tmp_path / "shared")}

    def start(name):
        if name == "server":
            return create_daemon(
                name, **shared, pools=[], workers={"lease_seconds": LEASE, "slots": 0}
            ).start()
        pools = [configure_faulty_pool(capacity=1)]
        return create_daemon(
            name, **shared, host_name=name, pools=pools, workers={"lease_seconds": LEASE}
        ).start("worker")

    return start


def wait_for_workers(server, count):
    wait_until(lambda: server.client.overview()["workers"] == count)


def test_another_host_takes_over_from_one_that_is_killed(host):
    server, one, two = host("server"), host("one"), host("two")
    wait_for_workers(server, 2)
    builds = [server.submit(render_spec(name, build=GATED)) for name in ("a", "b")]
    for build in builds:
        server.wait_for_gate(build)
    assert (len(one.list_sandboxes()), len(two.list_sandboxes())) == (1, 1)
    one.kill()
    wait_until(
        lambda: two.open_gate() or all(server.get_task(build)["state"] == "succeeded" for build in builds)
    )
    assert sorted(server.assert_published_once(build)["attempts"] for build in builds) == [1, 2]
    one.start("worker").wait_for_cleanup()


@pytest.mark.parametrize("point", ["before createrepo", "after move"])
def test_a_worker_that_was_only_frozen_neither_publishes_nor_reports(host, point):
    server, one = host("server"), host("one")
    wait_for_workers(server, 1)
    hang = inject_fault(one, f"hang {point}")
    build = server.submit(render_spec())
    wait_until(lambda: hang.read_text() == "hanging")
    frozen = one.list_processes()
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    try:
        hang.unlink()
        host("two")
        task = server.assert_published_once(build)
        server.run_cli("delete", build)
    finally:
        for process in reversed(frozen):
            process.send_signal(signal.SIGCONT)
    wait_until(lambda: "lease has expired" in one.read_daemon_log())
    assert not list((server.dir.parent / "shared/results").rglob("*-hello"))
    assert "Finished build" not in one.read_daemon_log()
    assert server.list_topics(build) == ["build.start", "chroot.start", "build.end"]
    assert task["attempts"] == 1


def test_builds_survive_the_database_and_redis(host, services):
    server, one = host("server"), host("one")
    wait_for_workers(server, 1)
    running, queued = server.submit(render_spec("running", build=GATED)), server.submit(render_spec("queued"))
    server.wait_for_gate(running)
    workers = one.list_workers()
    for service in services:
        service.stop()
    one.open_gate()
    time.sleep(2 * LEASE)
    for service in services:
        service.start()
    for build in (running, queued):
        task = server.assert_published_once(build)
        assert "Resuming" not in read_log(task)
    assert one.list_workers() == workers
    with psycopg.connect(services[0].url) as database:
        assert database.execute("SELECT count(*) FROM leases").fetchone() == (0,)
