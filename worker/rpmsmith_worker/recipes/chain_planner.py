"""Decides which members of a chain to build next.

A spec shows only some dependencies. The others appear when a member's root is solved, which postpones it.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, auto


class Progress(Enum):
    WAITING = auto()
    STARTED = auto()
    DONE = auto()  # built, or not meant for the architecture
    FAILED = auto()


@dataclass
class Member:
    """The capabilities, without versions, that a spec names. `provides` includes its packages' names."""

    requires: Set[str] = frozenset()
    provides: Set[str] = frozenset()
    progress: Progress = Progress.WAITING
    blockers: set[str] = field(default_factory=set)  # the members that it needs, and that are not done
    dependents: set[str] = field(default_factory=set)
    # The number of members that were done when it last started, if its root could then not be solved.
    unresolved_at: int | None = None
    started_at: int = 0
    missing_capabilities: Set[str] = frozenset()


@dataclass
class Outcome:
    """Why the members that are still waiting at the end were not built."""

    cycles: list[list[str]] = field(default_factory=list)
    causes: dict[str, str] = field(default_factory=dict)  # by untried member, the one that was not built


class ChainPlanner:
    def __init__(self, members: Mapping[str, Member]) -> None:
        self.members, self._done_count = members, 0
        self._providers = defaultdict[str, set[str]](set)
        self._unresolved = set[str]()
        self._started_count = 0
        self._candidates = OrderedDict.fromkeys(
            members
        )  # an ordered set, of those that may have become ready
        for name, member in members.items():
            for capability in member.provides:
                self._providers[capability].add(name)
        for name, member in members.items():
            self.add_blockers(name, member.requires)

    @property
    def is_finished(self) -> bool:
        """Valid after `start_ready_members`."""
        return not self._started_count

    def add_blockers(self, name: str, capabilities: Iterable[str]) -> set[str]:
        """Make `name` wait for the other members that provide `capabilities`. Return those that are new."""
        providers = {provider for each in capabilities for provider in self._providers.get(each, ())}
        blockers = {each for each in providers if self.members[each].progress is not Progress.DONE}
        blockers -= {name, *self.members[name].blockers}
        self.members[name].blockers |= blockers
        for blocker in blockers:
            self.members[blocker].dependents.add(name)
        return blockers

    def start_ready_members(self, max_started_count: int) -> list[str]:
        names: list[str] = []
        while self._candidates and len(names) + self._started_count < max_started_count:
            name, _ = self._candidates.popitem(last=False)
            if self._is_waiting(name) and not self.members[name].blockers:
                names.append(name)
        if not names and not self._started_count:
            names = self._select_retries()[:max_started_count] or self._select_cycle_member()
        for name in names:
            self.record_start(name)
        return names

    def record_start(self, name: str) -> None:
        self._set_progress(name, Progress.STARTED)
        self.members[name].started_at = self._done_count

    def record_done(self, name: str, capabilities: Set[str]) -> None:
        """`capabilities` are those of the member's RPMs, including the generated ones."""
        self._set_progress(name, Progress.DONE)
        self._done_count += 1
        for dependent in sorted(self.members[name].dependents):
            self.members[dependent].blockers.discard(name)
            self._candidates[dependent] = None
        for each in sorted(self._unresolved):
            if not self.members[each].missing_capabilities.isdisjoint(capabilities):
                self._candidates[each] = None

    def record_failure(self, name: str) -> None:
        self._set_progress(name, Progress.FAILED)

    def record_postponement(self, name: str) -> None:
        """The member has got new blockers."""
        self._set_progress(name, Progress.WAITING)
        self._candidates[name] = None  # they may be done by now

    def record_unresolved(self, name: str, missing_capabilities: Set[str]) -> None:
        """The member's root cannot be solved, perhaps only until another member is done."""
        self._set_progress(name, Progress.WAITING)
        member = self.members[name]
        member.unresolved_at, member.missing_capabilities = member.started_at, missing_capabilities
        self._unresolved.add(name)

    def get_outcome(self) -> Outcome:
        outcome = Outcome()
        for group in self._list_closed_groups():
            if len(group) > 1:
                outcome.cycles.append(self._trace_cycle(group))
            for name in _find_reachable(group[0], self._get_dependents) - {*group}:
                outcome.causes.setdefault(name, group[0])
        return outcome

    def _set_progress(self, name: str, progress: Progress) -> None:
        member = self.members[name]
        self._started_count += (progress is Progress.STARTED) - (member.progress is Progress.STARTED)
        member.progress, member.unresolved_at = progress, None
        self._unresolved.discard(name)

    def _is_waiting(self, name: str) -> bool:
        return self.members[name].progress is Progress.WAITING

    def _is_worth_trying(self, name: str) -> bool:
        return self._is_waiting(name) and self.members[name].unresolved_at != self._done_count

    def _select_retries(self) -> list[str]:
        """A solver's message does not always name the capability that would solve the root."""
        unblocked = (name for name in sorted(self._unresolved) if not self.members[name].blockers)
        return list(filter(self._is_worth_trying, unblocked))

    def _select_cycle_member(self) -> list[str]:
        """One member of a cycle may build against the versions that the chroot or the project has."""
        members = (name for group in self._list_closed_groups() for name in group)
        return list(filter(self._is_worth_trying, members))[:1]

    def _list_closed_groups(self) -> list[list[str]]:
        """Return each set of members that are not done, need each other, and need no other such member."""
        groups, visited = [], set[str]()
        for name in sorted(self.members, key=lambda each: (bool(self._get_blockers(each)), each)):
            if name in visited or self.members[name].progress is Progress.DONE:
                continue
            while True:
                blockers = _find_reachable(name, self._get_blockers)
                dependents = _find_reachable(name, self._get_dependents)
                if blockers <= dependents:
                    break
                name = min(blockers - dependents)
            groups.append(sorted(blockers))
            visited |= dependents
        return groups

    def _get_blockers(self, name: str) -> set[str]:
        return self.members[name].blockers if self._is_waiting(name) else set()

    def _get_dependents(self, name: str) -> set[str]:
        return set(filter(self._is_waiting, self.members[name].dependents))

    def _trace_cycle(self, group: list[str]) -> list[str]:
        """Return members of which each needs the next. The last is the first again."""
        indexes, name = dict[str, int](), group[0]
        while name not in indexes:
            indexes[name] = len(indexes)
            name = min(self.members[name].blockers)
        return [*list(indexes)[indexes[name] :], name]


def _find_reachable(start: str, get_neighbors: Callable[[str], set[str]]) -> set[str]:
    reachable, pending = {start}, [start]
    while pending:
        names = get_neighbors(pending.pop()) - reachable
        reachable |= names
        pending += names
    return reachable
