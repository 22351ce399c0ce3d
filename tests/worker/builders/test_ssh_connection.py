"""Closing an SSH connection. Any thread of the worker may immediately reuse its file descriptor."""

import getpass
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import paramiko
import pytest

from rpmsmith_worker.builders.keys import create_credentials
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import ConnectionLost
from rpmsmith_worker.remote.ssh import SshConnection
from tests.support.polling import wait_until
from tests.support.ssh_servers import CLIENT_KEY


class SlowSocket(socket.socket):
    """Delays other threads' calls, and records which thread closed it and how many calls were in progress."""

    def __init__(self):
        super().__init__()
        self.calls, self.close_calls, self.was_shut_down = [], [], threading.Event()

    def recv(self, size):
        return self._call_slowly(super().recv, size)

    def shutdown(self, how):
        self.was_shut_down.set()
        return self._call_slowly(super().shutdown, how)

    def _call_slowly(self, call, argument):
        self.calls.append(call)
        try:
            if not (result := call(argument)) and threading.current_thread() is not threading.main_thread():
                time.sleep(0.2)
            return result
        finally:
            self.calls.remove(call)

    def close(self):
        self.close_calls.append((threading.current_thread(), len(self.calls)))
        super().close()


@pytest.mark.parametrize("ended_by", ["the task", "the builder", "a cancel"])
def test_only_the_owner_closes_the_socket_and_only_when_it_is_unused(ssh_servers, ended_by):
    host, sock = ssh_servers.add_server("host"), SlowSocket()
    sock.connect(("127.0.0.1", host.port))
    with SshConnection(
        sock,
        create_credentials(getpass.getuser(), CLIENT_KEY.private, host.key.public),
        CancellationToken(),
        600,
    ) as connection:
        assert connection.run("echo hello") == "hello\n"
        if ended_by == "the builder":
            host.stop()
            wait_until(lambda: not sock.calls)
        elif ended_by == "a cancel":
            threading.Timer(0, connection.abort).start()
            assert sock.was_shut_down.wait(60)
    assert sock.close_calls == [(threading.current_thread(), 0)]


def test_a_login_without_a_response_times_out():
    credentials = create_credentials("user", *CLIENT_KEY)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(ConnectionLost):
        SshConnection(socket.create_connection(listener.getsockname()), credentials, CancellationToken(), 0.2)


def test_the_watchdog_aborts_a_command_at_its_timeout(ssh_servers):
    host = ssh_servers.add_server("host")
    credentials = create_credentials(getpass.getuser(), CLIENT_KEY.private, host.key.public)
    sock = socket.create_connection(("127.0.0.1", host.port))
    with (
        SshConnection(sock, credentials, CancellationToken(), 600) as connection,
        pytest.raises(ConnectionLost, match="stopped responding"),
    ):
        connection.run(f"cd {ssh_servers.work} && sleep 600", timeout=0.2)


def test_paramiko_reads_only_the_private_closed_attribute_of_its_socket(ssh_servers):
    """SshConnection gives paramiko a proxy with only these attributes."""
    attribute_names = set()

    class RecordingProxy(SimpleNamespace):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            attribute_names.add(name)
            return value

    with socket.create_connection(("127.0.0.1", ssh_servers.add_server("host").port)) as sock:
        methods = {name: getattr(sock, name) for name in ("send", "recv", "settimeout")}
        transport = paramiko.Transport(RecordingProxy(**methods, close=lambda: None, _closed=False))
        transport.start_client()
        transport.close()
    assert attribute_names - {"__class__"} == {*methods, "close", "_closed"}


def test_the_process_exits_if_the_watchdog_fails():
    program = """
import time
from rpmsmith_worker.remote import ssh
ssh._open_connections.add("not a connection")
ssh._start_watchdog()
time.sleep(600)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Thread ssh-watchdog failed" in result.stderr
