"""Starting background threads, and sharing an executor between callers."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait

log = logging.getLogger(__name__)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Run `target` in a daemon thread. If it raises, exit with status 1, so that the process is replaced."""

    def run_target() -> None:
        try:
            target()
        except BaseException:
            log.exception("Thread %s failed, so the process exits", name)
            os._exit(1)

    thread = threading.Thread(target=run_target, name=name, daemon=True)
    thread.start()
    return thread


def map_bounded[T, R](
    executor: Executor, function: Callable[[T], R], items: Iterable[T], max_unfinished_count: int
) -> list[R]:
    """Keep at most `max_unfinished_count` calls unfinished, so that callers alternate. Stop at an error.

    No call is running when this returns or raises. `Executor.map` has a `buffersize`, but waits for the
    oldest call, so a slow one would leave the other threads idle.
    """
    futures, unfinished = list[Future[R]](), set[Future[R]]()
    try:
        for item in items:
            if len(unfinished) >= max_unfinished_count:
                finished, unfinished = wait(unfinished, return_when=FIRST_COMPLETED)
                if any(future.exception() for future in finished):
                    break
            futures.append(executor.submit(function, item))
            unfinished.add(futures[-1])
    finally:
        wait(unfinished)
    return [future.result() for future in futures]
