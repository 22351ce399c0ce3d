"""A recipe defines what runs on the builder, and interprets its results."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cache
from importlib.resources import files
from pathlib import Path

from rpmsmith_backend.layout import SUCCESS_FILE
from rpmsmith_backend.responses import VariantSummary
from rpmsmith_backend.states import Reason
from rpmsmith_backend.store.task_record import TaskRecord
from rpmsmith_worker.builders.base import BuilderRequirements
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.remote.job import LiveLog
from rpmsmith_worker.remote.ssh import SshConnection


class JobRequest(Flag):
    """What a running job may be waiting for."""

    NONE = 0
    VARIANTS = auto()  # the download of ended variants, and the names of the next
    ROOT = auto()
    ANY = VARIANTS | ROOT


@dataclass
class RecipeResult:
    reason: Reason | None = None
    summary: list[VariantSummary] = field(default_factory=list)
    record: TaskRecord = field(default_factory=TaskRecord)  # merged into the task's


@cache
def read_script(name: str) -> str:
    return files("rpmsmith_worker.recipes").joinpath(name).read_text()


class Recipe(ABC):
    extra_timeout = 0  # seconds that the job may take beyond the task's timeout
    uses_project_repositories = False  # whether they must exist, even empty, before the build starts
    results_directory = "results"  # the directory on the builder that is downloaded
    summary: list[VariantSummary]  # the current one, which is stored while the build runs

    def __init__(self, context: TaskContext) -> None:
        self.context, self.installation, self.task, self.log = (
            context,
            context.services.installation,
            context.task,
            context.log,
        )
        self.summary = self.task.summary

    def create_initial_summary(self) -> list[VariantSummary]:
        return []

    def prepare_attempt(self) -> bool:
        """Return whether `collect_results` has all that it needs, without a builder."""
        return False

    def get_requirements(self) -> BuilderRequirements:
        """Called before each allocation. Raise TaskEnded if the request cannot be satisfied."""
        task = self.task
        return BuilderRequirements(task.chroot, task.arch, tuple(task.tags), task.owner, task.sandbox)

    @abstractmethod
    def check_builder(self, connection: SshConnection) -> None:
        """Raise BuilderLost if the builder is unusable."""

    def grant_user_access(self, connect_as_root: Callable[[], SshConnection], address: str) -> None:  # noqa: B027
        """Give the task's owner SSH access to the builder, if the task requests it."""

    def get_upload_archive(self) -> Path | None:
        """Return the archive that the job finds unpacked in the directory `in`, if it needs one."""
        return None

    @abstractmethod
    def create_job_files(self) -> dict[str, str]:
        """Return the job's files, of which `job/main` is run by bash."""

    @abstractmethod
    def describe_command(self) -> str:
        """Return the command that backend.log shows."""

    def process_output(self, data: bytes) -> JobRequest:
        """Process a chunk of the live log, and return the requests that it announces."""
        return JobRequest.NONE

    def refresh_summary(self) -> None:  # noqa: B027
        """Add to `summary` what the live log does not tell."""

    def serve_requests(  # noqa: B027
        self, connection: SshConnection, poll: Callable[[], None], requests: JobRequest
    ) -> None:
        """Respond to what the running job waits for. Call `poll` often during long work."""

    @abstractmethod
    def collect_results(
        self, download_dir: Path, staging_dir: Path, status: int, live_log: LiveLog
    ) -> RecipeResult:
        """Move the results to `staging_dir`. The RPMs directly in it will be signed and published."""

    def mark_success(self, staging_dir: Path) -> None:
        (staging_dir / SUCCESS_FILE).write_text("done")
