"""The interface to a destination. A key is a path below its directory or prefix.

A method raises DependencyUnavailable if a later attempt may succeed, and otherwise PublishError.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import BinaryIO, NamedTuple


class ConcurrentChange(Exception):
    """The destination or the repository has changed since it was read: start again."""


class StoredObject(NamedTuple):
    content: bytes
    version: str  # for a conditional write


class ObjectStore(ABC):
    location: str  # the same for every spelling of the destination
    default_url: str

    @abstractmethod
    def read(self, key: str) -> StoredObject | None: ...

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def list_keys(self, directory: str) -> set[str]:
        """Return the keys at any depth below `directory`."""

    @abstractmethod
    def replace(self, key: str, content: bytes, previous: StoredObject | None) -> StoredObject:
        """Write a mutable object atomically. Raise ConcurrentChange unless it is still `previous`."""

    @abstractmethod
    def enforces_conditions(self, key: str, stored: StoredObject) -> bool:
        """Return whether `replace` detects a concurrent change. This may write `stored` to `key` again."""

    @abstractmethod
    def upload(self, key: str, file: BinaryIO) -> None:
        """Write an immutable object atomically. Threads may call this concurrently."""

    @abstractmethod
    def delete(self, keys: Collection[str]) -> None:
        """Missing keys are ignored."""


class LinkingStore(ObjectStore):
    @abstractmethod
    def set_link(self, key: str, target: str) -> None:
        """Create or replace a symbolic link atomically. `target` is a key too."""
