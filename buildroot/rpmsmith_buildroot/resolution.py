"""From dependencies to the packages of each layer. Solutions are cached under the metadata's checksums."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rpmsmith_buildroot import records
from rpmsmith_buildroot.child_call import run_solver
from rpmsmith_buildroot.definition import Dependencies, Package, RootDefinition, compute_key
from rpmsmith_buildroot.errors import BuildRootError, UnresolvableBaseError, UnresolvableError
from rpmsmith_buildroot.metadata import Snapshot
from rpmsmith_buildroot.pool_input import create_pool_input, solve_with_filelists
from rpmsmith_buildroot.session import Session
from rpmsmith_osutil.files import write_atomically
from rpmsmith_osutil.subprocesses import CommandError

if TYPE_CHECKING:
    from rpmsmith_buildroot.solver import Problem, Solution

FORMAT_VERSION = 2  # of cached solutions; raise it when the solver's choices or output change


class Transaction(NamedTuple):
    """What turns one set of packages into the next."""

    install: list[Package]
    erase: list[str]  # NAME.ARCH


class Plan(NamedTuple):
    base: Transaction
    shared: Transaction
    private: Transaction
    packages: list[Package]  # of the whole root


@dataclass
class Resolver:
    session: Session
    definition: RootDefinition
    snapshots: Sequence[Snapshot]

    def resolve(self, dependencies: Dependencies) -> Plan:
        """Local repositories take part only if they offer a capability that the root mentions.

        A project's repository changes with each build, and would otherwise invalidate every solution.
        """
        local = [each for each in self.snapshots if each.repository in self.definition.local_repositories]
        local_capabilities = {
            name for each in local for name in each.parse_record("primary", records.list_capabilities) or ()
        }
        solution: Solution = {}
        if local_capabilities.isdisjoint(text.partition(" ")[0] for text in dependencies.requires):
            solution = self._solve_cached(
                [each for each in self.snapshots if each not in local], dependencies
            )
        if local_capabilities and (
            "roots" not in solution or not local_capabilities.isdisjoint(solution["capabilities"])
        ):
            solution = self._solve_cached(self.snapshots, dependencies)
        if solution.get("is_base_unresolvable"):
            raise UnresolvableBaseError(solution["problems"])
        if "problems" in solution:
            raise UnresolvableError(solution["problems"])
        base, shared, complete_root = ([Package(*fields) for fields in root] for root in solution["roots"])
        return Plan(
            _compute_transaction([], base),
            _compute_transaction(base, shared),
            _compute_transaction(shared, complete_root),
            complete_root,
        )

    def _solve_cached(self, snapshots: Sequence[Snapshot], dependencies: Dependencies) -> Solution:
        def create(path: Path) -> None:
            solution = self._solve(snapshots, dependencies)
            with write_atomically(path) as file:
                file.write(json.dumps(solution).encode())

        inputs = [(each.cache_key, self._is_trusted(each)) for each in snapshots]
        key = compute_key(FORMAT_VERSION, self.definition.arch, self.definition.base, inputs, dependencies)
        solution: Solution = json.loads(
            self.session.ensure_file("metadata", f"{key}.json", create).read_bytes()
        )
        return solution

    def _solve(self, snapshots: Sequence[Snapshot], dependencies: Dependencies) -> Solution:
        trusted = list(filter(self._is_trusted, snapshots))
        problem: Problem = {
            **create_pool_input(self.definition.arch, snapshots, trusted),
            "base": [name for name in self.definition.base if not name.startswith("@")],
            "group_members": self._list_group_members(trusted),
            "requires": list(dependencies.requires),
            "conflicts": list(dependencies.conflicts),
        }

        def solve_problem() -> Solution:
            try:
                output = run_solver(
                    "solve_problem", [json.dumps(problem).encode()], self.session.check_canceled
                )
            except CommandError as error:
                raise BuildRootError(f"the solver {error.outcome}: {error.stderr}") from None
            solution: Solution = json.loads(output)
            return solution

        return solve_with_filelists(
            snapshots, problem, solve_problem, lambda each: each.get("missing_paths", ())
        )

    def _list_group_members(self, snapshots: Sequence[Snapshot]) -> list[str]:
        members = []
        for group_id in (name[1:] for name in self.definition.base if name.startswith("@")):
            groups = (each.parse_record("group", records.parse_groups) or {} for each in snapshots)
            if not (names := [name for each in groups for name in each.get(group_id, ())]):
                raise UnresolvableBaseError([f"no repository has packages in the group @{group_id}"])
            members += names
        return sorted(set(members))

    def _is_trusted(self, snapshot: Snapshot) -> bool:
        return snapshot.repository in self.definition.repositories


def _compute_transaction(before: list[Package], after: list[Package]) -> Transaction:
    installed = set(before)
    erased = {f"{each.name}.{each.arch}" for each in before} - {f"{each.name}.{each.arch}" for each in after}
    return Transaction([package for package in after if package not in installed], sorted(erased))
