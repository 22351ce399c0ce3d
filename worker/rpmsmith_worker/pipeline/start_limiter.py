"""Limits how many tasks start a builder on this host at once.

Hundreds of simultaneous starts would leave the worker too little CPU time to keep its lease.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from rpmsmith_worker.claims.cancellation import CancellationToken

POLL_INTERVAL = 0.5


class StartLimiter:
    """A permit expires after `permit_lifetime` seconds, since a start that slow is waiting for I/O."""

    def __init__(self, permit_count: int, permit_lifetime: float) -> None:
        self._permit_count, self._permit_lifetime = permit_count, permit_lifetime
        self._expiry_times: dict[CancellationToken, float] = {}
        self._waiters: deque[threading.Event] = deque()
        self._lock = threading.Lock()

    @contextmanager
    def hold_permit(self, cancellation: CancellationToken) -> Iterator[None]:
        """Wait for a permit in the order of arrival, or until the task is interrupted."""
        wakeup = threading.Event()
        with self._lock:
            self._waiters.append(wakeup)
        while not self._try_acquire(cancellation, wakeup):
            wakeup.wait(POLL_INTERVAL)
        try:
            yield
        finally:
            with self._lock:
                self._expiry_times.pop(cancellation, None)
                self._wake_first_waiter()

    def _try_acquire(self, cancellation: CancellationToken, wakeup: threading.Event) -> bool:
        with self._lock:
            wakeup.clear()
            is_free = self._waiters[0] is wakeup and self._count_permits() < self._permit_count
            if not is_free and not cancellation.error:
                return False
            self._waiters.remove(wakeup)
            self._expiry_times[cancellation] = time.monotonic() + self._permit_lifetime
            self._wake_first_waiter()
            return True

    def _wake_first_waiter(self) -> None:
        if self._waiters:
            self._waiters[0].set()

    def _count_permits(self) -> int:
        now = time.monotonic()
        self._expiry_times = {key: value for key, value in self._expiry_times.items() if value > now}
        return len(self._expiry_times)
