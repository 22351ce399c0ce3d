"""Whichever process dies, and whenever, an accepted build is published once."""

import signal
import subprocess

import pytest
import redis
from rq.serializers import JSONSerializer

from rpmsmith_backend.store import redis_client
from rpmsmith_osutil.files import shorten_socket_path
from tests.support.clients import read_log
from tests.support.daemon import CHROOT, RPMSMITH
from tests.support.fault_injection import configure_faulty_pool, inject_fault
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

STAGES = ("build", "download", "check", "sign", "createrepo", "finish")
STEPS = ("acquire", "start", "release", "move", "mark", "announce", "pubkey", "compress")
POINTS = [f"kill {position} {stage}" for stage in STAGES for position in ("before", "after")]
POINTS += [f"kill after {step}" for step in STEPS] + ["kill before release", "kill before announce"]
POINTS += [f"term after {step}" for step in ("acquire", "build", "download", "sign", "createrepo", "finish")]


@pytest.mark.parametrize(
    "point", [*POINTS[::2], *(pytest.param(each, marks=pytest.mark.slow) for each in POINTS[1::2])]
)
def test_the_worker_dies_at_each_boundary(faulty, project, point):
    fault = inject_fault(faulty, point)
    task = faulty.assert_published_once(faulty.submit(render_spec(), project))
    assert not fault.exists()
    assert read_log(task, "builder-live.log").count("Executing(%build)") == 1
    assert read_log(task).splitlines()[0].endswith("Marking build as starting")
    assert task["attempts"] == 1
    faulty.wait_for_cleanup()
    wait_until(lambda: faulty.execute_sql("SELECT * FROM leases") == [])


@pytest.mark.parametrize("end", ["kill", "stop"])
@pytest.mark.slow
def test_a_running_build_is_attached_again_after_a_restart(faulty, project, end):
    counting = "for n in $(seq 200); do echo line $n; sleep 0.01; done & "
    build = faulty.submit(render_spec(build=f"set +x; {counting}{GATED}; wait"), project)
    queued = faulty.submit(render_spec("queued"), project, after=build)
    faulty.wait_for_gate(build)
    follow = [RPMSMITH, "logs", str(build), "-f", "--builder"]
    with subprocess.Popen(follow, env=faulty.env, stdout=subprocess.PIPE, text=True) as follower:
        start = follower.stdout.readline()
        getattr(faulty, end)()
        assert len(faulty.list_sandboxes()) == 1
        faulty.start()
        wait_until(lambda: "Attaching to the build again" in read_log(faulty.get_task(build)))
        faulty.open_gate()
        log = read_log(faulty.assert_published_once(build), "builder-live.log")
        assert start + follower.stdout.read() == log
    assert [line for line in log.splitlines() if line.startswith("line ")] == [
        f"line {n + 1}" for n in range(200)
    ]
    faulty.assert_published_once(queued)


def test_a_build_that_ended_while_the_daemon_was_stopped_is_not_timed_out(faulty, project):
    build = faulty.submit(render_spec(build=GATED), project, timeout=600)
    faulty.wait_for_gate(build)
    faulty.kill()
    faulty.open_gate()
    wait_until(lambda: (faulty.list_sandboxes()[0] / "box/work/job/status").exists())
    faulty.execute_sql(f"UPDATE tasks SET deadline = 1, monotonic_deadline = 1 WHERE build_id = {build}")
    faulty.start()
    faulty.assert_published_once(build)


def test_redis_dies_and_loses_everything(faulty, project):
    running = faulty.submit(render_spec("running", build=GATED), project)
    faulty.wait_for_gate(running)
    (server,) = faulty.list_processes("unixsocket")
    server.send_signal(signal.SIGSTOP)
    offered = faulty.submit(render_spec("offered"), project)
    server.kill()
    faulty.assert_published_once(offered)
    faulty.open_gate()
    faulty.assert_published_once(running)


def test_invalid_data_in_redis_stops_no_slot(faulty, project):
    ((worker,),) = faulty.execute_sql("SELECT id FROM workers")
    with (
        shorten_socket_path(faulty.state / "run/redis.sock") as path,
        redis.Redis(unix_socket_path=path) as connection,
    ):
        queue = redis_client.get_queue(connection, "task", worker)
        assert queue.serializer is JSONSerializer
        for number in range(10):
            connection.rpush(queue.key, "null", "{broken", f"junk{number}")
            connection.hset(f"rq:job:junk{number}", "data", "{broken")
            queue.enqueue(redis_client.JOB_FUNCTION, "task", None)
            queue.enqueue(redis_client.JOB_FUNCTION, "task", 987654, 1)
    faulty.assert_published_once(faulty.submit(render_spec(), project))


@pytest.mark.slow
def test_a_task_that_keeps_crashing_its_worker_fails_alone(faulty, project):
    unaffected = faulty.submit(render_spec("unaffected", build=GATED), project)
    faulty.wait_for_gate(unaffected)
    inject_fault(faulty, "kill before sign", "poison")
    task = faulty.assert_nothing_published(faulty.submit(render_spec("poison"), project), "worker_crashed")
    assert task["reason"]["blame"] == "infrastructure"
    faulty.open_gate()
    assert faulty.assert_published_once(unaffected)["attempts"] == 1


def test_a_crash_of_the_rpm_parser_does_not_crash_the_worker(faulty, project):
    wait_until(lambda: faulty.list_processes("rpm_parser_pool"))
    workers = faulty.list_workers()
    for child in faulty.list_processes("rpm_parser_pool"):
        child.kill()
    faulty.assert_published_once(faulty.submit(render_spec(), project))
    assert faulty.list_workers() == workers


@pytest.mark.slow
def test_a_worker_frozen_with_the_repository_locked_is_replaced(create_daemon):
    daemon = create_daemon(pools=[configure_faulty_pool()], workers={"lease_seconds": 3}).start()
    inject_fault(daemon, "stop after mark")
    daemon.assert_published_once(daemon.submit(render_spec()))
    assert "The worker process is frozen" in daemon.read_daemon_log()


@pytest.mark.slow
def test_a_task_that_keeps_freezing_its_worker_ends(create_daemon):
    daemon = create_daemon(pools=[configure_faulty_pool()], workers={"lease_seconds": 2}).start()
    inject_fault(daemon, "stop before sign", "hello")
    daemon.assert_nothing_published(daemon.submit(render_spec()), "worker_crashed")


@pytest.mark.slow
def test_serve_takes_over_from_a_daemon_that_a_command_started(create_daemon, tmp_path):
    daemon = create_daemon()
    (tmp_path / "a.spec").write_text(render_spec(build=GATED))
    build = daemon.run_json("build", "-p", "acme/tools", "--nowait", tmp_path / "a.spec")["id"]
    daemon.wait_for_gate(build)
    daemon.start()
    assert "already using" in daemon.run_cli("serve", status=2).stderr
    daemon.open_gate()
    assert daemon.assert_published_once(build)["chroot"] == CHROOT
