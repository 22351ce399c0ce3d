"""Decides which old packages have to stay in a repository. Like `closure`, it is used in a child process."""

from collections.abc import Collection
from typing import Any

import solv

from rpmsmith_buildroot.closure import ClosurePool, ClosureProblem, ClosureReport
from rpmsmith_buildroot.package_pool import list_missing_dependencies

AVOID = solv.Job.SOLVER_DISFAVOR | solv.Job.SOLVER_SOLVABLE_ONE_OF


def find_needed(problem: ClosureProblem, candidate_hrefs: Collection[str]) -> ClosureReport:
    """Return as `needed_hrefs` the candidates for removal that the remaining subjects need, even indirectly.

    A package that installs keeps those of one transaction. In addition, no requirement loses its last
    provider, because a client may have repositories that make more of the packages installable.
    """
    closure = ClosurePool(problem)
    report, pool = ClosureReport(provided_paths=closure.provided_paths), closure.pool
    packages = [*closure.subjects, *closure.others, *closure.replaced]
    candidates = {each.id: each for each in packages if each.lookup_location()[0] in candidate_hrefs}
    pending = [package for package in closure.subjects if package.id not in candidates]
    while pending and candidates:
        closure.hide_packages(candidates.values())
        broken = [failure.package for failure in closure.iter_failures(pending)]
        requirements = {each for package in pending for each in closure.requirements[package.id]}
        unprovided = sorted(each for each in requirements if not pool.whatprovides(each))
        closure.hide_packages(())
        needed: dict[int, Any] = {}
        for package in broken:
            avoid = pool.Job(AVOID, pool.towhatprovides(list(candidates.keys() - needed.keys())))
            transaction, problems = closure.solve([package], jobs=[avoid])
            needed |= {each: candidates[each] for each in transaction & candidates.keys()}
            report.add_missing_paths(list_missing_dependencies(problems))
        for providers in map(pool.whatprovides, unprovided):
            providers = [each for each in providers if each.id in candidates]
            if providers and needed.keys().isdisjoint(each.id for each in providers):
                best = (pool.best_solvables(providers) or providers)[0]
                needed[best.id] = best
        pending = [candidates.pop(package_id) for package_id in needed]
        report.needed_hrefs.update(package.lookup_location()[0] for package in pending)
    return report
