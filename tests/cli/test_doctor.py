"""`doctor` finds real faults, and prints a remedy for each."""

import json
import shutil
import subprocess
from contextlib import ExitStack

import psutil
import pytest

from rpmsmith_worker.builders.bubblewrap import find_remedy
from tests.backend.copr.frontend import Frontend
from tests.support.daemon import CHROOT, RPMSMITH
from tests.support.polling import find_free_port
from tests.support.specs import render_spec
from tests.support.ssh_servers import SshServers


def run_doctor(daemon, status):
    return {item["check"]: item for item in daemon.run_json("doctor", status=status)}


def get_faults(results):
    assert all(item["remedy"] for item in results.values() if item["verdict"] != "ok")
    return {name: item["detail"] for name, item in results.items() if item["verdict"] == "fault"}


def test_a_new_installation_passes_and_is_left_unchanged(create_daemon):
    daemon = create_daemon()
    output = daemon.run_cli("doctor").stdout
    assert "ok      pool local: started a sandbox, which has RPM version" in output
    assert output.endswith("ready to build\n")
    assert [path.name for path in daemon.state.rglob("*") if path.is_file() and path.suffix != ".lock"] == []
    assert not [
        item for item in psutil.process_iter(["cmdline"]) if str(daemon.state) in str(item.info["cmdline"])
    ]


def test_with_a_running_daemon_it_finds_a_missing_secret_and_a_drain(create_daemon):
    daemon = create_daemon().start()
    daemon.build(render_spec(), "acme/keyed")
    assert run_doctor(daemon, 0)["daemon"]["detail"].startswith("running")
    daemon.run_cli("drain")
    assert daemon.run_cli("doctor").stdout.endswith("there are warnings\n")
    shutil.rmtree(daemon.state / "keys/secrets")
    results = run_doctor(daemon, 1)
    assert list(get_faults(results)) == ["keys"]
    assert "the secret of acme/keyed's key" in results["keys"]["detail"]
    assert (results["daemon"]["verdict"], results["daemon"]["remedy"]) == ("warning", "rpmsmith resume")


def test_every_fault_is_reported_at_once_and_no_password_is_shown(create_daemon, tmp_path):
    closed_address = f"127.0.0.1:{find_free_port()}"
    (tmp_path / "bus.toml").write_text(f'amqp_url = "amqp://user:hunter2@{closed_address}/"')
    daemon = create_daemon(
        database_url=f"postgresql://user:hunter2@{closed_address}/db",
        redis_url=f"redis://:hunter2@{closed_address}",
        results_url=f"http://{closed_address}/results",
        bus={"config": str(tmp_path / "bus.toml")},
        copr={"frontend_url": f"http://{closed_address}", "password": "hunter2"},
        signing={"backend": "obs-sign", "sign_command": ["/nonexistent/sign"]},
        limits={"min_free_disk": "1000 PiB"},
        pools=[
            {"name": "vm", "driver": "qemu", "chroots": [CHROOT], "image": str(tmp_path / "none")},
            {"name": "cloud", "driver": "resalloc", "chroots": [CHROOT], "url": f"http://{closed_address}"},
            {"name": "own", "driver": "no_such_module:Pool", "chroots": [CHROOT]},
        ],
    )
    results = run_doctor(daemon, 1)
    services = {"disk", "database", "redis", "broker", "frontend", "signer"}
    assert set(get_faults(results)) == services | {"pool vm", "pool cloud", "pool own"}
    assert "hunter2" not in str(results)


def test_an_invalid_configuration_and_a_damaged_database(create_daemon):
    daemon = create_daemon(limits={"timeuot": 1, "attempts": 0})
    problem = get_faults(run_doctor(daemon, 1))["configuration"]
    assert "did you mean limits.timeout" in problem
    assert "limits.attempts" in problem
    daemon.configure(limits={}, pools=[])
    (daemon.state / "db").mkdir()
    (daemon.state / "db/rpmsmith.sqlite").write_text("not a database" * 99)
    assert "rpmsmith restore" in run_doctor(daemon, 1)["database"]["remedy"]


def test_each_host_and_the_frontend_are_checked(create_daemon, tmp_path):
    with ExitStack() as stack:
        ssh_servers, frontend = SshServers(tmp_path / "ssh_servers", stack), stack.enter_context(Frontend())
        ssh_servers.add_server("good")
        ssh_servers.add_server("untrusted", known=False)
        ssh_servers.add_server("down").stop()
        results = run_doctor(
            create_daemon(
                copr=frontend.render_config(),
                results_url="http://127.0.0.1/results",
                pools=[ssh_servers.configure_pool()],
            ),
            1,
        )
        assert set(get_faults(results)) == {"pool remote, untrusted", "pool remote, down"}
        assert results["pool remote, good"]["detail"].startswith("logged in; it has RPM version")
        assert "accepts the password" in results["frontend"]["detail"]
        assert ssh_servers.is_clean()


def test_a_host_without_user_namespaces(create_daemon):
    # The limit is that of a namespace made here, and the second `unshare` uses it up.
    script = 'echo 1 > /proc/sys/user/max_user_namespaces; exec unshare --map-user=1000 --map-group=1000 "$@"'
    argv = ["unshare", "--map-root-user", "sh", "-ec", script, "sh", RPMSMITH, "doctor", "--json"]
    result = subprocess.run(argv, env=create_daemon().env, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "sysctl user.max_user_namespaces" in json.loads(result.stdout)[-1]["remedy"]


@pytest.mark.parametrize(("value", "expected"), [("1\n", True), ("0\n", False)])
def test_the_remedy_names_apparmor_if_it_restricts_user_namespaces(tmp_path, value, expected):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/apparmor_restrict_unprivileged_userns").write_text(value)
    assert (
        "apparmor_parser" in find_remedy("bwrap: setting up uid map: Permission denied", tmp_path)
    ) == expected
