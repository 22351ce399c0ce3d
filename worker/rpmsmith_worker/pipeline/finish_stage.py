"""The last stage: the result directory is made to match the stored result, and then the task ends."""

import json
import shutil
import time
from collections.abc import Callable

from tenacity import RetryCallState, Retrying, retry_if_not_exception_type, wait_exponential

from rpmsmith_backend.layout import BUILDER_LOG, SUMMARY_JSON
from rpmsmith_backend.states import UNFINISHED, Code, Reason, Stage, State
from rpmsmith_osutil.files import ensure_text
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import ClaimLost, TaskEnded
from rpmsmith_worker.origins.base import TaskOrigin
from rpmsmith_worker.pipeline import result_files
from rpmsmith_worker.pipeline.builder_release import release_builder
from rpmsmith_worker.pipeline.builder_retention import try_keep_builder
from rpmsmith_worker.pipeline.publish_stages import PublishStages
from rpmsmith_worker.recipes.reuse import delete_reused_variants, retain_variants
from rpmsmith_worker.results import task_log

MAX_RETRY_DELAY = 60
SUCCESS_ATTEMPT_COUNT = 3  # failed attempts to store a success, after which the task fails instead


class FinishStage:
    def __init__(self, context: TaskContext, origin: TaskOrigin) -> None:
        self.context, self.claim, self.origin = context, context.claim, origin

    def finish_task(self) -> None:
        context = self.context
        if not try_keep_builder(context):
            release_builder(context)
        self._wait_until_unlistable()
        if not context.task.reason:
            self._move_results()
        if self.origin.is_prepared and not context.has_symlink:
            self._clean_up_files()
            self._run_optional_step(self._write_summary)
            self._run_optional_step(self._close_logs)
        elif context.task.reason:
            context.log.error(context.task.reason.message)
        self.claim.finish()

    def abort_task(self, reason: Reason) -> None:
        """End a task whose own steps crash, by running none of them except the removal of its packages.

        A task that had only optional steps left keeps its result.
        """
        context = self.context
        self._wait_until_unlistable()
        for attempt in self._retry_forever("end the task"):
            with attempt:
                is_complete = context.task.stage is Stage.FINISH and result_files.has_all_results(context)
                may_succeed = is_complete and attempt.retry_state.attempt_number <= SUCCESS_ATTEMPT_COUNT
                if not context.task.reason and not may_succeed:
                    self.claim.fail(reason)
                if self.origin.is_prepared and not context.has_symlink:
                    self._run_optional_step(lambda: result_files.delete_temporary_files(context))
                    if context.task.reason:
                        self._run_optional_step(lambda: task_log.reopen_log(context.log.path))
                        self._remove_packages()
                if context.task.reason:
                    context.log.error(f"Build aborted: {context.task.reason.message}")
                self.claim.finish()

    def _wait_until_unlistable(self) -> None:
        """Wait while a symbolic link leads to packages that may be listed, since no write follows a link."""
        if self.context.task.is_committed:
            self._retry_forever("end the task")(self.context.reject_symlinks)

    def _move_results(self) -> None:
        """Fail the task unless all its results are in the result directory afterwards."""
        try:
            self.context.reject_symlinks()
            result_files.move_results(self.context, include_packages=True)
            if not result_files.has_all_results(self.context):
                raise TaskEnded(Code.PUBLISH_FAILED, "The results were deleted before they were stored")
        except Exception as error:
            self.claim.fail(self.context.convert_to_reason(error))

    def _clean_up_files(self) -> None:
        context = self.context
        if context.task.reason:
            for attempt in self._retry_forever("remove the packages"):
                with attempt:
                    self._remove_packages()
            self._run_optional_step(lambda: result_files.move_results(context, include_packages=False))
            self._run_optional_step(lambda: retain_variants(context))
        elif context.task.is_committed:
            repository, directory_name = context.open_repository(context.project), context.task.directory_name
            self._run_optional_step(lambda: repository.delete_redundant_rpms(directory_name))
        if not context.task.reason:
            self._run_optional_step(lambda: delete_reused_variants(context))
        for directory in filter(None, (context.staging_dir, context.own_staging_dir)):
            shutil.rmtree(directory, ignore_errors=True)
        self._run_optional_step(lambda: result_files.delete_live_logs(context))
        self._run_optional_step(lambda: result_files.delete_temporary_files(context))

    def _remove_packages(self) -> None:
        """A failed task cannot end while one of its RPMs is listed."""
        if self.context.task.is_committed:
            PublishStages(self.context, self.origin).unlist_packages()
        self._run_optional_step(lambda: result_files.delete_packages(self.context))

    def _write_summary(self) -> None:
        task = self.context.task
        if task.reason and any(variant["state"] in UNFINISHED for variant in task.summary):
            state = task.reason.code.state
            self.claim.set_summary(
                [{**each, "state": state} if each["state"] in UNFINISHED else each for each in task.summary]
            )
        if task.summary:
            text = json.dumps({"variants": self.context.task.summary}, indent=4)
            ensure_text(self.context.result_dir / SUMMARY_JSON, text)

    def _close_logs(self) -> None:
        task, result_dir, log = self.context.task, self.context.result_dir, self.context.log
        state = task.reason.code.state if task.reason else State.SUCCEEDED
        if task.reason:
            message = task.reason.message
            log.error(message if task.reason.code is Code.CANCELED else f"Build {state}: {message}")
        has_failed = state in (State.FAILED, State.CANCELED)
        log.info(
            f"Finished build: id={task.build_id} failed={has_failed} timeout={task.timeout} "
            f"destdir={result_dir.parents[1]} chroot={task.chroot} "
        )
        log.info(f"Worker {state} build, took {time.time() - (task.started_at or 0)}")
        self.context.log_bus_event("build.end")
        for path in (result_dir / BUILDER_LOG, *result_dir.glob("*/fedora-review.log"), log.path):
            if path.is_file():
                log.info(f"Compressing {path} by gzip")
                task_log.compress_log(path)

    def _run_optional_step(self, step: Callable[[], None]) -> None:
        """Log an error of `step`, which does not change the task's result."""
        try:
            step()
        except ClaimLost:
            raise
        except Exception as error:
            traceback = None if isinstance(error, OSError) else error
            self.context.log.error(f"Cannot complete the result directory: {error}", traceback)

    def _retry_forever(self, goal: str) -> Retrying:
        def log_failure(state: RetryCallState) -> None:
            error = state.outcome.exception() if state.outcome else None
            self.context.log.error(
                f"Cannot {goal}, and will retry: {error}", error if state.attempt_number == 1 else None
            )

        wait = wait_exponential(max=MAX_RETRY_DELAY)
        return Retrying(retry=retry_if_not_exception_type(ClaimLost), wait=wait, before_sleep=log_failure)
