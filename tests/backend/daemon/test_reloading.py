"""`rpmsmith reload` and SIGHUP."""

import json
import signal
from datetime import UTC, datetime

import pytest

from rpmsmith_backend.errors import BadRequest
from tests.support.daemon import CHROOT
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec


def list_pools(daemon):
    return {pool["name"].partition("@")[0]: pool["capacity"] for pool in daemon.client.overview()["pools"]}


@pytest.mark.slow
def test_a_reload_replaces_pools_slots_and_limits_while_a_build_runs(create_daemon):
    daemon = create_daemon(pools=[{"name": "old", "capacity": 1}], workers={"slots": 1}).start()
    running = daemon.submit(render_spec(build=GATED))
    daemon.wait_for_gate(running)
    waiting, workers = daemon.submit(render_spec("waiting")), daemon.list_workers()

    daemon.configure(
        pools=[{"name": "new", "capacity": 3}],
        workers={"slots": 2, "lease_seconds": 40},
        limits={"max_timeout": 20_000},
        log={"format": "json"},
    )
    assert daemon.run_json("reload") == {
        "applied": ["pools", "limits.max_timeout", "workers.slots", "log.format"],
        "restart_required": ["workers.lease_seconds"],
    }
    assert list_pools(daemon) == {"new": 3}
    removed = daemon.client.list_builders()[1]
    assert (removed["pool"], removed["capacity"], removed["tasks"][0]["build"]) == ("old", 0, running)
    assert daemon.wait(waiting)["builder"]["pool"] == "new"
    with pytest.raises(BadRequest, match="at most 20000"):
        daemon.submit(render_spec(), timeout=20_001)
    daemon.open_gate()
    assert daemon.assert_published_once(running)["builder"]["pool"] == "old"
    assert daemon.list_workers() == workers and "Resuming" not in daemon.read_daemon_log()
    daemon.wait_for_cleanup()

    entries = [json.loads(line) for line in daemon.read_daemon_log().splitlines() if line[0] == "{"]
    entry = next(entry for entry in entries if entry["message"] == "Downloading results from builder")
    assert [entry[key] for key in ("project", "task", "stage")] == [
        "acme/tools",
        f"{waiting}-{CHROOT}",
        "download",
    ]
    assert datetime.fromisoformat(entry["time"]).tzinfo is UTC
    assert daemon.run_cli("logs", waiting).stdout.startswith("[20")  # backend.log keeps its format

    # A restarted worker has the reloaded configuration.
    workers[0].kill()
    assert daemon.build(render_spec())["builder"]["pool"] == "new"


def test_sighup_reloads_and_a_bad_file_changes_nothing(create_daemon):
    daemon = create_daemon(pools=[{"name": "local", "capacity": 1}], workers={"slots": 1}).start()
    daemon.configure(pools=[{"name": "local", "capacty": 2}])
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "unknown key" in daemon.read_daemon_log())
    assert "the last reload failed" in daemon.client.overview()["problems"][0]
    assert "capacty: unknown key" in daemon.run_cli("reload", status=2).stderr

    # Only a worker finds that a driver cannot be imported.
    broken_pool = {"name": "custom", "driver": "missing:Pool", "chroots": [CHROOT]}
    daemon.configure(pools=[{"name": "local", "capacity": 2}, broken_pool])
    with pytest.raises(BadRequest, match="No module named 'missing'"):
        daemon.client.reload_config()
    assert list_pools(daemon) == {"local": 1}

    daemon.configure(pools=[{"name": "local", "capacity": 2}], workers={"slots": 4, "slots_per_process": 2})
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.client.overview()["slots"] == 4)
    assert list_pools(daemon) == {"local": 2} and len(daemon.list_workers()) == 2
    status = daemon.run_cli("status")
    assert "Problem" not in status.stdout and status.stderr == ""

    daemon.configure(workers={"slots": 1})
    daemon.client.reload_config()
    assert daemon.client.overview()["slots"] == 1
    daemon.stop()
    assert "no daemon is using" in daemon.run_cli("reload", status=1).stderr
