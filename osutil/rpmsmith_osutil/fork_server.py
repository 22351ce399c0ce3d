"""Runs Python functions as commands, each in a new process, without the interpreter's start-up time.

The server has imported their modules, and forks for each call. It reads no input of a call, so no call can
affect a later one. Unlike multiprocessing's, it does not import the caller's main module.
"""

import atexit
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn

from rpmsmith_osutil.subprocesses import POLL_INTERVAL, CommandError, open_stdin

_MAX_NAME_SIZE = 1000
_READ_SIZE = 2**20


class ForkServer:
    """The server starts at the first call, and exits with this process."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._program = f"import {', '.join([*modules, __name__])}; {__name__}.serve_calls()"
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        atexit.register(self.stop_server)

    def run_function(
        self,
        name: str,
        *,
        timeout: float,
        stdin: Iterable[bytes] = (),
        check_canceled: Callable[[], None] = lambda: None,
    ) -> bytes:
        """Like `run_command`, for the function `name`, which is MODULE:FUNCTION and takes no arguments."""
        deadline = time.monotonic() + timeout
        with open_stdin(stdin) as descriptor, ExitStack() as stack:
            # Of stdout, stderr and the exit status. Closing the last one kills the process.
            channels = [socket.socketpair() for _ in range(3)]
            outputs = {stack.enter_context(own_end): bytearray() for own_end, _ in channels}
            stdout, stderr, status = outputs.values()
            with channels[0][1], channels[1][1], channels[2][1]:
                self._send_call(name, [descriptor, *(child_end.fileno() for _, child_end in channels)])
            poller, open_ends = select.poll(), {own_end.fileno(): own_end for own_end in outputs}
            for own_end in outputs:
                poller.register(own_end, select.POLLIN)
            while open_ends:
                for number, _ in poller.poll(1000 * POLL_INTERVAL):
                    outputs[open_ends[number]] += (data := open_ends[number].recv(_READ_SIZE))
                    if not data:
                        poller.unregister(open_ends.pop(number))
                check_canceled()
                if time.monotonic() > deadline:
                    raise CommandError([name], f"did not finish within timeout={timeout:g} s", bytes(stderr))
        if not status:
            raise CommandError([name], "lost its fork server", bytes(stderr))
        if int(status):
            raise CommandError([name], f"failed with status {int(status)}", bytes(stderr), int(status))
        return bytes(stdout)

    def stop_server(self) -> None:
        """Running calls continue, and the next call starts another server."""
        if self._server:
            (process, requests), self._server = self._server, None
            requests.close()
            process.kill()
            process.wait()

    def _send_call(self, name: str, descriptors: Sequence[int]) -> None:
        with self._lock:
            if self._server:
                with suppress(ConnectionError):
                    socket.send_fds(self._server[1], [name.encode()], descriptors)
                    return
                self.stop_server()
            requests, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with server_end:
                argv = sys.executable, "-Pc", self._program
                process = subprocess.Popen(
                    argv, stdin=server_end.fileno(), stdout=subprocess.DEVNULL, process_group=0
                )
                self._server = process, requests
                socket.send_fds(requests, [name.encode()], descriptors)


def serve_calls() -> None:
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the monitors
    while True:
        name, descriptors, _, _ = socket.recv_fds(requests, _MAX_NAME_SIZE, 4)
        if not name:
            return
        if not os.fork():
            requests.close()
            _monitor_call(name.decode(), *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _monitor_call(name: str, stdin: int, stdout: int, stderr: int, status: int) -> NoReturn:
    """Write the call's exit status to `status`, or kill the call if the caller closes that socket first."""

    def kill_on_close() -> None:
        os.read(status, 1)
        os.killpg(0, signal.SIGKILL)

    try:
        os.setpgid(0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for target, descriptor in enumerate((stdin, stdout, stderr)):
            os.dup2(descriptor, target)
        if not (pid := os.fork()):
            os.close(status)
            _run_function(name)
        threading.Thread(target=kill_on_close).start()
        os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def _run_function(name: str) -> NoReturn:
    status = 1
    try:
        pkgutil.resolve_name(name)()
        sys.stdout.flush()
        status = 0
    except SystemExit as error:
        print(error.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
