"""What happens to a build when the command that waits for it exits early."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_cli.client import Client

EXIT_SIGNALS = (signal.SIGTERM, signal.SIGHUP)  # SIGINT already raises KeyboardInterrupt


@contextmanager
def continue_on_exit(_: Client, build_id: int) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print(f"\nBuild {build_id} continues; `rpmsmith cancel {build_id}` stops it", file=sys.stderr)
        raise


@contextmanager
def cancel_on_exit(client: Client, build_id: int) -> Iterator[None]:
    """Cancel the build unless the block completes, even if this process is killed."""
    for number in EXIT_SIGNALS:
        if signal.getsignal(number) is signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    watchdog = _start_watchdog(client, build_id)
    try:
        yield
    except BaseException:
        # Before the exit, which may end a container and so the watchdog.
        with suppress(RpmsmithError, OSError):
            client.cancel(build_id)
            os.write(watchdog, b".")
            print(f"\nBuild {build_id} is canceled, unless it had begun to publish", file=sys.stderr)
        raise
    else:
        with suppress(BrokenPipeError):
            os.write(watchdog, b".")
    finally:
        os.close(watchdog)


def _start_watchdog(client: Client, build_id: int) -> int:
    """Fork a process that cancels the build if the returned pipe is closed without a write."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(reader)
        return writer
    try:
        os.setsid()  # a CI runner kills the whole process group
        os.close(writer)
        for descriptor in range(3):  # whoever reads this command's output must not wait for the watchdog
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        if not os.read(reader, 1):
            client.cancel(build_id)
    finally:
        os._exit(0)
