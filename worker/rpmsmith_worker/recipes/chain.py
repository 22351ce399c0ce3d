"""A task whose variants, the members, may need each other."""

import dataclasses
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from rpmsmith_backend.states import Code, Reason, State
from rpmsmith_buildroot import definition
from rpmsmith_buildroot.records import list_capabilities
from rpmsmith_createrepo.repository import Change, Repository
from rpmsmith_osutil.files import write_atomically
from rpmsmith_worker.errors import translate_errors
from rpmsmith_worker.recipes.chain_planner import ChainPlanner, Outcome
from rpmsmith_worker.recipes.dispatcher import MAX_STARTED_COUNT, Dispatcher, JobState
from rpmsmith_worker.recipes.spec_query import (
    OUTPUT_DIRECTORY,
    list_capability_names,
    parse_member,
    read_query_output,
)
from rpmsmith_worker.recipes.variant_results import SOURCE_RPM_SUFFIXES, VariantResult, create_summary
from rpmsmith_worker.remote.ssh import SshConnection

MAX_LISTED_MEMBER_COUNT = 20


class PostponedError(Exception):
    """A member's root would have an older version of what another member has yet to build."""


class Chain(Dispatcher):
    _planner = ChainPlanner({})
    _postponed_names = frozenset[str]()

    @property
    def repository_dir(self) -> Path:
        """Its repodata lists the packages of the members that are done."""
        return self.store.variants_dir.parent

    @property
    def build_root_repository(self) -> definition.Repository:
        return definition.Repository(
            self.repository_dir.resolve().as_uri(), label="this chain", is_preferred=True
        )

    @property
    def _outcome_file(self) -> Path:
        return self.store.directory / "outcome.json"

    def start_attempt(self) -> None:
        super().start_attempt()
        self._planner = ChainPlanner({})
        self._outcome_file.unlink(missing_ok=True)
        self.repository_dir.mkdir(parents=True, exist_ok=True)
        self._list_packages([])

    def check_root(self, name: str, capabilities: Iterable[str]) -> None:
        """Raise PostponedError if other members have to be built first, which provide `capabilities`."""
        if name in self._planner.members and (blockers := self._planner.add_blockers(name, capabilities)):
            self._postponed_names |= {name}
            self.context.log.info(f"Member {name} waits for {_format_names(blockers)}")
            raise PostponedError(f"it waits for {_format_names(blockers)}")

    def load_state(self, connection: SshConnection, started_names: set[str]) -> None:
        directory = self.store.download_directory(connection, OUTPUT_DIRECTORY)
        self._planner = ChainPlanner(
            {name: parse_member(read_query_output(directory / name)) for name in self.variants}
        )
        shutil.rmtree(directory)
        for name in started_names:  # first, since its root may be older than any member that is done
            self._planner.record_start(name)
        for name in self.store.list_names():
            _, reason = self.evaluate_variant(name)
            if name not in started_names and not (reason and reason.code is Code.MISSING_DEPENDENCY):
                self.record_end(name)

    def record_end(self, name: str) -> None:
        (summary, reason), planner, log = self.evaluate_variant(name), self._planner, self.context.log
        if not reason or reason.code is Code.EXCLUDED_ARCH:
            log.info(f"Member {name} {summary['state']}")
            rpms = [rpm for rpm in summary["rpms"] if not rpm.endswith(SOURCE_RPM_SUFFIXES)]
            planner.record_done(
                name, self._list_packages([self.store.variants_dir / name / rpm for rpm in rpms])
            )
        elif reason.code is not Code.MISSING_DEPENDENCY:
            log.warning(f"Member {name} failed")
            planner.record_failure(name)
        elif name in self._postponed_names:
            planner.record_postponement(name)
        else:
            log.info(f"Member {name} lacks BuildRequires, which another member may still provide")
            planner.record_unresolved(
                name, list_capability_names(" ".join(summary["explanation"]).replace("'", " "))
            )
        self._postponed_names -= {name}

    def select_variants(self, state: JobState, poll: Callable[[], None]) -> list[str]:
        if names := self._planner.start_ready_members(MAX_STARTED_COUNT):
            self.context.log.info(f"Starting {_format_names(names)}")
            if blockers := self._planner.members[names[0]].blockers:
                self.context.log.warning(
                    f"{names[0]} is in a cycle, so it is tried without this chain's {_format_names(blockers)}"
                )
        elif self._planner.is_finished:
            with write_atomically(self._outcome_file) as file:
                file.write(json.dumps(dataclasses.asdict(self._planner.get_outcome())).encode())
        return names

    def explain_unbuilt_members(self, results: dict[str, VariantResult]) -> list[str]:
        """Replace the results of the members that were not tried. Return the lines that name the causes."""
        if not self._outcome_file.exists():
            return []
        outcome, untried_names = Outcome(**json.loads(self._outcome_file.read_bytes())), defaultdict(list)
        for cycle in outcome.cycles:
            summary, _ = results[cycle[0]]
            message = f"These members need each other, and none builds without the next: {' -> '.join(cycle)}"
            results[cycle[0]] = summary, Reason(Code.DEPENDENCY_CYCLE, message)
        for name, cause in outcome.causes.items():
            summary = create_summary(self.variants[name], State.SKIPPED)
            summary["explanation"] = [f"not tried, because {cause} was not built"]
            results[name] = summary, None
            untried_names[cause].append(name)
        return [
            f"Not tried, because {cause} was not built: {_format_names(names)}"
            for cause, names in list(untried_names.items())[:MAX_LISTED_MEMBER_COUNT]
        ]

    def _list_packages(self, rpms: list[Path]) -> set[str]:
        """Add `rpms` to the repository, and return their capabilities."""
        describe_all = self.context.services.rpm_parsers.describe_all
        repository = Repository(
            self.repository_dir, cache_dir=self.store.directory / "cache", describe_all=describe_all, grace=60
        )
        with translate_errors(Code.INTERNAL_ERROR):
            packages = describe_all([(rpm, str(rpm.relative_to(self.repository_dir))) for rpm in rpms])
            repository.apply(Change(packages))
        return set(list_capabilities(package.xml[0] for package in packages))


def _format_names(names: Collection[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_MEMBER_COUNT
    return ", ".join(sorted(names)[:MAX_LISTED_MEMBER_COUNT]) + f" and {omitted_count} more" * (
        omitted_count > 0
    )
