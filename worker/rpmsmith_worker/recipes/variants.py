"""The base of the recipes that build uploaded specs: parallel variants that succeed or fail together."""

import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from sqlalchemy.orm import Session

from rpmsmith_backend.builds.submission import get_build, load_request
from rpmsmith_backend.request import Variant
from rpmsmith_backend.responses import VariantSummary
from rpmsmith_backend.states import UNFINISHED, Code, Origin, Reason, State
from rpmsmith_backend.store import uploads
from rpmsmith_backend.store.permissions import LOCAL
from rpmsmith_backend.store.tables import Task
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import TaskEnded
from rpmsmith_worker.recipes import diagnosis
from rpmsmith_worker.recipes.autorelease import create_autorelease_options
from rpmsmith_worker.recipes.base import JobRequest, Recipe, RecipeResult, read_script
from rpmsmith_worker.recipes.chain import Chain
from rpmsmith_worker.recipes.dispatcher import Dispatcher
from rpmsmith_worker.recipes.live_variant_logs import LiveVariantLogs
from rpmsmith_worker.recipes.parallel_variants import ParallelVariants
from rpmsmith_worker.recipes.reuse import read_reused_summary, restore_variants
from rpmsmith_worker.recipes.rpm_launcher import render_launcher_files
from rpmsmith_worker.recipes.rpmbuild_output import extract_error_lines, read_output
from rpmsmith_worker.recipes.variant_results import (
    SOURCE_RPM_SUFFIXES,
    VariantResult,
    check_packages,
    classify_failure,
    combine_reasons,
    create_summary,
    has_succeeded,
    list_binary_rpms,
)
from rpmsmith_worker.recipes.variant_store import VariantStore
from rpmsmith_worker.remote.job import LiveLog
from rpmsmith_worker.remote.ssh import SshConnection

PROGRESS = re.compile(rb"^==> variant ([\w.+-]+): (running|succeeded|failed|pending)$", re.MULTILINE)
QUEUE_EVENT = re.compile(rb"^==> (waiting for variants|variant [\w.+-]+: (?!running))", re.MULTILINE)
QUERY_TEMPLATE = """\
. "$SCRIPTS/spec.sh" {file} {sources}
run_rpm() (. "$SCRIPTS/run_rpm.sh" "$sources" "$1" {options} "${{@:2}}")
"""
DIRECTORY_OPTIONS = '--define "_topdir $TOP" --define "_tmppath $TOP/tmp" --define "_sourcedir $sources"'


def quote_upload_path(path: str) -> str:
    """Return a path of the upload as a shell word."""
    return f'"$IN"/{shlex.quote(path)}'


class VariantRecipe(Recipe):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.request = context.services.database.read_with_retry(
            lambda session: load_request(get_build(session, self.task.build_id, LOCAL))
        )
        self.variants = {
            str(each.name): replace(each, sources=each.chroot_sources.get(self.task.chroot, each.sources))
            for each in self.request.variants
        }
        self.store = VariantStore(context, self.variants)
        self.dispatcher: Dispatcher | None = None
        if len(self.variants) > 1 and self.task.origin != Origin.EVALUATION:
            dispatcher_type = Chain if self.request.chain else ParallelVariants
            self.dispatcher = dispatcher_type(context, self.variants, self.store, self._evaluate_directory)
        self.chain = self.dispatcher if isinstance(self.dispatcher, Chain) else None
        self._unfinished_line = b""
        self._evaluated_names = set[str]()

    @cached_property
    def _live_logs(self) -> LiveVariantLogs:
        """A part writes them for the task that has started it."""
        task_id, layout = self.task.record.get("parent_task_id", self.task.id), self.installation.layout

        def find_result_dir(session: Session) -> Path:
            task = session.get(Task, task_id) or self.task
            return self.context.result_dir if task.is_internal else layout.get_result_dir(task)

        return LiveVariantLogs(self.context.services.database.read_with_retry(find_result_dir), self.variants)

    def prepare_attempt(self) -> bool:
        restore_variants(self.context, self.store)
        self._evaluated_names.clear()
        if self.dispatcher:
            self.dispatcher.start_attempt()
        if names := self.store.list_names():
            self.log.info(f"{len(names)} of {len(self.variants)} variants have been built before")
        return len(names) == len(self.variants)

    def create_initial_summary(self) -> list[VariantSummary]:
        states = dict.fromkeys(self.variants, State.RUNNING if len(self.variants) == 1 else State.PENDING)
        states |= dict.fromkeys(self.store.list_names(), State.SUCCEEDED)
        return [create_summary(self.variants[name], state) for name, state in states.items()]

    @abstractmethod
    def create_variant_script(self, variant: Variant) -> str:
        """Return a bash script that works in $TOP, reads $IN, and moves the RPMs and logs to $OUT."""

    @abstractmethod
    def create_query_script(self, function: str) -> str:
        """Return a bash script that runs `job/in-root/query.sh FUNCTION` in a root, with $TOP and $IN."""

    @abstractmethod
    def get_rpm_options(self, variant: Variant) -> list[str]:
        """Return the options of rpmbuild and rpmspec as shell words."""

    def create_query_files(self, function: str) -> dict[str, str]:
        """Return the files with which variants.sh runs query.sh's `function` for each variant."""
        scripts = {
            f"job/in-root/queries/{name}": QUERY_TEMPLATE.format(
                file=quote_upload_path(variant.file),
                sources=quote_upload_path(variant.sources) if variant.sources else "''",
                options=" ".join(self.get_rpm_options(variant)),
            )
            for name, variant in self.variants.items()
        }
        return scripts | {
            "job/query": self.create_query_script(function),
            **{f"job/in-root/{name}": read_script(name) for name in ("spec.sh", "query.sh")},
        }

    @abstractmethod
    def create_shell_script(self, variant: Variant) -> str:
        """Return a bash script that runs build_directory.sh for the command $1, in the variant's root."""

    def create_shell_files(self) -> dict[str, str]:
        return {
            "job/shell.sh": read_script("shell.sh"),
            "job/in-root/build_directory.sh": read_script("build_directory.sh"),
            **{f"job/shells/{name}": self.create_shell_script(each) for name, each in self.variants.items()},
        }

    def get_upload_archive(self) -> Path:
        archive = uploads.get_archive_path(self.installation, self.request.upload)
        if not archive.exists():
            raise TaskEnded(Code.INTERNAL_ERROR, "The uploaded sources are not on this host (see shared_dir)")
        return archive

    def create_job_files(self) -> dict[str, str]:
        limit = self.installation.config.limits.log_size // len(self.variants)
        arguments = (
            "chain" if self.chain else "queue" if self.dispatcher else shlex.join(["build", *self.variants])
        )
        return {
            **(self.create_query_files("list_capabilities") if self.chain else {}),
            "job/main": f"export LOG_LIMIT={limit}\n. job/variants.sh {arguments}\n",
            "job/variants.sh": read_script("variants.sh"),
            **render_launcher_files(self.request),
            **(self.create_shell_files() if "keep_time" in self.task.record else {}),
            **{
                f"job/variants/{name}": self.create_variant_script(each)
                for name, each in self.variants.items()
            },
        }

    def get_variant_options(self, variant: Variant) -> list[str]:
        """Return the variant's macros and conditionals as shell words for rpmbuild or mock."""
        defines = {**self.request.defines, **variant.defines}
        return [
            *create_autorelease_options(self.task.release_build_id, self.task.build.submitted_at),
            *(f"--define {shlex.quote(f'{name} {value}')}" for name, value in defines.items()),
            *(f"--with {name}" for name in self.request.with_options),
            *(f"--without {name}" for name in self.request.without_options),
        ]

    def get_path_options(self, variant: Variant) -> list[str]:
        """Return the macros that name directories of $TOP and $IN, as shell words."""
        macros = [
            f"--define {tree.macro}\\ {quote_upload_path(tree.path)}" for tree in variant.inputs if tree.macro
        ]
        return [DIRECTORY_OPTIONS, *macros]

    def get_mounts(self) -> dict[str, str]:
        trees = (tree for variant in self.variants.values() for tree in variant.inputs)
        return {str(PurePosixPath(tree.at)): f"in/{tree.path}" for tree in trees if tree.at}

    def process_output(self, data: bytes) -> JobRequest:
        if len(self.variants) > 1:
            self._live_logs.process_output(data)
            lines, _, rest = (self._unfinished_line + data).rpartition(b"\n")
            self._unfinished_line = rest[-200:]
            if states := {name.decode(): State(state.decode()) for name, state in PROGRESS.findall(lines)}:
                self.summary = [
                    {**old, "state": states.get(old["name"], old["state"])} for old in self.summary
                ]
            if QUEUE_EVENT.search(lines):
                return JobRequest.VARIANTS
        return JobRequest.NONE

    def refresh_summary(self) -> None:
        if self.dispatcher and not self.task.is_internal:
            stored_names = set(self.store.list_names())
            self.summary = [
                self._refresh_variant(each, each["name"] in stored_names) for each in self.summary
            ]

    def _refresh_variant(self, summary: VariantSummary, is_stored: bool) -> VariantSummary:
        """A part's variants are not in the live log. A chain's stored member may be started again."""
        name, state = summary["name"], summary["state"]
        if self.chain and state in UNFINISHED:
            self._evaluated_names.discard(name)
        elif is_stored and name not in self._evaluated_names:
            self._evaluated_names.add(name)
            return self._add_reason(*self._evaluate_directory(name, self.store.variants_dir / name))
        elif state == State.PENDING and self._live_logs.has_log(name):
            return {**summary, "state": State.RUNNING}
        return summary

    def _add_reason(self, summary: VariantSummary, reason: Reason | None) -> VariantSummary:
        """A single variant's reason is its task's."""
        if not reason or len(self.variants) == 1:
            return summary
        return {**summary, "reason": TaskEnded(reason.code, reason.message).reason.message}

    def serve_requests(
        self, connection: SshConnection, poll: Callable[[], None], requests: JobRequest
    ) -> None:
        if self.dispatcher and (JobRequest.VARIANTS in requests or not self.dispatcher.is_loaded):
            self.dispatcher.advance(connection, poll, lambda: self.share_chain_repository(connection))
            # The live log shows neither a part's variants, nor those that an earlier slot has seen end.
            self.summary = [
                {**each, "state": State.SUCCEEDED}
                if each["state"] in UNFINISHED and has_succeeded(self.store.variants_dir / each["name"])
                else each
                for each in self.summary
            ]

    def share_chain_repository(self, connection: SshConnection) -> None:
        """Called before a member starts, whose root has to see those that are done."""

    def collect_results(
        self, download_dir: Path, staging_dir: Path, status: int, live_log: LiveLog
    ) -> RecipeResult:
        is_single_variant = len(self.variants) == 1
        result, variants_by_rpm = RecipeResult(), dict[str, str]()
        reasons: list[Reason] = []
        if self.task.is_internal:  # a part has added its variants to the store
            self.mark_success(staging_dir)
            return result
        for name in self.variants if self.dispatcher and status else ():  # for `retry --failed`
            if (directory := download_dir / "variants" / name).is_dir() and (directory / "status").is_file():
                self.store.add_variant(name, directory)
        self.store.link_variants(download_dir / "variants")
        results: dict[str, VariantResult] = {}
        for name in self.variants:
            directory = download_dir / "variants" / name
            results[name] = self._evaluate_directory(name, directory, live_log)
        notes = self.chain.explain_unbuilt_members(results) if self.chain else []
        for name, (summary, reason) in results.items():
            directory = download_dir / "variants" / name
            for rpm in summary["rpms"] if not reason else ():
                first = variants_by_rpm.setdefault(rpm, name)
                if first == name:
                    (directory / rpm).rename(staging_dir / rpm)
                elif not rpm.endswith(SOURCE_RPM_SUFFIXES):
                    reason = Reason(Code.DUPLICATE_PACKAGE, f"Variants {first} and {name} both wrote {rpm}")
                    summary["state"] = State.FAILED
            self._move_logs_and_specs(
                directory, staging_dir if is_single_variant else staging_dir / "variants" / name
            )
            result.summary.append(self._add_reason(summary, reason))
            reasons += [reason] if reason else []
        result.reason = combine_reasons(reasons, result.summary, notes)
        if not result.reason:
            self.mark_success(staging_dir)
        return result

    def find_output(self, directory: Path) -> Path | None:
        """Return the file that has a variant's rpmbuild output, unless the live log has it."""
        variant_log = directory / "build.log"
        return variant_log if len(self.variants) > 1 and variant_log.is_file() else None

    def is_package(self, name: str, path: PurePosixPath) -> bool:
        """Whether a file that rpmbuild reports as written is one of the variant's packages."""
        return True

    def describe_variant(self, name: str) -> str:
        return "The build" if len(self.variants) == 1 else f"{'Member' if self.chain else 'Variant'} {name}"

    def evaluate_variant(
        self, name: str, directory: Path, log: Path, start: int
    ) -> tuple[VariantSummary, Reason | None]:
        output = read_output(log, start)
        summary = create_summary(self.variants[name], State.SUCCEEDED)
        summary["phases"], summary["warnings"] = output.phases, output.warnings
        subject = self.describe_variant(name)
        if has_succeeded(directory):
            paths = map(PurePosixPath, output.packaged)
            summary["rpms"] = sorted({path.name for path in paths if self.is_package(name, path)})
            if all(rpm.endswith(SOURCE_RPM_SUFFIXES) for rpm in summary["rpms"]):
                summary["rpms"] = sorted(summary["rpms"] + list_binary_rpms(directory))
            reason = check_packages(subject, summary["rpms"], directory)
            if output.packaging_cut:
                message = f"{subject} has a log that was cut within the list of its RPMs (limits.log_size)"
                reason = Reason(Code.RESULTS_TOO_LARGE, message)
        else:
            summary["failed_in"] = phase = output.phases[-1] if output.phases else "parse"
            lines = extract_error_lines(log, start)
            summary["explanation"] = diagnosis.remove_symptoms(lines)
            reason = classify_failure(subject, phase, summary["explanation"])
            reason = diagnosis.add_cause(reason, lines, directory, has_network=self.request.network)
        if reason:
            summary["state"] = reason.code.state
        return summary, reason

    def _evaluate_directory(
        self, name: str, directory: Path, live_log: LiveLog | None = None
    ) -> VariantResult:
        if summary := read_reused_summary(directory):
            return summary, None
        if (log := self.find_output(directory)) or not live_log:
            return self.evaluate_variant(name, directory, log or Path(os.devnull), 0)
        return self.evaluate_variant(name, directory, live_log.path, live_log.start)

    def _move_logs_and_specs(self, directory: Path, target: Path) -> None:
        for path in sorted(directory.iterdir()) if directory.is_dir() else ():
            if path.suffix in (".spec", ".log") and path.is_file():
                target.mkdir(parents=True, exist_ok=True)
                path.rename(target / path.name)
