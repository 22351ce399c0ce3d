"""Parse many RPMs, in forked child processes if there are enough files."""

import fcntl
import gc
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import BinaryIO, NoReturn

from rpmsmith_createrepo.errors import BadPackage, RepoError
from rpmsmith_createrepo.package import Package, describe

Job = tuple[Path, str]
DescribeAll = Callable[[Sequence[Job]], Sequence[Package]]
ParseResults = Generator[Package | BadPackage]

_FILES_PER_CHILD = 25  # with fewer files, the fork costs more than it saves
_MAX_CHILDREN = 8
_PIPE_BYTES = 1 << 18
_FILES_PER_CALL = 500  # bounds the XML that is in memory at once


def read_rpms(directory: Path, hrefs: Sequence[str], describe_all: DescribeAll | None) -> ParseResults:
    """Yield a Package or a BadPackage for each of `hrefs`, in order."""
    jobs = [(directory / href, href) for href in hrefs]
    child_count = min((os.process_cpu_count() or 1), _MAX_CHILDREN, len(jobs) // _FILES_PER_CHILD)
    if describe_all:
        for batch in batched(jobs, _FILES_PER_CALL, strict=False):
            yield from _describe_batch(describe_all, batch)
    elif child_count > 1 and threading.active_count() == 1:  # forking a multithreaded process is unsafe
        yield from _describe_in_children(jobs, child_count)
    else:
        yield from map(_describe_job, jobs)


def _describe_job(job: Job) -> Package | BadPackage:
    try:
        return describe(*job)
    except BadPackage as error:
        return error


def _describe_batch(describe_all: DescribeAll, jobs: Sequence[Job]) -> ParseResults:
    try:
        packages = describe_all(jobs)
    except BadPackage as error:
        if len(jobs) == 1:
            yield error
        else:
            yield from _describe_batch(describe_all, jobs[: len(jobs) // 2])
            yield from _describe_batch(describe_all, jobs[len(jobs) // 2 :])
    else:
        yield from packages


def _describe_in_children(jobs: Sequence[Job], child_count: int) -> ParseResults:
    """Fork `child_count` readers. A process pool's workers would inherit the lock and survive a SIGKILL."""
    from rpmsmith_createrepo.bindings import createrepo_c  # noqa: F401  (imported once, before the forks)

    with ExitStack() as stack:
        pipes = [stack.enter_context(_fork_reader(jobs[index::child_count])) for index in range(child_count)]
        for index, (_, href) in enumerate(jobs):
            try:
                yield pickle.load(pipes[index % child_count])
            except EOFError, pickle.UnpicklingError:
                raise RepoError(f"a child process died while reading {href} or a file after it") from None


@contextmanager
def _fork_reader(jobs: Sequence[Job]) -> Iterator[BinaryIO]:
    read_end, write_end = os.pipe()
    with open(read_end, "rb", buffering=_PIPE_BYTES) as pipe:
        try:
            with suppress(PermissionError):  # the kernel limits each user's total pipe size
                fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, 4 * _PIPE_BYTES)
            if not (pid := os.fork()):
                _run_child(jobs, write_end)
        finally:
            os.close(write_end)
        try:
            yield pipe
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _run_child(jobs: Sequence[Job], descriptor: int) -> NoReturn:
    try:
        gc.disable()  # collection would close the parent's files, whose descriptors are about to be reused
        os.closerange(3, descriptor)
        os.closerange(descriptor + 1, os.sysconf("SC_OPEN_MAX"))
        with open(descriptor, "wb", buffering=_PIPE_BYTES) as output:
            for job in jobs:
                output.write(pickle.dumps(_describe_job(job)))
    finally:
        os._exit(0)
