"""The interface between the signer and a backend, which stores the secret keys."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from io import BufferedReader
from typing import Protocol

from rpmsmith_signer.keys import Identity, Key


@dataclass(frozen=True)
class FileSlice:
    """The bytes of an open file from offset `start` to its end, for data that is too large for memory."""

    fd: int
    start: int

    def open(self) -> BufferedReader:
        os.lseek(self.fd, self.start, os.SEEK_SET)
        return open(self.fd, "rb", closefd=False)


SignableData = bytes | FileSlice
SignFunction = Callable[[SignableData], bytes]


class SigningBackend(Protocol):
    """Methods return keys as armoured public keys. The signer verifies each key and each signature."""

    concurrency: int
    """The maximum number of files that one caller signs concurrently."""

    def find_key(self, identity: Identity) -> str | None:
        """Return the backend's existing key for `identity`, if any, for a project that has no record yet."""

    def create_key(self, identity: Identity) -> str: ...

    def import_key(self, key: Key, secret: bytes) -> str: ...

    def extend_key(self, identity: Identity, key: Key) -> str: ...

    def has_secret(self, key: Key) -> bool:
        """Return False if the secret of `key` is known to be missing. Every key lookup calls this."""

    def preload_key(self, key: Key) -> None:
        """Do now what the first signing session with `key` would have to, if later ones need not."""

    def open_signing_session(self, identity: Identity, key: Key) -> AbstractContextManager[SignFunction]:
        """Yield a thread-safe function that returns the detached signature of data, binary or armoured."""
