"""copr-rpmbuild, which fetches its task from the frontend and runs mock."""

import os
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, cast

from pydantic import BaseModel, Field, ValidationError

from rpmsmith_backend.layout import RESULTS_JSON, SUCCESS_FILE
from rpmsmith_backend.names import SOURCE_BUILDS
from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.store.task_record import SourcePackage, TaskRecord
from rpmsmith_backend.validation import format_validation_error
from rpmsmith_worker.builders import recipe_checks
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import BuilderLost
from rpmsmith_worker.origins.copr import CoprRecord, get_task_path
from rpmsmith_worker.recipes.base import Recipe, RecipeResult, read_script
from rpmsmith_worker.recipes.rpmbuild_output import extract_error_lines
from rpmsmith_worker.remote.job import LiveLog
from rpmsmith_worker.remote.ssh import SshConnection

SETUP_TIMEOUT = 3600  # the builder's own timeout covers only mock
FIRST_EXPIRY, LONGEST = 3600, 3 * 86_400  # seconds, for a builder with user SSH
MAX_RESULTS_JSON = 2**20
LOG_FAILED = 75  # copr.sh's exit status for an error of the builder
TIMEOUT_MARKER, TIMEOUT_SEARCH_SIZE = b" !! Copr timeout => ", 2**18

Word = Annotated[str, Field(pattern=r"^[!-~]+$", max_length=100)]


class SourceResults(BaseModel):
    """Validated here, since the frontend responds with 500 to unexpected values."""

    name: Word
    epoch: int | None = None
    version: Word
    release: Word
    architecture_specific_tags: dict[str, dict[str, list[str]]] = {}


class CoprRpmbuild(Recipe):
    def __init__(self, context: TaskContext) -> None:
        super().__init__(context)
        self.record, self.is_source = (
            CoprRecord.model_validate(self.task.record),
            self.task.chroot == SOURCE_BUILDS,
        )
        self.uses_project_repositories = not self.is_source
        self.results_directory = "results" if self.task.user_ssh else "/var/lib/copr-rpmbuild/results"
        # copr.sh enforces the expiry, but the user is root on the builder and can stop that script.
        self.extra_timeout = LONGEST + 60 - self.task.timeout if self.task.user_ssh else SETUP_TIMEOUT

    def check_builder(self, connection: SshConnection) -> None:
        version = recipe_checks.read_copr_version(connection)
        self.log.info(f"Installed copr-rpmbuild version: {version[:100]}")
        recipe_checks.check_copr_version(version)
        command = recipe_checks.format_ready_command(self.task.chroot)
        self.log.info(f"Running remote command: {command}")
        self.log.info(connection.run(command, timeout=recipe_checks.READY_TIMEOUT).strip()[-500:])

    def grant_user_access(self, connect_as_root: Callable[[], SshConnection], address: str) -> None:
        if not self.record.ssh_public_keys:
            return
        expiry = int(time.time()) + FIRST_EXPIRY
        command = (
            f"echo {expiry} >/run/copr-builder-expiration && mkdir -p ~/.ssh && cat >>~/.ssh/authorized_keys"
        )
        with connect_as_root() as root:
            root.run(command, [f"\n{self.record.ssh_public_keys}\n".encode()])
        self.log.info(f"The owner of this build can connect using: ssh root@{address}")
        self.log.info(
            f"Unless prolonged there, the builder expires at {time.ctime(expiry)} {time.strftime('%Z')}"
        )

    def create_job_files(self) -> dict[str, str]:
        settings = f"USER_SSH={'yes' * self.task.user_ssh} {FIRST_EXPIRY=} {LONGEST=} {LOG_FAILED=}"
        return {
            "job/main": f"{settings} exec bash job/copr.sh {shlex.join(self._list_arguments())}\n",
            "job/copr.sh": read_script("copr.sh"),
            # In a session of its own, it lasts long enough to kill a build that ignores SIGINT.
            "job/stop": "setsid -fw copr-rpmbuild-cancel </dev/null &>/dev/null\n",
        }

    def describe_command(self) -> str:
        return shlex.join(["copr-rpmbuild", *self._list_arguments()])

    def collect_results(
        self, download_dir: Path, staging_dir: Path, status: int, live_log: LiveLog
    ) -> RecipeResult:
        if status == LOG_FAILED:
            raise BuilderLost("copr-rpmbuild-log failed")
        for unsigned in list(download_dir.glob("**/*.rpm" if self.task.user_ssh else "*/**/*.rpm")):
            if unsigned.is_file():
                unsigned.unlink()
        for path in download_dir.iterdir():
            path.rename(staging_dir / path.name)
        if not (staging_dir / SUCCESS_FILE).is_file():
            text = "".join(f"\n    {line}" for line in extract_error_lines(live_log.path, live_log.start))
            if _has_timed_out(live_log):
                stopped = f"The build was stopped at its timeout of {self.task.timeout} seconds"
                return RecipeResult(Reason(Code.TIMEOUT, stopped + text))
            return RecipeResult(Reason(Code.BUILD_FAILED, f"No success file => build failure{text}"))
        return self._collect_source_results(staging_dir) if self.is_source else RecipeResult()

    def _collect_source_results(self, staging_dir: Path) -> RecipeResult:
        srpms = sorted(path.name for path in staging_dir.glob("*.src.rpm") if path.is_file())
        if not srpms:
            return RecipeResult(Reason(Code.NO_PACKAGES, "The source build wrote no source RPM"))
        try:
            with (staging_dir / RESULTS_JSON).open("rb") as file:
                source = SourceResults.model_validate_json(file.read(MAX_RESULTS_JSON))
        except (OSError, ValidationError) as error:
            error_text = error.strerror if isinstance(error, OSError) else format_validation_error(error)
            return RecipeResult(
                Reason(Code.BAD_PACKAGE, f"The source build's results.json is unusable: {error_text}")
            )
        for distribution in self.record.distributions_in_build + self.record.distributions_in_project:
            source.architecture_specific_tags.setdefault(distribution, {})
        self.log.info(f"SRPM URL: {self.installation.get_url(self.context.result_dir / srpms[0])}")
        record = TaskRecord(source=cast(SourcePackage, source.model_dump()), srpm=srpms[0])
        return RecipeResult(record=record)

    def _list_arguments(self) -> list[str]:
        assert self.installation.config.copr
        url = f"{self.installation.config.copr.frontend_url.rstrip('/')}/backend/{get_task_path(self.task)}"
        subject = (
            ["--srpm", "--task-url", url]
            if self.is_source
            else ["--task-url", url, "--chroot", self.task.chroot]
        )
        return ["--verbose", "--drop-resultdir", *subject, "--detached"]


def _has_timed_out(live_log: LiveLog) -> bool:
    with live_log.path.open("rb") as log:
        log.seek(max(live_log.start, log.seek(0, os.SEEK_END) - TIMEOUT_SEARCH_SIZE))
        return TIMEOUT_MARKER in log.read()
