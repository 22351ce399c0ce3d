"""A shell session on a kept builder, which `Client.open_shell` returns."""

import struct
from collections.abc import Iterator
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection

from rpmsmith_backend.errors import RpmsmithError, Unavailable
from rpmsmith_backend.shell_protocol import MAX_PAYLOAD_SIZE, Frame


class ShellSession:
    """One thread may write while another reads. Input after the session's end is discarded."""

    def __init__(self, connection: ClientConnection, variant: str) -> None:
        self._connection, self.variant = connection, variant
        self.exit_status: int | None = None
        """Set once `read_output` has ended."""

    def write_input(self, data: bytes) -> None:
        for offset in range(0, len(data), MAX_PAYLOAD_SIZE):
            self._send(Frame.INPUT, data[offset : offset + MAX_PAYLOAD_SIZE])

    def close_input(self) -> None:
        self._send(Frame.INPUT_END)

    def resize_terminal(self, columns: int, rows: int) -> None:
        self._send(Frame.RESIZE, struct.pack("!HH", columns, rows))

    def read_output(self) -> Iterator[tuple[int, bytes]]:
        """Yield 1 with each chunk of stdout and 2 with each of stderr, until the command exits."""
        while True:
            try:
                frame = self._connection.recv(decode=False)
            except ConnectionClosed:
                raise Unavailable("the shell's connection to the daemon was lost") from None
            if frame[0] == Frame.ERROR:
                raise RpmsmithError(frame[1:].decode(errors="replace"))
            if frame[0] == Frame.EXIT:
                self.exit_status = frame[1]
                return
            yield 1 if frame[0] == Frame.STDOUT else 2, frame[1:]

    def _send(self, kind: Frame, payload: bytes = b"") -> None:
        with suppress(ConnectionClosed):
            self._connection.send(kind.encode(payload))
