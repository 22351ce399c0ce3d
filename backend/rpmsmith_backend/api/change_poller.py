"""Polls on behalf of all waiting requests, so that an idle request costs no CPU time."""

import asyncio
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from fastapi.concurrency import run_in_threadpool


class ChangePoller[K]:
    """Calls `read_values` with all subscribed keys every `interval` seconds, in a thread."""

    def __init__(self, read_values: Callable[[list[K]], Mapping[K, object]], interval: float) -> None:
        self._read_values, self._interval = read_values, interval
        self._events: dict[K, set[asyncio.Event]] = {}
        self._values: dict[K, object] = {}
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def subscribe(self, key: K, event: asyncio.Event) -> Iterator[None]:
        """Set `event` when the value of `key` changes. It may also be set without a change."""
        self._events.setdefault(key, set()).add(event)
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._poll())
        try:
            yield
        finally:
            self._events[key].remove(event)
            if not self._events[key]:
                del self._events[key]

    async def _poll(self) -> None:
        while self._events:
            await asyncio.sleep(self._interval)
            keys = list(self._events)
            try:
                values = await run_in_threadpool(self._read_values, keys)
            except Exception:  # each subscriber wakes, gets the error from its own read, and handles it
                values = dict.fromkeys(keys, object())
            previous_values, self._values = self._values, {key: values.get(key) for key in keys}
            for key, value in self._values.items():
                if key not in previous_values or previous_values[key] != value:
                    for event in self._events.get(key, ()):
                        event.set()
        self._values = {}


def read_file_versions(paths: Iterable[str]) -> dict[str, object]:
    """Return a value for each existing file, which changes when it grows or is replaced."""
    versions: dict[str, object] = {}
    for path in paths:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            continue
        versions[path] = status.st_ino, status.st_size
    return versions
