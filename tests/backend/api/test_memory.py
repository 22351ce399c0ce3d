"""Clients that stall do not make the daemon grow."""

import gzip
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import render_spec

MiB = 2**20
# Larger than the kernel's send buffer, and one chunk of it is larger than the receive buffer.
LOG = os.urandom(4 * MiB).hex().encode()


@pytest.fixture(scope="module")
def idle_daemon(tmp_path_factory):
    with HttpDaemonHarness(tmp_path_factory.mktemp("idle_daemon"), workers={"slots": 0}) as daemon:
        yield daemon.start()


def get_resident_size(daemon):
    return psutil.Process(daemon.pid).memory_info().rss


def wait_until_blocked(daemon):
    """Wait until the daemon reads no more than its database polls do during one health check."""
    process = psutil.Process(daemon.pid)

    def is_blocked():
        read_size = process.io_counters().read_chars
        for _ in range(5):
            daemon.get("/healthz")
        return process.io_counters().read_chars - read_size < 16 * 2**10

    wait_until(is_blocked)


def open_connection(stack, daemon, request_head, is_slow=True):
    connection = stack.enter_context(socket.socket())
    if is_slow:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # keeps the send buffer small
    connection.settimeout(60)
    connection.connect(("127.0.0.1", daemon.port))
    connection.sendall(f"{request_head}\r\nHost: localhost\r\n\r\n".encode())
    return connection


@pytest.fixture(scope="module")
def urls(idle_daemon):
    build_id = idle_daemon.submit(render_spec())
    result_dir = Path(idle_daemon.get_task(build_id)["result_dir"])
    result_dir.mkdir(parents=True)
    (result_dir / "builder-live.log.gz").write_bytes(gzip.compress(LOG, 1))
    (result_dir / "big.rpm").write_bytes(LOG)
    directory_url = f"/{result_dir.relative_to(idle_daemon.state)}"
    return {
        "API log": f"/api/v1/builds/{build_id}/tasks/{CHROOT}/logs/builder",
        "results log": f"{directory_url}/builder-live.log",
        "RPM": f"{directory_url}/big.rpm",
    }


@pytest.mark.parametrize("name", ["API log", "results log", "RPM"])
@pytest.mark.slow
def test_slow_readers_hold_bounded_buffers(idle_daemon, urls, name):
    initial_size = get_resident_size(idle_daemon)
    with ExitStack() as stack:
        request_head = f"GET {urls[name]} HTTP/1.1"
        for connection in [open_connection(stack, idle_daemon, request_head) for _ in range(200)]:
            assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until_blocked(idle_daemon)
        assert get_resident_size(idle_daemon) - initial_size < 100 * MiB
        assert idle_daemon.get(urls[name]).body == LOG


@pytest.mark.parametrize("has_token", [False, True])
def test_incomplete_bodies_hold_bounded_buffers(idle_daemon, has_token):
    initial_size, size = get_resident_size(idle_daemon), 8 * MiB - 16
    request_head = f"POST /api/v1/builds HTTP/1.1\r\nContent-Length: {size}"
    request_head += f"\r\nAuthorization: Bearer {idle_daemon.token}" * has_token
    with ExitStack() as stack:
        for _ in range(20):
            connection = open_connection(stack, idle_daemon, request_head, is_slow=False)
            with suppress(ConnectionError):
                connection.sendall(bytes(size - 1))
        assert connection.recv(12) == (b"HTTP/1.1 503" if has_token else b"HTTP/1.1 401")
        assert get_resident_size(idle_daemon) - initial_size < 100 * MiB
    wait_until(lambda: idle_daemon.call_api("POST", "/builds", bytes(size)).status == 400)


def test_stalled_clients_are_disconnected(tmp_path):
    config = {"workers": {"slots": 0}, "limits": {"client_timeout": 0.3}}
    with HttpDaemonHarness(tmp_path, **config) as daemon, ExitStack() as stack:
        process, path = psutil.Process(daemon.start().pid), daemon.state / "results/big.rpm"
        path.write_bytes(LOG)
        request_head = f"POST /api/v1/uploads HTTP/1.1\r\nAuthorization: Bearer {daemon.token}"
        writer = open_connection(stack, daemon, f"{request_head}\r\nContent-Length: 9")
        assert open_connection(stack, daemon, "GET /results/big.rpm HTTP/1.1").recv(12) == b"HTTP/1.1 200"
        assert writer.recv(12) == b"HTTP/1.1 400"
        assert not list(daemon.state.glob("uploads/*"))
        wait_until(lambda: str(path) not in [file.path for file in process.open_files()])
