"""`rpmsmith builders`, and a reload of an ssh pool, against real SSH servers."""

import json

from tests.support.daemon import CHROOT
from tests.support.polling import wait_until
from tests.support.specs import render_spec


def get_builders(daemon):
    return {builder["host"]: builder for builder in daemon.client.list_builders()}


def test_a_dead_host_is_reported_avoided_and_recovered(ssh_servers, create_daemon):
    first, _ = ssh_servers.add_server("first"), ssh_servers.add_server("second")
    pool = ssh_servers.configure_pool(share_hosts=True, check_interval=0.1, set_aside=0.1)
    daemon = create_daemon(pools=[pool]).start()
    first.stop()
    wait_until(lambda: [each["health"] for each in get_builders(daemon).values()] == ["down", "up"])
    wait_until(lambda: "refused" in get_builders(daemon)["first"]["last_error"])
    assert "Problem: host first is down" in daemon.run_cli("status").stdout

    running = daemon.submit(render_spec(build=ssh_servers.gated_script))
    daemon.wait_for_gate(running)
    waiting = daemon.submit(render_spec("waiting", build=ssh_servers.gated_script))
    assert daemon.get_task(waiting)["waiting"] == f"all builders for {CHROOT} are busy or down"
    _, dead_line, busy_line = daemon.run_cli("builders").stdout.splitlines()
    assert "down for" in dead_line and "refused" in dead_line and f"{running}-{CHROOT}" in busy_line
    status = daemon.run_cli("status", running).stdout
    assert "second in pool remote, at 127.0.0.1" in status and "idle for" in status

    first.start()
    daemon.wait_for_gate(waiting)
    recovered = get_builders(daemon)["first"]
    assert (recovered["health"], recovered["down_since"]) == ("up", None) and recovered["last_error"]
    assert recovered["tasks"] == [
        {"build": waiting, "project": "acme/tools", "chroot": CHROOT, "stage": "build", "kept_until": None}
    ]
    ssh_servers.open_gate()
    task = daemon.wait(waiting)
    assert (task["state"], task["builder"]["host"], task["log_idle_seconds"]) == ("succeeded", "first", None)
    assert daemon.read_daemon_log().count("Host first is down") == 1


def test_disabling_and_reloading_leave_running_builds_alone(ssh_servers, create_daemon):
    ssh_servers.add_server("old")
    daemon = create_daemon(pools=[ssh_servers.configure_pool()]).start()
    running = daemon.submit(render_spec(build=ssh_servers.gated_script))
    daemon.wait_for_gate(running)
    assert f"Still running there: {running}-{CHROOT}" in daemon.run_cli("builders", "disable", "old").stdout
    assert "no pool has a host 'typo'" in daemon.run_cli("builders", "disable", "typo", status=2).stderr
    waiting = daemon.submit(render_spec("waiting"))
    assert "are disabled" in daemon.get_task(waiting)["waiting"]

    # The running build must still be removed from the previous work_dir.
    ssh_servers.add_server("new")
    daemon.configure(pools=[ssh_servers.configure_pool(work_dir=str(ssh_servers.dir))])
    daemon.client.reload_config()
    assert daemon.wait(waiting)["builder"]["host"] == "new"
    ssh_servers.open_gate()
    assert daemon.assert_published_once(running)["attempts"] == 1
    wait_until(ssh_servers.is_clean)
    assert "Attaching to the build again" not in daemon.read_daemon_log()

    assert daemon.build(render_spec())["builder"]["host"] == "new"
    enabled = json.loads(daemon.run_cli("builders", "--json", "enable", "old").stdout)
    assert [each["disabled"] for each in enabled] == [False]
