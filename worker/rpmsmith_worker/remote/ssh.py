"""Commands on a builder. No call blocks forever: a timeout or a cancellation aborts the connection."""

import io
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import paramiko

from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_osutil.threads import start_thread
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, ConnectionLost

WINDOW_SIZE, PACKET_SIZE, MAX_READ_SIZE = 16 * 2**20, 256 * 2**10, 4 * 2**20
MIN_RECEIVE_SIZE, MAX_RECEIVE_SIZE = 4 * 2**10, 512 * 2**10
MAX_OUTPUT_SIZE = 64 * 2**10
FASTEST_CIPHER = "aes128-gcm@openssh.com"
TRANSPORT_ERRORS = (paramiko.SSHException, OSError, EOFError)

_open_connections: set[SshConnection] = set()


@dataclass(frozen=True)
class SshCredentials:
    user: str
    keys: Sequence[paramiko.PKey]
    is_trusted: Callable[[paramiko.PKey], bool]  # whether this is the builder's host key
    host_key_types: Sequence[str] = ()  # the types that `is_trusted` knows, which are preferred


class SshConnection:
    def __init__(
        self,
        sock: socket.socket,
        credentials: SshCredentials,
        cancellation: CancellationToken,
        idle_timeout: float,
    ) -> None:
        self.directory: str | None = None  # where commands run, as a shell word
        self.local_directory: Path | None = None  # the same directory, if this host can read it
        self.deadline: float | None = None
        self._socket, self._cancellation, self._idle_timeout = sock, cancellation, idle_timeout
        self._timed_out = False
        self._close_lock = threading.Lock()
        sock.settimeout(60)  # paramiko's own 0.1 s would wake every idle connection ten times a second
        # paramiko would close the socket while another thread is about to use it. By then its number may
        # be another task's pipe or connection, so only _close closes it. paramiko reads `_closed`.
        socket_proxy: Any = SimpleNamespace(
            send=sock.send,
            recv=_create_buffered_recv(sock),
            close=self.abort,
            settimeout=lambda _: None,
            _closed=False,
        )
        self._transport = paramiko.Transport(
            socket_proxy, default_window_size=WINDOW_SIZE, default_max_packet_size=PACKET_SIZE
        )
        with ExitStack() as stack:
            stack.callback(self._close)
            stack.enter_context(cancellation.call_on_interrupt(self.abort))
            _start_watchdog()
            _open_connections.add(self)
            self._authenticate(credentials)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def set_cancellation(self, cancellation: CancellationToken) -> None:
        """Give a connection that was opened ahead to a task. If that is interrupted, close it and raise."""
        with self._cleanup as stack:
            stack.enter_context(cancellation.call_on_interrupt(self.abort))
            self._cancellation, self._cleanup = cancellation, stack.pop_all()

    def abort(self, *, timed_out: bool = False) -> None:
        self._timed_out |= timed_out
        with self._close_lock, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def run(self, command: str, stdin: Iterable[bytes] = (), *, timeout: float | None = None) -> str:
        """Return the output of a short command. Raise BuilderLost if its exit status is not 0."""
        status, output = self.run_unchecked(command, stdin, timeout=timeout)
        if status:
            raise BuilderLost(
                f"`{command[:200]}` failed with status {status}: "
                f"{escape_control_characters(output[-500:].strip())}"
            )
        return output

    def run_unchecked(
        self, command: str, stdin: Iterable[bytes] = (), *, timeout: float | None = None
    ) -> tuple[int, str]:
        """Return the exit status of a short command, and its merged stdout and stderr."""
        with self.start(f"exec 2>&1; {command}") as process:
            process.write_stdin(stdin)
            output = b""
            with self.guard_call(timeout):
                while data := process.channel.recv(MAX_OUTPUT_SIZE):
                    output += data
                    if len(output) > MAX_OUTPUT_SIZE:
                        raise BuilderLost(f"`{command[:200]}` printed more than {MAX_OUTPUT_SIZE} bytes")
            return process.wait_for_exit(), output.decode(errors="replace")

    @contextmanager
    def start(self, command: str, terminal: tuple[str, int, int] | None = None) -> Iterator[RemoteProcess]:
        """`terminal` is the type, the columns and the rows of a pseudo-terminal."""
        with self.guard_call():
            channel = self._transport.open_session()
            if terminal:
                channel.get_pty(*terminal)
            channel.exec_command(self.format_command(command))
        try:
            yield RemoteProcess(self, channel)
        except BaseException:
            self.abort()  # closing the channel alone would wait for a peer that may be stuck
            raise
        with self.guard_call():
            channel.close()

    def format_command(self, command: str) -> str:
        """Return what the user's login shell is given to run `command`."""
        return f"cd {self.directory} || exit; {command}" if self.directory else command

    def check_open(self) -> None:
        """Raise if the task was interrupted or the connection has closed. Nothing is sent."""
        with self.guard_call():
            if not self._transport.is_active():
                raise EOFError

    def ping(self) -> None:
        """Wait for a reply from the server, which paramiko's own keepalive does not."""
        with self.guard_call():
            self._transport.global_request("keepalive@openssh.com")
        self.check_open()

    @contextmanager
    def guard_call(self, timeout: float | None = None) -> Iterator[None]:
        """Abort the block after `timeout` or the idle timeout. Convert transport errors to ConnectionLost."""
        self._cancellation.check()
        self.deadline = time.monotonic() + (timeout or self._idle_timeout)
        try:
            yield
        except TRANSPORT_ERRORS as error:
            self.deadline = None
            self._cancellation.check()
            cause = "the builder stopped responding" if self._timed_out else str(error) or "it was closed"
            raise ConnectionLost(f"SSH connection failed: {cause}") from None
        finally:
            self.deadline = None

    def _authenticate(self, credentials: SshCredentials) -> None:
        transport = self._transport
        transport.banner_timeout = transport.handshake_timeout = self._idle_timeout
        options = transport.get_security_options()
        options.ciphers = sorted(options.ciphers, key=lambda name: name != FASTEST_CIPHER)
        options.key_types = sorted(options.key_types, key=lambda name: name not in credentials.host_key_types)
        with self.guard_call():
            transport.start_client()
            host_key = transport.get_remote_server_key()
        if not credentials.is_trusted(host_key):
            raise BuilderLost(f"its host key {host_key.fingerprint} is not the expected one")
        for key in credentials.keys:
            with self.guard_call():
                with suppress(paramiko.AuthenticationException):
                    transport.auth_publickey(credentials.user, key)
                if transport.is_authenticated():
                    return
                if not transport.is_active():
                    raise EOFError
        raise BuilderLost(
            f"it accepts none of our {len(credentials.keys)} SSH keys for user {credentials.user}"
        )

    def _close(self) -> None:
        _open_connections.discard(self)
        self.abort()
        self._transport.close()
        if self._transport.is_alive():
            self._transport.join()
        with self._close_lock:
            self._socket.close()


class RemoteProcess:
    """A command that is running on the builder."""

    def __init__(self, connection: SshConnection, channel: paramiko.Channel) -> None:
        self.connection, self.channel = connection, channel

    def write_stdin(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            with self.connection.guard_call():
                try:
                    self.channel.sendall(chunk)
                except OSError:
                    return  # the command has exited early, and its exit status reports why
        with self.connection.guard_call():
            self.channel.shutdown_write()

    def read(self, size: int = MAX_READ_SIZE) -> bytes:
        """Return up to `size` bytes of stdout, blocking until there is one. Return b"" at its end."""
        with self.connection.guard_call():
            return self.channel.recv(min(size, MAX_READ_SIZE))

    def poll(self, timeout: float) -> bytes | None:
        """Like `read`, but return None if there is no output within `timeout` seconds."""
        self.channel.settimeout(timeout)
        with self.connection.guard_call(timeout + 60), suppress(TimeoutError):
            return self.channel.recv(MAX_READ_SIZE)
        return None

    def wait_for_exit(self) -> int:
        with self.connection.guard_call():
            status = self.channel.recv_exit_status()
            if status < 0:
                raise EOFError("the command sent no exit status")
            return status

    def read_stderr(self) -> str:
        data = self.channel.recv_stderr(500) if self.channel.recv_stderr_ready() else b""
        return escape_control_characters(data.decode(errors="replace").strip())


def _create_buffered_recv(sock: socket.socket) -> Callable[[int], bytes]:
    """paramiko reads twice per packet of 32 KiB, and each system call passes the GIL to another thread.

    The buffer's size follows the traffic, since a waiting `recv` holds all of it.
    """
    buffer = io.BytesIO()

    def receive_bytes(size: int) -> bytes:
        nonlocal buffer
        if not (data := buffer.read(size)):
            capacity = min(max(8 * buffer.tell(), MIN_RECEIVE_SIZE), MAX_RECEIVE_SIZE)
            buffer = io.BytesIO(sock.recv(capacity))
        return data or buffer.read(size)

    return receive_bytes


@cache
def _start_watchdog() -> None:
    start_thread("ssh-watchdog", _enforce_deadlines)


def _enforce_deadlines() -> None:
    while True:
        time.sleep(0.5)
        for connection in _open_connections.copy():
            if (deadline := connection.deadline) and deadline < time.monotonic():
                connection.abort(timed_out=True)
