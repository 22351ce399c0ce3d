"""The pending tasks, indexed so that the cost of selecting one does not depend on their number.

It is only an index: SQL decides whether a popped task is still pending.
"""

import heapq
from collections import OrderedDict
from collections.abc import Callable
from itertools import count, islice
from typing import NamedTuple


class TaskRequirements(NamedTuple):
    """What a task needs of a builder."""

    origin: str
    chroot: str
    arch: str | None
    tags: tuple[str, ...]
    user_ssh: bool
    needs_builder: bool = True


class SubqueueKey(NamedTuple):
    """Identifies a FIFO queue of tasks to which the same limits apply."""

    scope: str
    sandbox: str


class QueueEntry(NamedTuple):
    id: int
    requirements: TaskRequirements
    rank: int
    owner: str
    subqueue: SubqueueKey


class _OwnerHeapEntry(NamedTuple):
    rank: int
    last_start: int
    arrival: int
    owner: str


# Whether a task with these requirements, owner and subqueue may start. None stands for "any".
StartPredicate = Callable[[TaskRequirements, str | None, SubqueueKey | None], bool]


class PendingQueue:
    """Lowest rank first. Round-robin among the owners of a rank, and among an owner's sandboxes."""

    def __init__(self) -> None:
        self._owner_heaps: dict[TaskRequirements, list[_OwnerHeapEntry]] = {}
        self._subqueues: dict[tuple[TaskRequirements, int, str], OrderedDict[SubqueueKey, list[int]]] = {}
        self._last_starts: dict[str, int] = {}
        self._clock = count(1)

    def add_entry(self, entry: QueueEntry) -> None:
        subqueues = self._subqueues.setdefault((entry.requirements, entry.rank, entry.owner), OrderedDict())
        if not subqueues:
            heap_entry = _OwnerHeapEntry(
                entry.rank, self._last_starts.get(entry.owner, 0), entry.id, entry.owner
            )
            heapq.heappush(self._owner_heaps.setdefault(entry.requirements, []), heap_entry)
        heapq.heappush(subqueues.setdefault(entry.subqueue, []), entry.id)

    def pop_entry(self, can_start: StartPredicate) -> QueueEntry | None:
        if entry := self.find_entry(can_start):
            self._remove_entry(entry)
        return entry

    def find_entry(self, can_start: StartPredicate) -> QueueEntry | None:
        first_entries = (
            self._find_first_entry(requirements, can_start)
            for requirements in self._owner_heaps
            if can_start(requirements, None, None)
        )
        return min(
            filter(None, first_entries),
            key=lambda entry: (entry.rank, self._last_starts.get(entry.owner, 0), entry.id),
            default=None,
        )

    def record_start(self, owner: str) -> None:
        self._last_starts[owner] = next(self._clock)

    def predict_order(self, limit: int) -> list[int]:
        """Return the ids that would be popped next if nothing blocked them.

        Another thread may call this: it reads each container by one atomic copy.
        """
        queue, groups = PendingQueue(), self._subqueues.copy()
        queue._last_starts = last_starts = self._last_starts.copy()
        queue._clock = count(max(last_starts.values(), default=0) + 1)
        arrivals = {
            (requirements, entry.rank, entry.owner): entry.arrival
            for requirements, owner_heap in self._owner_heaps.copy().items()
            for entry in owner_heap.copy()
        }
        # Each start may move its owner to the end of the next rank, so more than `limit` groups matter.
        for key in heapq.nsmallest(
            2 * limit, groups, key=lambda key: (key[1], last_starts.get(key[2], 0), arrivals.get(key, 0))
        ):
            for subqueue, ids in list(islice(groups[key].items(), limit)):
                # The smallest `limit` values of a heap are in its first `limit` levels.
                for task_id in heapq.nsmallest(limit, ids[: 2**limit]):
                    queue.add_entry(QueueEntry(task_id, *key, subqueue))
        next_ids: list[int] = []
        while len(next_ids) < limit and (entry := queue.pop_entry(lambda *_: True)):
            queue.record_start(entry.owner)
            next_ids.append(entry.id)
        return next_ids

    def _find_first_entry(
        self, requirements: TaskRequirements, can_start: StartPredicate
    ) -> QueueEntry | None:
        owner_heap = self._owner_heaps[requirements]
        popped: list[_OwnerHeapEntry] = []
        try:
            while owner_heap:
                heap_entry = heapq.heappop(owner_heap)
                last_start = self._last_starts.get(heap_entry.owner, 0)
                if heap_entry.last_start != last_start:
                    heapq.heappush(owner_heap, heap_entry._replace(last_start=last_start))
                    continue
                popped.append(heap_entry)
                if can_start(requirements, heap_entry.owner, None):
                    for subqueue, ids in self._subqueues[
                        requirements, heap_entry.rank, heap_entry.owner
                    ].items():
                        if can_start(requirements, heap_entry.owner, subqueue):
                            return QueueEntry(
                                ids[0], requirements, heap_entry.rank, heap_entry.owner, subqueue
                            )
            return None
        finally:
            for heap_entry in popped:
                heapq.heappush(owner_heap, heap_entry)

    def _remove_entry(self, entry: QueueEntry) -> None:
        subqueues = self._subqueues[entry.requirements, entry.rank, entry.owner]
        heapq.heappop(subqueues[entry.subqueue])
        subqueues.move_to_end(entry.subqueue)
        if not subqueues[entry.subqueue]:
            del subqueues[entry.subqueue]
        if subqueues:
            return
        del self._subqueues[entry.requirements, entry.rank, entry.owner]
        owner_heap = self._owner_heaps[entry.requirements]
        popped = []  # only blocked owners precede this one
        while (heap_entry := heapq.heappop(owner_heap)).owner != entry.owner or heap_entry.rank != entry.rank:
            popped.append(heap_entry)
        for heap_entry in popped:
            heapq.heappush(owner_heap, heap_entry)
        if not owner_heap:
            del self._owner_heaps[entry.requirements]
