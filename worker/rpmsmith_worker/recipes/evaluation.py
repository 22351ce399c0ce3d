"""Parses a request's specs in the environment in which another recipe would build them."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.tasks.origins import INTERACTIVE_CAPACITY
from rpmsmith_worker.builders.base import BuilderRequirements
from rpmsmith_worker.recipes.base import JobRequest, Recipe, RecipeResult
from rpmsmith_worker.recipes.rpmbuild_output import extract_error_lines
from rpmsmith_worker.recipes.spec_query import OUTPUT_DIRECTORY, parse_spec_info, read_query_output
from rpmsmith_worker.recipes.variants import VariantRecipe
from rpmsmith_worker.remote.job import LiveLog
from rpmsmith_worker.remote.ssh import SshConnection


class Evaluation(Recipe):
    results_directory = OUTPUT_DIRECTORY

    def __init__(self, recipe: VariantRecipe) -> None:
        super().__init__(recipe.context)
        self._recipe = recipe

    def get_requirements(self) -> BuilderRequirements:
        return dataclasses.replace(self._recipe.get_requirements(), extra_capacity=INTERACTIVE_CAPACITY)

    def check_builder(self, connection: SshConnection) -> None:
        self._recipe.check_builder(connection)

    def get_upload_archive(self) -> Path:
        return self._recipe.get_upload_archive()

    def create_job_files(self) -> dict[str, str]:
        return {
            **self._recipe.create_job_files(),
            **self._recipe.create_query_files("describe_spec"),
            "job/main": ". job/variants.sh query\n",
        }

    def describe_command(self) -> str:
        return f"rpmspec for {len(self._recipe.variants)} specs"

    def process_output(self, data: bytes) -> JobRequest:
        return self._recipe.process_output(data)

    def serve_requests(
        self, connection: SshConnection, poll: Callable[[], None], requests: JobRequest
    ) -> None:
        self._recipe.serve_requests(connection, poll, requests)

    def collect_results(
        self, download_dir: Path, staging_dir: Path, status: int, live_log: LiveLog
    ) -> RecipeResult:
        if status:
            text = "".join(f"\n    {line}" for line in extract_error_lines(live_log.path, live_log.start))
            message = f"The root of {self.task.chroot} cannot be entered (see `rpmsmith doctor`):{text}"
            return RecipeResult(Reason(Code.BUILD_ROOT_FAILED, message))
        specs = [parse_spec_info(read_query_output(download_dir / name)) for name in self._recipe.variants]
        self.mark_success(staging_dir)
        return RecipeResult(record={"specs": specs})
