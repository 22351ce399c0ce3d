"""Combine concurrent requests that have the same key into one batch."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from rpmsmith_createrepo.errors import RepoError

MAX_BATCH_SIZE = 256  # so that a steady stream of requests cannot delay the publish indefinitely


@dataclass(eq=False)
class Request[T]:
    item: T
    error: BaseException | None = None
    is_done: bool = False

    def __post_init__(self) -> None:
        self.wakeup = threading.Event()


class RequestBatcher[T]:
    """For each key, the first caller in the queue processes a batch, then wakes the next caller."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Hashable, deque[Request[T]]] = {}

    def submit(self, key: Hashable, item: T, process_batch: Callable[[Iterator[Request[T]]], None]) -> None:
        """`process_batch` fails one request by setting its `error`, or the whole batch by raising."""
        request = Request(item)
        with self._lock:
            queue = self._queues.setdefault(key, deque())
            queue.append(request)
            if len(queue) == 1:
                request.wakeup.set()
        try:
            request.wakeup.wait()
            if not request.is_done:
                self._run_batch(queue, process_batch)
        finally:
            with self._lock:
                if request in queue:
                    queue.remove(request)
                if not queue and self._queues.get(key) is queue:
                    del self._queues[key]
                elif queue:
                    queue[0].wakeup.set()
        if request.error:
            raise request.error

    def _run_batch(
        self, queue: deque[Request[T]], process_batch: Callable[[Iterator[Request[T]]], None]
    ) -> None:
        """The leader stays at the head of `queue` while it works, so that new callers wait."""
        batch = [queue[0]]

        def dequeue_requests() -> Iterator[Request[T]]:
            yield batch[0]
            while len(batch) < MAX_BATCH_SIZE:
                with self._lock:
                    if len(queue) == 1:
                        return
                    batch.append(queue[1])
                    del queue[1]
                yield batch[-1]

        failure: BaseException | None = RepoError("the update was interrupted")
        try:
            process_batch(dequeue_requests())
            failure = None
        except Exception as error:
            failure = error
        finally:
            for request in batch:
                request.error = request.error or failure
                request.is_done = True
                request.wakeup.set()
