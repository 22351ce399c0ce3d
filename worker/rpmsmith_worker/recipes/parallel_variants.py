"""Independent variants, which spread over the free builders of their pool.

The task starts parts: internal tasks that share its store. A builder takes a variant by creating a symbolic
link from the variant's name to its task's id, and removes the link once the variant is in the store.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from rpmsmith_backend.builds import parts
from rpmsmith_backend.tasks import lifecycle
from rpmsmith_worker.recipes.dispatcher import MAX_STARTED_COUNT, Dispatcher, JobState
from rpmsmith_worker.remote.ssh import SshConnection

POLL_INTERVAL = 0.1


class ParallelVariants(Dispatcher):
    _has_considered_parts = _has_taken_variants = False

    @property
    def _assignments_dir(self) -> Path:
        return self.store.directory / "assignments"

    @property
    def _is_part(self) -> bool:
        return self.context.task.is_internal

    def start_attempt(self) -> None:
        """Release the lost builder's variants now: the next builder may be one that waits for them."""
        self._release_own_assignments(set())
        if not self._is_part:
            super().start_attempt()

    def load_state(self, connection: SshConnection, started_names: set[str]) -> None:
        self._release_own_assignments(started_names)

    def record_end(self, name: str) -> None:
        (self._assignments_dir / name).unlink(missing_ok=True)

    def select_variants(self, state: JobState, poll: Callable[[], None]) -> list[str]:
        context, database = self.context, self.context.services.database
        if self._is_part:
            if self._has_taken_variants and database.read_with_retry(
                partial(parts.has_waiting_task, part=context.task)
            ):
                return []
            self._has_taken_variants = True
            return self._take_variants(state.core_count - len(state.started_names))
        if not self._has_considered_parts:
            self._start_parts(state.core_count)
            self._has_considered_parts = True
        if not context.task.record.get("part_ids"):
            return self._take_variants(MAX_STARTED_COUNT - len(state.started_names))
        while not (names := self._take_variants(state.core_count - len(state.started_names))):
            if state.started_names or len(self.store.list_names()) == len(self.variants):
                break
            self._release_lost_assignments()
            context.cancellation.sleep(POLL_INTERVAL)
            poll()
        return names

    def has_selected_all(self) -> bool:
        is_alone = not (self._is_part or self.context.task.record.get("part_ids"))
        return is_alone and {*self.store.list_names(), *os.listdir(self._assignments_dir)}.issuperset(
            self.variants
        )

    def _start_parts(self, core_count: int) -> None:
        """A kept builder has to be the one on which the variant failed."""
        context = self.context
        part_count = math.ceil((len(self.variants) - len(self.store.list_names())) / core_count) - 1
        if part_count > 0 and not context.task.record.keys() & {"part_ids", "keep_time"}:
            context.claim.write(partial(parts.create_parts, max_count=part_count))
            if part_ids := context.task.record["part_ids"]:
                context.services.redis_client.notify_change()
                context.log.info(f"Up to {len(part_ids)} more builders take variants while they are free")

    def _take_variants(self, count: int) -> list[str]:
        names: list[str] = []
        unavailable_names = {*self.store.list_names(), *os.listdir(self._assignments_dir)}
        for name in self.variants:
            if len(names) < count and name not in unavailable_names:
                with suppress(FileExistsError):
                    (self._assignments_dir / name).symlink_to(str(self.context.task.id))
                    if (self.store.variants_dir / name).exists():  # it has ended since the listing
                        self.record_end(name)
                    else:
                        names.append(name)
        return names

    def _read_assignments(self) -> dict[str, int]:
        assignments = {}
        for path in self._assignments_dir.iterdir():
            with suppress(FileNotFoundError):
                assignments[path.name] = int(os.readlink(path))
        return assignments

    def _release_own_assignments(self, kept_names: set[str]) -> None:
        self._assignments_dir.mkdir(parents=True, exist_ok=True)
        for name, task_id in self._read_assignments().items():
            if task_id == self.context.task.id and name not in kept_names:
                (self._assignments_dir / name).unlink(missing_ok=True)

    def _release_lost_assignments(self) -> None:
        assignments, task = self._read_assignments(), self.context.task
        read = self.context.services.database.read_with_retry
        if read(partial(parts.list_abandoned_parts, task=task)):
            self.context.claim.write(parts.cancel_abandoned_parts)
        unfinished_parts = read(partial(lifecycle.list_unfinished_parts, task=task))
        part_ids = {part.id for part in unfinished_parts if not part.cancel_requested}
        for name, task_id in assignments.items():
            if task_id not in part_ids:
                (self._assignments_dir / name).unlink(missing_ok=True)
