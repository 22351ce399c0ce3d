"""Following an ssh_config and checking host keys, against real SSH servers."""

import getpass
import os
import subprocess
from contextlib import closing

import paramiko
import pytest

from rpmsmith_worker.builders.keys import generate_key_pair
from rpmsmith_worker.builders.ssh_config import SshConfig
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost
from rpmsmith_worker.remote.ssh import SshConnection, SshCredentials
from tests.support.polling import wait_until


def get_server_port(ssh_servers, name):
    """Log in to the host `name`, and return the port of the server that responds."""
    ssh_config = SshConfig(ssh_servers.config, name, None)
    known_hosts = ssh_config.load_known_hosts()
    with closing(paramiko.Agent()) as agent:
        credentials = SshCredentials(
            ssh_config.user, ssh_config.load_identities(agent), known_hosts.is_trusted, known_hosts.types
        )
        with SshConnection(ssh_config.open_socket(120), credentials, CancellationToken(), 120) as connection:
            return int(connection.run("echo $MACHINE"))


def test_jumps_and_proxy_commands(ssh_servers):
    first, second = ssh_servers.add_server("first"), ssh_servers.add_server("second")
    host = ssh_servers.add_server("host", f"ProxyJump first,127.0.0.1:{second.port}")
    assert get_server_port(ssh_servers, "host") == host.port
    assert (first.count_logins(), second.count_logins()) == (1, 1)
    ssh_servers.write_host_config(
        "host", f"Port {host.port}", f"ProxyCommand ssh -F {ssh_servers.config} -W %h:%p second"
    )
    assert get_server_port(ssh_servers, "host") == host.port
    assert (first.count_logins(), second.count_logins()) == (1, 2)


def test_host_keys(ssh_servers):
    host = ssh_servers.add_server("host", known=False)
    with pytest.raises(BuilderLost, match=rf"is unknown: add \[127.0.0.1\]:{host.port} to known_hosts"):
        get_server_port(ssh_servers, "host")
    ssh_servers.known_hosts.write_text(f"[127.0.0.1]:{host.port} {generate_key_pair().public}\n")
    with pytest.raises(BuilderLost, match="is not the expected one"):
        get_server_port(ssh_servers, "host")
    ssh_servers.known_hosts.write_text(f"{host.known_hosts_line}@revoked * {host.key.public}\n")
    with pytest.raises(BuilderLost, match="is not the expected one"):
        get_server_port(ssh_servers, "host")
    assert not host.count_logins()

    ssh_servers.known_hosts.write_text(f"alias {host.key.public} a comment\n")
    subprocess.run(["ssh-keygen", "-Hf", ssh_servers.known_hosts], check=True, capture_output=True)
    ssh_servers.write_host_config("host", f"Port {host.port}", "HostKeyAlias alias")
    assert get_server_port(ssh_servers, "host") == host.port


@pytest.mark.parametrize(("setting", "file"), [("accept-new", "new directory/known hosts"), ("no", "known")])
def test_a_new_key_is_recorded_and_a_changed_key_is_rejected(ssh_servers, setting, file):
    file_setting = f'UserKnownHostsFile "{ssh_servers.dir / file}"'
    host = ssh_servers.add_server("host", f"StrictHostKeyChecking {setting}", file_setting, known=False)
    assert get_server_port(ssh_servers, "host") == host.port
    assert host.known_hosts_line in (ssh_servers.dir / file).read_text()
    host.stop()
    host.change_key()
    host.start()
    with pytest.raises(BuilderLost, match="is not the expected one"):
        get_server_port(ssh_servers, "host")


def test_a_new_key_is_accepted_unrecorded_only_with_known_hosts_none(ssh_servers, monkeypatch):
    monkeypatch.chdir(ssh_servers.dir)
    host = ssh_servers.add_server(
        "host", "StrictHostKeyChecking no", f"UserKnownHostsFile {ssh_servers.config}/known"
    )
    with pytest.raises(BuilderLost, match="cannot be recorded"):
        get_server_port(ssh_servers, "host")
    ssh_servers.write_host_config(
        "host", f"Port {host.port}", "StrictHostKeyChecking no", "UserKnownHostsFile none"
    )
    assert get_server_port(ssh_servers, "host") == host.port
    assert not (ssh_servers.dir / "none").exists()


def test_tokens_and_variables_in_the_name_of_an_identity(ssh_servers, monkeypatch):
    monkeypatch.setenv("KEYS", str(ssh_servers.dir))
    (ssh_servers.dir / "identity").rename(ssh_servers.dir / f"{getpass.getuser()}-{os.getuid()}-host")
    host = ssh_servers.add_server("host", "IdentityFile ${KEYS}/%u-%i-%k")
    assert get_server_port(ssh_servers, "host") == host.port


def test_an_encrypted_key_comes_from_the_agent(ssh_servers, monkeypatch):
    host, identity = ssh_servers.add_server("host"), ssh_servers.dir / "identity"
    monkeypatch.setenv("SSH_AUTH_SOCK", address := str(host.dir / "agent"))
    with subprocess.Popen(["ssh-agent", "-Da", address], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(lambda: os.path.exists(address))
            subprocess.run(["ssh-add", "-q", identity], check=True)
            public = subprocess.check_output(["ssh-keygen", "-yf", identity])
            subprocess.run(["ssh-keygen", "-qpa1", "-N", "passphrase", "-f", identity], check=True)
            with pytest.raises(BuilderLost, match="accepts none of our 0 SSH keys"):
                get_server_port(
                    ssh_servers, "host"
                )  # IdentitiesOnly, and no .pub file identifies the agent's key
            identity.with_suffix(".pub").write_bytes(public)
            assert get_server_port(ssh_servers, "host") == host.port
        finally:
            agent.kill()


def test_an_invalid_ssh_config_is_reported(ssh_servers):
    ssh_servers.write_host_config("host", "Prot 22")
    with pytest.raises(BuilderLost, match="Bad configuration option: prot"):
        get_server_port(ssh_servers, "host")
