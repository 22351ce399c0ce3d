"""`doctor` finds what would fail a task on an SSH host with mock or copr-rpmbuild."""

import socket
from contextlib import ExitStack

import pytest
import tomli_w

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import load_config
from rpmsmith_cli.doctor import pools
from rpmsmith_worker.builders.health import CheckError, CheckWarning
from tests.support.ssh_servers import SshServers

READY, SIMPLE, MISSING = (f"{name}-1-x86_64" for name in ("ready", "simple", "missing"))
PROGRAMS = {
    "mock": """case $2 in
        ready*) echo "config_opts['isolation'] = 'nspawn'";;
        simple*) echo "config_opts['isolation'] = 'simple'";;
        *) echo "ERROR: Could not find required config file: /etc/mock/$2.cfg"; exit 1;;
    esac""",
    "copr-builder-ready": 'case $1 in missing*) echo "/etc/mock/$1.cfg not found" >&2; exit 1; esac',
    "copr-rpmbuild": "",
    "rpm": 'cat "$HOME/version"',
}


@pytest.fixture(scope="module")
def ssh_servers(tmp_path_factory):
    with ExitStack() as stack:
        ssh_servers = SshServers(tmp_path_factory.mktemp("recipes"), stack)
        host = ssh_servers.add_server("host")
        for name, script in PROGRAMS.items():
            (host.bin / name).write_text(f"#!/bin/sh\n{script}\n")
            (host.bin / name).chmod(0o755)
        yield ssh_servers


@pytest.fixture
def run_check(ssh_servers, tmp_path):
    """Return a function that checks a pool. By default, the URLs have a port that accepts connections."""
    host = ssh_servers.servers["host"]

    def run(recipe, chroots, *, version="1.6.1", port=host.port, has_results_url=True, **pool_keys):
        (host.dir / "version").write_text(version)
        url = f"http://127.0.0.1:{port}/"
        config = {"pools": [ssh_servers.configure_pool(recipe=recipe, chroots=chroots, **pool_keys)]}
        config |= {"results_url": url} if has_results_url else {}
        config |= {"copr": {"frontend_url": url, "password": "secret"}} if recipe != "mock" else {}
        (tmp_path / "rpmsmith.toml").write_text(tomli_w.dumps(config))
        (check,) = pools.list_checks(
            Installation(tmp_path / "state", load_config(tmp_path / "rpmsmith.toml"))
        )
        return check.run()

    return run


def test_a_usable_host_passes(run_check):
    assert run_check("mock", [READY, SIMPLE], require_nspawn=False).startswith("logged in")
    assert run_check("copr-rpmbuild", [READY, "*"]).startswith("logged in")


@pytest.mark.parametrize(
    ("recipe", "chroots", "options", "error_type", "text"),
    [
        ("mock", [READY], {"has_results_url": False}, CheckError, "results_url is not set"),
        ("mock", [SIMPLE, MISSING], {}, CheckError, f"/etc/mock/{MISSING}.cfg"),
        ("mock", [READY, SIMPLE], {}, CheckWarning, f"without systemd-nspawn for {SIMPLE},"),
        ("copr-rpmbuild", ["*"], {"version": "1.6"}, CheckError, "older than 1.6.1"),
        ("copr-rpmbuild", [READY, MISSING], {}, CheckError, f"{MISSING}.cfg not found"),
    ],
)
def test_an_unusable_host_is_reported(run_check, recipe, chroots, options, error_type, text):
    with pytest.raises(CheckError) as raised:
        run_check(recipe, chroots, **options)
    assert raised.type is error_type and text in raised.value.problem


@pytest.mark.parametrize(("recipe", "key"), [("mock", "results_url"), ("copr-rpmbuild", "copr.frontend_url")])
def test_a_url_that_the_host_cannot_reach_is_reported(run_check, recipe, key):
    with socket.socket() as reserved:  # bound but not listening, so a connection is refused
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(CheckWarning) as raised:
            run_check(recipe, [READY], port=reserved.getsockname()[1])
    assert key in raised.value.problem
