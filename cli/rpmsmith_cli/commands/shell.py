"""`shell` and `release`."""

import os
import re
import signal
import sys
import termios
import threading
import tty
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.request import TERMINAL_TYPE, Terminal
from rpmsmith_backend.responses import BuildInfo
from rpmsmith_backend.shell_protocol import MAX_PAYLOAD_SIZE
from rpmsmith_backend.states import State
from rpmsmith_cli.arguments import select_tasks
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.shell_session import ShellSession
from rpmsmith_osutil.threads import start_thread

STDIN, STDOUT = 0, 1


def open_shell(options: Namespace) -> int:
    client = create_client(options)
    chroot, *others = _list_kept_chroots(client.build(options.id), options.chroot)
    if others:
        raise BadRequest(
            f"build {options.id} has several kept builders: pass -r {' or '.join([chroot, *others])}"
        )
    terminal = _describe_terminal() if os.isatty(STDIN) and os.isatty(STDOUT) else None
    with ExitStack() as stack:
        session = stack.enter_context(
            client.open_shell(options.id, chroot, options.command, variant=options.variant, terminal=terminal)
        )
        if terminal:
            stack.enter_context(_forward_terminal(session))
        start_thread("input", lambda: _copy_input(session))
        for descriptor, data in session.read_output():
            stream = sys.stdout.buffer if descriptor == STDOUT else sys.stderr.buffer
            stream.write(data)
            stream.flush()
    return session.exit_status or 0


def release_builders(options: Namespace) -> None:
    client = create_client(options)
    for chroot in _list_kept_chroots(client.build(options.id), options.chroot):
        client.release_builder(options.id, chroot)
        print(f"The builder of build {options.id} for {chroot} is released")


def _list_kept_chroots(build: BuildInfo, chroot: str | None) -> list[str]:
    """If no builder is kept, return the chroot for which the daemon's error explains that best."""
    tasks = select_tasks(build, chroot)
    kept_chroots = [task["chroot"] for task in tasks if task.get("kept_until")]
    return kept_chroots or [min(tasks, key=lambda task: task["state"] != State.FAILED)["chroot"]]


def _describe_terminal() -> Terminal:
    name = os.environ.get("TERM", "")
    return Terminal(name if re.fullmatch(TERMINAL_TYPE, name) else "dumb", *os.get_terminal_size(STDOUT))


@contextmanager
def _forward_terminal(session: ShellSession) -> Iterator[None]:
    """Pass every key, such as Ctrl-C, and each change of the window's size to the builder's terminal."""

    def send_size(*_: object) -> None:
        # In a thread, since sending blocks while the builder reads no input.
        size = os.get_terminal_size(STDOUT)
        threading.Thread(target=session.resize_terminal, args=size, daemon=True).start()

    signal.signal(signal.SIGWINCH, send_size)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to restore the mode
    mode = tty.setraw(STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(STDIN, termios.TCSADRAIN, mode)


def _copy_input(session: ShellSession) -> None:
    with suppress(OSError):  # a closed descriptor, or a terminal that was hung up
        while data := os.read(STDIN, MAX_PAYLOAD_SIZE):
            session.write_input(data)
    session.close_input()
