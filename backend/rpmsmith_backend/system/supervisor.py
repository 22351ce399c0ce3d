"""Child processes that are restarted when they exit or hang, and that are killed with their parent."""

import logging
import math
import os
import pickle
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.pools import CPU_COUNT
from rpmsmith_backend.system.daemon_log import configure_logging
from rpmsmith_osutil.threads import start_thread

log = logging.getLogger(__name__)

# The kernel sends the signal when the *thread* that started the child exits.
DIE_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]
SPARE_SLOTS = 4  # for tasks that have released their builder and are publishing
USUAL_SLOTS_PER_PROCESS = 100
STARTUP_GRACE_PERIOD = 60  # added to the timeout for a child's first heartbeat
POLL_INTERVAL = 0.2
WORKER_MODULE = "rpmsmith_worker.runtime.main"


@dataclass(frozen=True)
class ChildSettings:
    installation: Installation
    echo: bool
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Child:
    name: str
    argv: list[str]
    settings: ChildSettings | None = None  # only a Python child has them, and sends heartbeats
    index: int = 0  # among the children with this name


def define_python_child(
    name: str, module: str, installation: Installation, echo: bool, *arguments: Any, index: int = 0
) -> Child:
    argv = [sys.executable, "-P", "-m", module]
    return Child(name, argv, ChildSettings(installation, echo, arguments), index)


def initialize_child(*, receives_updates: bool = True) -> tuple[Installation, bool, tuple[Any, ...]]:
    """In the child: start logging and heartbeats, and return what `define_python_child` was given.

    With `receives_updates`, a reload replaces the installation's configuration. Otherwise the child has to
    call `receive_updates`.
    """
    settings: ChildSettings = _get_parent_connection().recv()
    installation = settings.installation
    configure_logging(installation, echo=settings.echo)
    start_thread("supervisor-heartbeat", _send_heartbeats)
    if receives_updates:
        receive_updates(lambda update: installation.replace_config(update.installation.config))
    return installation, settings.echo, settings.arguments


def receive_updates(apply_update: Callable[[ChildSettings], None]) -> None:
    """In the child: call `apply_update` in a thread for each reload. An exception rejects that reload."""

    def serve_requests() -> None:
        connection = _get_parent_connection()
        with suppress(EOFError, OSError):  # the supervisor has exited
            while data := connection.recv_bytes():
                try:
                    apply_update(pickle.loads(data))
                except Exception as error:
                    connection.send(f"{type(error).__name__}: {error}")
                else:
                    connection.send(None)

    start_thread("supervisor-updates", serve_requests)


@cache
def _get_parent_connection() -> Connection:
    """Standard input is replaced, so that no subprocess inherits the connection."""
    connection = Connection(os.dup(0))
    with open(os.devnull, "rb") as null_file:
        os.dup2(null_file.fileno(), 0)
    return connection


def _send_heartbeats() -> None:
    try:
        while os.write(1, b"."):
            time.sleep(0.5)
    except BrokenPipeError:  # the supervisor has exited
        os._exit(1)


def define_worker_children(installation: Installation, echo: bool) -> list[Child]:
    workers, slots = installation.config.workers, installation.config.workers.slots
    if slots is None:
        slots = sum(pool.capacity for pool in installation.config.pools) + SPARE_SLOTS
    process_count = math.ceil(slots / (workers.slots_per_process or USUAL_SLOTS_PER_PROCESS))
    if not workers.slots_per_process:  # each process takes 100 MB, and only one per core adds throughput
        process_count = min(process_count, max(CPU_COUNT, 2))
    slot_counts = [len(range(index, slots, process_count)) for index in range(process_count)]
    return [
        define_python_child("worker", WORKER_MODULE, installation, echo, slot_count, index=index)
        for index, slot_count in enumerate(slot_counts)
    ]


class _SupervisedChild:
    """A child's current definition, and the connection to its current process."""

    def __init__(self, child: Child) -> None:
        self.child, self._lock = child, threading.Lock()
        self._connection: Connection | None = None

    def connect(self, connection: Connection) -> None:
        """Send a new process its settings."""
        with self._lock:
            self._connection = connection
            connection.send(self.child.settings)

    def disconnect(self) -> None:
        with self._lock:
            self._connection = None

    def update(self, child: Child) -> str | None:
        """Return the process's error, if any. A frozen process is killed, which ends the wait."""
        with self._lock, suppress(EOFError, OSError):  # its replacement starts with the new settings
            self.child = child
            if self._connection:
                self._connection.send(child.settings)
                error: str | None = self._connection.recv()
                return error and f"the {child.name} process rejects it: {error}"
        return None


class Supervisor:
    def __init__(self, installation: Installation, children: list[Child]) -> None:
        self._installation, self._initial_children = installation, children
        self._children: dict[tuple[str, int], _SupervisedChild] = {}
        self._threads: list[threading.Thread] = []
        self._heartbeat_timeout = installation.config.workers.lease_seconds
        self._stop_event = threading.Event()

    def __enter__(self) -> Self:
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65_536), hard_limit))
        self.update_children(self._installation, self._initial_children)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        for thread in self._threads:
            thread.join()

    def update_children(self, installation: Installation, children: list[Child]) -> str | None:
        """Send the running children their new settings, and start the others. Return the first error.

        A worker that is no longer among `children` may have tasks, so it keeps running, with no slots.
        """
        definitions = {(child.name, child.index): child for child in children}
        for key, supervised in self._children.items():
            if not (child := definitions.get(key)):
                assert supervised.child.settings
                settings = replace(supervised.child.settings, installation=installation, arguments=(0,))
                child = replace(supervised.child, settings=settings)
            if error := supervised.update(child):
                return error
        for key in (key for key in definitions if key not in self._children):
            supervised = self._children[key] = _SupervisedChild(definitions[key])
            thread = start_thread(f"{key[0]} supervisor", partial(self._supervise_child, supervised))
            self._threads.append(thread)
        return None

    def _supervise_child(self, supervised: _SupervisedChild) -> None:
        restart_delay, child = 0.1, supervised.child
        while not self._stop_event.is_set():
            started_at = time.monotonic()
            try:
                outcome = f"status {run_child(child, self._heartbeat_timeout, self._stop_event, supervised)}"
            except OSError as error:
                outcome = str(error)
            if not self._stop_event.is_set():
                log.warning("The %s process ended with %s; restarting it", child.name, outcome)
            restart_delay = 0.1 if time.monotonic() - started_at > 3 else min(2 * restart_delay, 3)
            self._stop_event.wait(restart_delay)


def run_child(
    child: Child,
    heartbeat_timeout: float,
    stop_event: threading.Event,
    supervised: _SupervisedChild | None = None,
) -> int:
    """Return the exit status. Kill a Python child after `heartbeat_timeout` seconds without a heartbeat."""
    with _start_child(supervised or _SupervisedChild(child)) as process:
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        # Summed over polls and not read from a clock, so that suspending the machine kills no child.
        idle_time = -float(STARTUP_GRACE_PERIOD)
        while process.poll() is None and not stop_event.wait(POLL_INTERVAL):
            idle_time = 0 if process.stdout.read() or not child.settings else idle_time + POLL_INTERVAL
            if idle_time > heartbeat_timeout:
                log.error(
                    "The %s process is frozen (no heartbeat within workers.lease_seconds=%g): killing it",
                    child.name,
                    heartbeat_timeout,
                )
                process.kill()
        process.terminate()
        try:
            return process.wait(3)
        except subprocess.TimeoutExpired:
            process.kill()
            return process.wait()


@contextmanager
def _start_child(supervised: _SupervisedChild) -> Iterator[subprocess.Popen[bytes]]:
    connection, child_connection = Pipe()
    with connection, ExitStack() as stack:
        stack.callback(supervised.disconnect)
        with child_connection:
            process = subprocess.Popen(
                [*DIE_WITH_PARENT, *supervised.child.argv],
                stdin=child_connection.fileno() if supervised.child.settings else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                bufsize=0,
                cwd="/",
                start_new_session=True,
            )
        with process:
            if supervised.child.settings:
                supervised.connect(connection)
            yield process
