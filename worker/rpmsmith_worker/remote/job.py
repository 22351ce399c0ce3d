"""The detached job on a builder, and the worker's copy of its log, `builder-live.log`.

A byte of the job's log always has the same offset in the copy, so any slot can resume from the
copy's size, and a late write of a replaced slot changes nothing.
"""

import os
import re
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from rpmsmith_backend.errors import is_disk_full
from rpmsmith_worker.disk_reserve import ResultSpace
from rpmsmith_worker.errors import BuilderLost
from rpmsmith_worker.remote.ssh import SshConnection

CONTROL_FILES = {"job/control": files("rpmsmith_worker.remote").joinpath("job.sh").read_text()}
TICK_INTERVAL = 3.0
DISK_FULL_TIMEOUT = 10  # seconds in which a build that has filled the disk is stopped and removed
MAX_TAIL_SIZE = 8 * 2**20  # of a log that exceeds limits.log_size


class LiveLog:
    """One attempt's part of the copy. Beyond `limit` bytes, only the log's head and tail are kept."""

    def __init__(self, path: Path, start: int, limit: int, space: ResultSpace) -> None:
        self.path, self.start, self.limit, self._space = path, start, limit, space
        self.tail_size = min(MAX_TAIL_SIZE, limit // 2)
        self.head_size = limit - self.tail_size
        path.touch()
        self.position = min(max(0, path.stat().st_size - start), self.head_size)

    def append(self, data: bytes) -> None:
        try:
            self._write(data)
        except OSError:
            # Only now, since tenacity takes longer than the write of a line.
            Retrying(
                retry=retry_if_exception(is_disk_full),
                wait=wait_fixed(0.2),
                stop=stop_after_delay(DISK_FULL_TIMEOUT),
                reraise=True,
            )(self._write, data)
        self.position += len(data)

    def _write(self, data: bytes) -> None:
        self._space.check_log(self.position + len(data))
        descriptor, written_size = os.open(self.path, os.O_WRONLY), 0
        try:
            while written_size < len(data):
                written_size += os.pwrite(
                    descriptor, data[written_size:], self.start + self.position + written_size
                )
        finally:
            os.close(descriptor)


class Job:
    def __init__(self, connection: SshConnection, log: LiveLog, idle_timeout: float) -> None:
        self._connection, self._log, self._idle_timeout = connection, log, idle_timeout
        self._log_size = 0  # on the builder

    def start(self) -> None:
        """Start the job, unless it has been started."""
        self._connection.run(f"bash job/control start {self._log.head_size} {self._log.tail_size}")

    def follow(
        self, on_output: Callable[[bytes], None], on_tick: Callable[[], None], deadline: float
    ) -> int | None:
        """Copy the log until the job ends. Return its exit status, or None if it is running at `deadline`.

        `deadline` is a value of `time.monotonic`. After an exit status, call `copy_remainder`.
        """
        is_attached_in_time = time.monotonic() < deadline
        try:
            reported_state = None
            if self._log.position < self._log.head_size:
                reported_state = self._stream_log(on_output, on_tick, deadline)
            if self._log.position >= self._log.head_size:
                reported_state = self._stream_log(on_output, on_tick, deadline)
            state, self._log_size = reported_state or self._read_state()
            if state.isdigit():
                return int(state)
            self.copy_remainder()
            if state == "running" and time.monotonic() >= deadline:
                return None
            raise BuilderLost("the build's processes were killed from outside")
        except BuilderLost:
            # The build can make any command fail, and must not get another attempt for it.
            if is_attached_in_time and time.monotonic() >= deadline:
                return None
            raise

    def _stream_log(
        self, on_output: Callable[[bytes], None], on_tick: Callable[[], None], deadline: float
    ) -> tuple[str, int] | None:
        """Stream until the job ends, `deadline` passes, or the copy reaches `head_size`.

        Return the job's state and the size of its log, if the command has reported them.
        """
        log = self._log
        is_copying = log.position < log.head_size
        with self._connection.start(
            f"bash job/control {f'follow {log.position}' if is_copying else 'wait'}"
        ) as process:
            received_at = ticked_at = time.monotonic()
            while (remaining_time := deadline - time.monotonic()) > 0 and (
                data := process.poll(min(TICK_INTERVAL, remaining_time))
            ) != b"":
                now = time.monotonic()
                if data:
                    received_at = now
                    log.append(data[: log.head_size - log.position])
                    on_output(data)
                    if is_copying and log.position >= log.head_size:
                        return None
                elif now - received_at > self._idle_timeout / 2:
                    self._connection.ping()
                    received_at = now
                if now - ticked_at >= TICK_INTERVAL:
                    ticked_at = now
                    on_tick()
            if remaining_time <= 0:
                return None
            process.wait_for_exit()
            return _parse_state(process.read_stderr())

    def _read_state(self) -> tuple[str, int]:
        output = self._connection.run("bash job/control state")
        if not (state := _parse_state(output)):
            raise BuilderLost(f"the build's state cannot be read: {output[:200]!r}")
        return state

    def copy_remainder(self) -> None:
        log, size = self._log, self._log_size
        if size <= log.limit:
            self._copy_range(log.position, size - log.position)
            return
        self._copy_range(log.position, log.head_size - log.position)
        omitted_size = size - log.limit
        log.append(
            f"\n[rpmsmith: the log was cut here; {omitted_size} bytes omitted (limits.log_size)]\n".encode()
        )
        self._copy_range(size - log.tail_size, log.tail_size)

    def _copy_range(self, offset: int, size: int) -> None:
        if size > 0:
            with self._connection.start(f"bash job/control read {offset} {size}") as process:
                while size and (data := process.read(size)):
                    self._log.append(data)
                    size -= len(data)
                process.wait_for_exit()


def _parse_state(output: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"(running|killed|[0-9]{1,3}) ([0-9]{1,18})\n?", output)
    return (match[1], int(match[2])) if match else None
