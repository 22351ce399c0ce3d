"""Decides with libsolv whether the dependencies among a build's RPMs force two conflicting ones together."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import solv

from rpmsmith_signer.header import RpmFile, open_package

# The tags of a dependency's name, flags and version.
PROVIDES, REQUIRES = (1047, 1112, 1113), (1049, 1048, 1050)
CONDITIONAL = re.compile(r" (or|if|unless) ")
OPERATORS = {1 << 1: solv.REL_LT, 1 << 2: solv.REL_GT, 1 << 3: solv.REL_EQ}

# For each path, a number for each RPM that has it. RPMs with different numbers conflict.
type Conflicts = dict[bytes, dict[Path, int]]


class UnavoidableConflict(NamedTuple):
    """`rpm` needs both `first` and `second`, which conflict on `path`. It can be one of them."""

    rpm: Path
    path: bytes
    first: Path
    second: Path


def find_unavoidable_conflict(
    rpms: Sequence[Path], owners: dict[bytes, list[Path]], conflicts: Conflicts
) -> UnavoidableConflict | None:
    """`owners` has the RPMs of every path, for file dependencies."""
    pool, solvables = _create_pool(rpms, owners, conflicts)
    solver = pool.Solver()
    for rpm, solvable in solvables.items():
        job = pool.Job(solv.Job.SOLVER_INSTALL | solv.Job.SOLVER_SOLVABLE, solvable.id)
        for problem in solver.solve([job]):
            infos = (info for rule in problem.findallproblemrules() for info in rule.allinfos())
            info = next(info for info in infos if info.type == solv.Solver.SOLVER_RULE_PKG_CONFLICTS)
            path = list(conflicts)[int(str(info.dep).split()[1])]
            pair = sorted(rpms[int(each.evr)] for each in (info.solvable, info.othersolvable))
            return UnavoidableConflict(rpm, path, *pair)
    return None


def _create_pool(
    rpms: Sequence[Path], owners: dict[bytes, list[Path]], conflicts: Conflicts
) -> tuple[Any, dict[Path, Any]]:
    """Return a libsolv pool in which only `conflicts` can prevent an installation.

    A solvable's version is its index in `rpms`. Each version of a file provides `file INDEX = NUMBER`, and
    conflicts with every other number.
    """
    pool = solv.Pool()
    pool.setdisttype(solv.Pool.DISTTYPE_RPM)
    repository = pool.add_repo("build")
    solvables, requirements = {rpm: repository.add_solvable() for rpm in rpms}, []
    for index, (rpm, solvable) in enumerate(solvables.items()):
        solvable.name, solvable.evr, solvable.arch = str(index), str(index), "noarch"
        with open_package(rpm) as package:
            for _, dependency in _iter_dependencies(pool, package, PROVIDES):
                solvable.add_deparray(solv.SOLVABLE_PROVIDES, dependency)
            for name, dependency in _iter_dependencies(pool, package, REQUIRES):
                requirements.append((solvable, dependency))
                for owner in owners.get(name, ()):
                    solvables[owner].add_deparray(solv.SOLVABLE_PROVIDES, dependency)
    for index, numbers in enumerate(conflicts.values()):
        file = pool.Dep(f"file {index}")
        for rpm, number in numbers.items():
            version = pool.Dep(str(number))
            solvables[rpm].add_deparray(solv.SOLVABLE_PROVIDES, file.Rel(solv.REL_EQ, version))
            solvables[rpm].add_deparray(solv.SOLVABLE_CONFLICTS, file.Rel(solv.REL_LT | solv.REL_GT, version))
    repository.internalize()
    pool.createwhatprovides()
    for solvable, dependency in requirements:
        if pool.whatprovides(dependency):  # otherwise the chroot's repositories provide it
            solvable.add_deparray(solv.SOLVABLE_REQUIRES, dependency)
    return pool, solvables


def _iter_dependencies(
    pool: Any, package: RpmFile, tags: tuple[int, int, int]
) -> Iterator[tuple[bytes, Any]]:
    """Yield each name with libsolv's dependency. A conditional one is a name that nothing provides."""
    header = package.header
    for name, flags, version in zip(
        header.list_strings(tags[0]),
        header.list_integers(tags[1]),
        header.list_strings(tags[2]),
        strict=False,
    ):
        text = name.decode(errors="replace")
        is_range = text.startswith("(") and not CONDITIONAL.search(text)  # as in (a >= 1 with a < 2)
        dependency = (is_range and pool.parserpmrichdep(text)) or pool.Dep(text)
        if operator := sum(value for bit, value in OPERATORS.items() if flags & bit):
            dependency = dependency.Rel(operator, pool.Dep(version.decode(errors="replace")))
        yield name, dependency
