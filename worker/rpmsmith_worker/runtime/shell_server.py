"""The worker's end of shell sessions: it connects to a kept builder, and copies frames in both directions."""

import json
import logging
import select
import shlex
import struct
import threading
from contextlib import closing, suppress

from paramiko import Channel
from redis import RedisError

from rpmsmith_backend.shell_protocol import MAX_PAYLOAD_SIZE, Frame
from rpmsmith_backend.store.shell_relay import REQUEST_CHANNEL, PeerGoneError, SessionRequest, ShellRelay
from rpmsmith_backend.store.tables import Lease
from rpmsmith_osutil.threads import start_thread
from rpmsmith_worker.builders.base import Pool
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.context.services import WorkerServices
from rpmsmith_worker.errors import BuilderLost, ConnectionLost
from rpmsmith_worker.remote.ssh import TRANSPORT_ERRORS, RemoteProcess

log = logging.getLogger(__name__)

PING_INTERVAL = 15


def start_shell_server(services: WorkerServices) -> None:
    def handle_request(text: str) -> None:
        if text and (request := json.loads(text))["pool"] in services.pools:
            relay = ShellRelay(services.redis_client.redis, request["id"], "worker")
            if relay.claim():
                start_thread("shell", ShellSession(services.pools[request["pool"]], request, relay).run)

    services.redis_client.subscribe(handle_request, REQUEST_CHANNEL)


class ShellSession:
    def __init__(self, pool: Pool, request: SessionRequest, relay: ShellRelay) -> None:
        self._pool, self._request, self._relay = pool, request, relay
        self._cancellation, self._has_ended = CancellationToken(), threading.Event()

    def run(self) -> None:
        start_thread("shell keepalive", self._keep_alive)
        with closing(self._relay), suppress(PeerGoneError, RedisError):
            try:
                self._relay.send(self._run_command())
                # The API would request another session if it had not yet seen this end.
                self._cancellation.sleep(PING_INTERVAL)
            finally:
                self._has_ended.set()

    def _run_command(self) -> bytes:
        """Return the last frame."""
        request, terminal = self._request, self._request["terminal"]
        # The outer shell survives, so that a command that a signal kills has an exit status too.
        arguments = shlex.join([request["variant"], request["command"]])
        command = f"trap : INT QUIT; bash job/shell.sh {arguments}; exit"
        try:
            lease = self._pool.database.read_with_retry(lambda session: session.get(Lease, request["lease"]))
            if not lease or lease.kept_until is None:
                raise BuilderLost("it was released")
            with (
                self._pool.connect(lease, self._cancellation) as connection,
                connection.start(command, terminal) as process,
            ):
                start_thread("shell input", lambda: self._copy_input(process.channel))
                self._copy_output(process)
                return Frame.EXIT.encode(bytes([min(self._read_status(process), 255)]))
        except PeerGoneError, RedisError:
            raise
        except Exception as error:
            if not isinstance(error, (BuilderLost, ConnectionLost)):
                log.exception("A shell session on lease %s failed", request["lease"])
            return Frame.ERROR.encode(f"the builder is unusable: {error}".encode(errors="replace"))

    def _keep_alive(self) -> None:
        with suppress(RedisError):
            while not self._has_ended.wait(1) and self._relay.has_peer():
                self._relay.refresh()
        self._cancellation.interrupt(PeerGoneError())

    def _copy_input(self, channel: Channel) -> None:
        with suppress(PeerGoneError, RedisError):
            while True:
                frame = self._relay.receive()
                with suppress(*TRANSPORT_ERRORS):  # the command has exited, and its status follows
                    match frame[0]:
                        case Frame.INPUT:
                            channel.sendall(frame[1:])
                        case Frame.INPUT_END:
                            channel.shutdown_write()
                        case Frame.RESIZE if self._request["terminal"]:
                            channel.resize_pty(*struct.unpack("!HH", frame[1:]))

    def _copy_output(self, process: RemoteProcess) -> None:
        channel, poller = process.channel, select.poll()
        poller.register(channel.fileno(), select.POLLIN)  # ready for either stream, and after their end
        while True:
            is_last_round = channel.eof_received or channel.closed
            while channel.recv_ready() or channel.recv_stderr_ready():
                if channel.recv_ready():
                    self._relay.send(Frame.STDOUT.encode(channel.recv(MAX_PAYLOAD_SIZE)))
                if channel.recv_stderr_ready():
                    self._relay.send(Frame.STDERR.encode(channel.recv_stderr(MAX_PAYLOAD_SIZE)))
            if is_last_round:
                return
            if not poller.poll(1000 * PING_INTERVAL):
                process.connection.ping()

    def _read_status(self, process: RemoteProcess) -> int:
        """A command may close its output long before it exits."""
        while not process.channel.status_event.wait(PING_INTERVAL):
            process.connection.ping()
        return process.wait_for_exit()
