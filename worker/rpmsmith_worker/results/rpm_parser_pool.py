"""Parses untrusted RPMs in child processes, which hold no key and whose crash affects no slot."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched, chain, starmap
from pathlib import Path
from typing import Any

from rpmsmith_createrepo.errors import BadPackage, RepoError
from rpmsmith_createrepo.package import Package, describe
from rpmsmith_osutil.threads import map_bounded, start_thread
from rpmsmith_signer.errors import SignerError

CHILD_COMMAND = (sys.executable, "-Pc", "from rpmsmith_worker.results.rpm_parser_pool import serve; serve()")
CALL_TIMEOUT = 1800
IDLE_TIMEOUT = 20  # seconds after which an unused child is stopped, since each takes 17 MB
MAX_BATCH_SIZE = 20


class _ChildCrash(Exception):
    """A child has exited or hung during a batch, and so has its replacement."""


def _call_function(_: Path, function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


class RpmParserPool:
    def __init__(self, count: int, idle_timeout: float = IDLE_TIMEOUT) -> None:
        self._count, self._idle_timeout = count, idle_timeout
        self._threads = ThreadPoolExecutor(count, "rpm-parser")
        self._parsers = [_Parser() for _ in range(count)]
        self._free_parsers = queue.LifoQueue[_Parser]()  # so that those which are not needed become idle
        for parser in self._parsers:
            self._free_parsers.put(parser)
        self.start_parsers()
        start_thread("parser timeouts", self._enforce_timeouts)

    def start_parsers(self) -> None:
        """Call this ahead of their use, since a child takes a tenth of a second to start."""
        for parser in self._parsers:
            parser.start()

    def map[T](self, function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> list[T]:
        """Each call's first argument is the RPM.

        Many calls are sent in batches, since for a small RPM a round trip costs as much as the parsing.
        """
        calls = list(calls)
        batches = batched(calls, min(MAX_BATCH_SIZE, len(calls) // (4 * self._count)) or 1, strict=False)
        results = map_bounded(self._threads, partial(self._call_batch, function), batches, self._count + 1)
        return list(chain.from_iterable(results))

    def call[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function that parses the metadata of RPMs."""
        result: T = self.map(_call_function, [(Path("the metadata"), function, *arguments)])[0]
        return result

    def describe_all(self, files: Sequence[tuple[Path, str]]) -> list[Package]:
        return self.map(describe, files)

    def _call_batch[T](self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
        with suppress(_ChildCrash):
            return self._call_any_child(function, calls)
        if len(calls) > 1:  # find the file that causes the crash
            return [result for call in calls for result in self._call_batch(function, [call])]
        raise BadPackage(f"reading {Path(calls[0][0]).name} crashes or hangs the RPM parser")

    def _call_any_child[T](self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
        parser = self._free_parsers.get()
        try:
            result: list[T] | Exception = parser.call((function, calls))
        finally:
            self._free_parsers.put(parser)
        if isinstance(result, Exception):
            raise result
        return result

    def _enforce_timeouts(self) -> None:
        while True:
            time.sleep(self._idle_timeout / 4)
            for parser in self._parsers:
                parser.enforce_timeouts(self._idle_timeout)


class _Parser:
    """One child, which is started again after it has crashed or has been idle."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._lock, self._used_at = threading.Lock(), 0.0

    def start(self) -> None:
        with self._try_lock() as is_free, suppress(OSError):  # `call` reports that error
            if is_free:
                self._ensure_child()

    def enforce_timeouts(self, idle_timeout: float) -> None:
        with self._try_lock() as is_free:
            child, elapsed_time = self._child, time.monotonic() - self._used_at
            if is_free and elapsed_time > idle_timeout:
                self._stop_child()
            elif child and elapsed_time > CALL_TIMEOUT:
                child.kill()

    def call(self, request: object) -> Any:
        # An earlier file may have caused the first crash. A new child has read only these.
        with self._lock:
            for _ in range(2):
                with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
                    response = _call_child(self._ensure_child(), request)
                    self._used_at = time.monotonic()
                    return response
                self._stop_child()
        raise _ChildCrash

    @contextmanager
    def _try_lock(self) -> Iterator[bool]:
        is_acquired = self._lock.acquire(blocking=False)
        try:
            yield is_acquired
        finally:
            if is_acquired:
                self._lock.release()

    def _ensure_child(self) -> subprocess.Popen[bytes]:
        if not self._child or self._child.poll() is not None:  # a kill while idle says nothing about a file
            self._stop_child()
            # The child exits at the end of its input, so it does not outlive this process.
            self._child = subprocess.Popen(CHILD_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._used_at = time.monotonic()
        return self._child

    def _stop_child(self) -> None:
        child, self._child = self._child, None
        if child:
            with suppress(BrokenPipeError), child:
                child.kill()


def _call_child(child: subprocess.Popen[bytes], request: object) -> Any:
    assert child.stdin and child.stdout
    child.stdin.write(pickle.dumps(request))
    child.stdin.flush()
    return pickle.load(child.stdout)


def serve() -> None:
    from rpmsmith_createrepo.bindings import createrepo_c  # noqa: F401 (preloaded for the first task)

    with suppress(EOFError, BrokenPipeError), open(os.dup(1), "wb") as responses:
        os.dup2(2, 1)  # what C libraries print must not reach the pipe
        while True:
            function, calls = pickle.load(sys.stdin.buffer)
            try:
                response: object = list(starmap(function, calls))
            except (SignerError, RepoError, OSError) as error:
                response = error
            pickle.dump(response, responses)
            responses.flush()
