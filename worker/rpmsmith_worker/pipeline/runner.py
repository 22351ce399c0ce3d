"""Runs a task's stages in the order of the stage table. Any slot can resume a task from its stored stage.

A stage's handler returns the change that records its results. Only this module enters a stage.
"""

from collections.abc import Callable
from contextlib import closing

from rpmsmith_backend.states import CANCELED, Origin, Stage, State
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.tasks.stages import STAGES, get_next_stage
from rpmsmith_worker.claims.claim import Change
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import BuilderLost, ClaimLost, TaskEnded
from rpmsmith_worker.origins.base import TaskOrigin
from rpmsmith_worker.origins.copr import CoprOrigin
from rpmsmith_worker.origins.native import NativeOrigin
from rpmsmith_worker.pipeline.build_stages import BuildStages
from rpmsmith_worker.pipeline.builder_release import release_builder_concurrently
from rpmsmith_worker.pipeline.builder_retention import is_keep_requested
from rpmsmith_worker.pipeline.finish_stage import FinishStage
from rpmsmith_worker.pipeline.publish_stages import PublishStages, start_key_preparation
from rpmsmith_worker.pipeline.rpm_inspection import RpmInspection
from rpmsmith_worker.pipeline.storage_wait import run_with_storage_retry
from rpmsmith_worker.results import task_log

type Handlers = dict[Stage, Callable[[], Change[Task] | None]]

ORIGINS: dict[str, type[TaskOrigin]] = {
    Origin.NATIVE: NativeOrigin,
    Origin.COPR: CoprOrigin,
    Origin.EVALUATION: NativeOrigin,
    Origin.PART: NativeOrigin,
}


class Pipeline:
    def __init__(self, context: TaskContext) -> None:
        self.context, self.claim = context, context.claim
        self.origin = ORIGINS[context.task.origin](context)
        self.finish_stage = FinishStage(context, self.origin)

    def run(self) -> None:
        try:
            if self.context.task.stage is not Stage.FINISH and not self.origin.is_prepared:
                self.context.retry_during_outage(self.origin.prepare_task)
            if self.origin.is_prepared:
                run_with_storage_retry(self.context, self._run_stages)
        except ClaimLost:
            raise
        except Exception as error:
            if self.context.task.stage is not Stage.FINISH:
                self.claim.fail(self.context.convert_to_reason(error))
        self.finish_stage.finish_task()

    def _run_stages(self) -> None:
        context = self.context
        context.reject_symlinks()
        task_log.reopen_log(context.log.path)
        if context.task.attempt or context.task.state is State.RUNNING:
            context.log.info(f"Resuming the build in stage {context.task.stage}")
        else:
            context.log.info("Marking build as starting")
        if context.task.cancel_requested:
            raise TaskEnded(CANCELED.code, CANCELED.message)
        context.services.rpm_parsers.start_parsers()
        inspection = RpmInspection(context.services.rpm_parsers)
        if STAGES[context.task.stage].needs_builder:
            context.check_storage()
            start_key_preparation(context)
            with closing(BuildStages(context, self.origin, inspection)) as build:
                handlers: Handlers = {
                    Stage.ALLOCATE: build.allocate_builder,
                    Stage.BUILD: build.follow_build,
                    Stage.DOWNLOAD: build.download_results,
                }
                while context.task.stage in handlers:
                    try:
                        self._run_stage(handlers)
                    except BuilderLost as error:
                        self.claim.enter_stage(Stage.ALLOCATE, build.handle_builder_loss(error))
        publish = PublishStages(context, self.origin, inspection)
        handlers = {
            Stage.CHECK: publish.check_packages,
            Stage.SIGN: publish.sign_packages,
            Stage.CREATEREPO: publish.publish_packages,
        }
        if is_keep_requested(context) and context.task.stage is Stage.CHECK:  # a package can still fail
            self._run_stage(handlers)
        if context.task.stage is not Stage.FINISH:
            with release_builder_concurrently(context):
                while context.task.stage in handlers:
                    self._run_stage(handlers)

    def _run_stage(self, handlers: Handlers) -> None:
        change = self.context.retry_during_outage(handlers[self.context.task.stage])
        self.claim.enter_stage(get_next_stage(self.context.task), change)
