"""Running a command with a timeout, in a process group of its own."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

# Prefixes a command that starts bwrap, which refuses to run with the capability that the systemd unit grants.
DROP_CAPABILITIES = ("setpriv", "--inh-caps=-net_bind_service")
POLL_INTERVAL = 0.1
STDERR_TAIL_SIZE = 4000


class CommandError(Exception):
    """The command failed or timed out. `stderr` is the end of its standard error."""

    def __init__(
        self, argv: Sequence[str | Path], outcome: str, stderr: bytes | None, status: int | None = None
    ) -> None:
        self.outcome, self.status = outcome, status  # status is None after a timeout
        self.stderr = (stderr or b"")[-STDERR_TAIL_SIZE:].decode(errors="replace").strip()
        super().__init__(f"`{shlex.join(map(str, argv))[:200]}` {outcome}: {self.stderr}".removesuffix(": "))


def run_command(
    argv: Sequence[str | Path],
    *,
    timeout: float,
    stdin: Iterable[bytes] | int = subprocess.DEVNULL,
    output: int = subprocess.PIPE,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    pass_fds: Sequence[int] = (),
    grace_period: float = 0,
    check_canceled: Callable[[], None] = lambda: None,
) -> bytes:
    """Return the command's standard output, or raise CommandError.

    `stdin` is a file descriptor, or chunks to write. An exception from the chunks takes precedence over the
    command's failure. With a file descriptor as `output`, both output streams go there and are not captured,
    which a command needs if it leaves a detached process running.

    `check_canceled` is called every POLL_INTERVAL seconds. If it raises, or after `timeout` seconds, the
    process group is killed. With `grace_period`, it first gets SIGTERM and that many seconds to exit.
    """
    deadline = time.monotonic() + timeout
    with (
        open_stdin(stdin) as descriptor,
        subprocess.Popen(
            argv,
            stdin=descriptor,
            stdout=output,
            stderr=output,
            env=env,
            cwd=cwd,
            pass_fds=pass_fds,
            process_group=0,
        ) as process,
    ):
        try:
            while True:
                try:
                    stdout, stderr = process.communicate(timeout=POLL_INTERVAL)
                    break
                except subprocess.TimeoutExpired as expired:
                    check_canceled()
                    if time.monotonic() > deadline:
                        outcome = f"did not finish within timeout={timeout:g} s"
                        raise CommandError(argv, outcome, expired.stderr) from None
        except BaseException:
            _kill_group(process, grace_period)
            raise
    if process.returncode:
        raise CommandError(argv, f"failed with status {process.returncode}", stderr, process.returncode)
    return stdout or b""


def _kill_group(process: subprocess.Popen[bytes], grace_period: float) -> None:
    with suppress(ProcessLookupError):
        try:
            if grace_period:
                os.killpg(process.pid, signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace_period)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def open_stdin(stdin: Iterable[bytes] | int) -> Iterator[int]:
    """Yield a descriptor from which a child process reads `stdin`."""
    if isinstance(stdin, int):
        yield stdin
        return
    from concurrent.futures import ThreadPoolExecutor  # imports logging, which the CLI starts without

    read_end, write_end = os.pipe()
    # The read end is closed first, which unblocks the writer if the command has left input unread.
    with ThreadPoolExecutor(1, "stdin") as executor, open(read_end, "rb"):
        writer = executor.submit(_write_chunks, write_end, stdin)
        yield read_end
    writer.result()


def _write_chunks(descriptor: int, chunks: Iterable[bytes]) -> None:
    with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
        pipe.writelines(chunks)
