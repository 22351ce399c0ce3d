"""Tells the job of a task with several variants which to start, and downloads each as soon as it ends.

The job's state is in job/queue (see variants.sh) and the results are in the store, so any slot can continue.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from rpmsmith_backend.request import Variant
from rpmsmith_backend.states import State
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.recipes.variant_results import VariantResult
from rpmsmith_worker.recipes.variant_store import VariantStore
from rpmsmith_worker.remote.ssh import SshConnection

type Evaluate = Callable[[str, Path], VariantResult]

LIST_STATE = "find job/queue -mindepth 1 -maxdepth 2 -printf '%P\\n' 2>/dev/null; true"
MAX_STARTED_COUNT = 200  # the job's queue is kept short, since LIST_STATE prints it


class JobState(NamedTuple):
    started_names: set[str]  # which includes those that wait for a core
    core_count: int


class Dispatcher(ABC):
    def __init__(
        self, context: TaskContext, variants: Mapping[str, Variant], store: VariantStore, evaluate: Evaluate
    ) -> None:
        self.context, self.variants, self.store, self._evaluate = context, variants, store, evaluate
        self.is_loaded = False

    def start_attempt(self) -> None:
        """Delete the failures, which the previous builder may have caused."""
        self.is_loaded = False
        for name in self.store.list_names():
            if self.evaluate_variant(name)[0]["state"] is State.FAILED:
                self.store.delete_variant(name)

    def evaluate_variant(self, name: str) -> VariantResult:
        return self._evaluate(name, self.store.variants_dir / name)

    @abstractmethod
    def load_state(self, connection: SshConnection, started_names: set[str]) -> None:
        """Derive what this slot keeps in memory from the store, and from the variants that the job has."""

    @abstractmethod
    def record_end(self, name: str) -> None:
        """The variant has been added to the store."""

    @abstractmethod
    def select_variants(self, state: JobState, poll: Callable[[], None]) -> list[str]:
        """Return the variants to start now. The job ends if there are none, and none has been started."""

    def has_selected_all(self) -> bool:
        """If so, the job ends by itself, even while no worker is running."""
        return False

    def advance(
        self, connection: SshConnection, poll: Callable[[], None], before_start: Callable[[], None]
    ) -> None:
        entries = [entry.split("/") for entry in connection.run(LIST_STATE).splitlines()]
        core_counts = [int(path[1]) for path in entries if path[0] == "cores" and path[-1].isdecimal()]
        if not core_counts:
            return
        started_names, failed_names, succeeded_names = (
            {
                path[1]
                for path in entries
                if path[0] == directory and path[-1] in self.variants and len(path) == 2
            }
            for directory in ("started", "failed", "succeeded")
        )
        ended_names = failed_names | succeeded_names
        if not self.is_loaded:
            self.load_state(connection, started_names | ended_names)
        self.is_loaded = False  # until the job has the same state
        commands = []
        for name in sorted(ended_names):
            source = f"results/variants/{name}"
            directory = self.store.download_directory(connection, source, has_failed=name in failed_names)
            self.store.add_variant(name, directory)
            self.record_end(name)
            commands.append(f"rm -rf job/queue/{{started,failed,succeeded}}/{name} {source}")
        state = JobState(started_names - ended_names, max(1, core_counts[0]))
        if ["finished"] not in entries:
            if names := self.select_variants(state, poll):
                before_start()
                commands += [
                    f"mkdir job/queue/started/{name} && echo {name} >>job/queue/names" for name in names
                ]
            if not (names or state.started_names) or self.has_selected_all():
                commands.append(": >job/queue/finished && echo . >>job/queue/names")
        if commands:
            self.context.claim.verify()
            # The braces make bash read all commands before it runs one.
            connection.run("bash -e", ["\n".join(["{", *commands, "}"]).encode()])
        self.is_loaded = True
