"""The frames of a shell session: one byte for the kind, and then the payload."""

from enum import IntEnum

MAX_PAYLOAD_SIZE = 2**16


class Frame(IntEnum):
    # From the client.
    INPUT = 0
    INPUT_END = 1
    RESIZE = 2  # COLUMNS and ROWS, as two bytes each, big-endian
    # To the client. EXIT and ERROR end the session.
    STDOUT = 3
    STDERR = 4
    EXIT = 5  # the exit status, as one byte
    ERROR = 6  # a message in UTF-8

    def encode(self, payload: bytes = b"") -> bytes:
        return bytes([self]) + payload
