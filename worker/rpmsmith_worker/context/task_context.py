"""One task in one slot: its claim, its log and its directories."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from rpmsmith_backend.errors import Conflict, is_disk_full
from rpmsmith_backend.layout import BACKEND_LOG
from rpmsmith_backend.names import Project
from rpmsmith_backend.outages import get_retry_delay
from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.builders.base import Pool
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.claims.task_claim import TaskClaim
from rpmsmith_worker.context.services import WorkerServices
from rpmsmith_worker.errors import TaskEnded, translate_errors
from rpmsmith_worker.results.chroot_repository import ChrootRepository
from rpmsmith_worker.results.task_log import TaskLog


@dataclass
class TaskContext:
    services: WorkerServices
    claim: TaskClaim
    cancellation: CancellationToken

    @property
    def task(self) -> Task:
        """The row as of this slot's last write."""
        return self.claim.row

    @property
    def project(self) -> Project:
        return self.task.build.target

    @property
    def pool(self) -> Pool:
        return self.services.pools[str(self.task.pool)]

    @property
    def result_dir(self) -> Path:
        if self.task.is_internal:
            return self.get_lasting_staging_dir()
        return self.services.installation.layout.get_result_dir(self.task)

    @property
    def log(self) -> TaskLog:
        try:
            path = self._check_result_dir() / BACKEND_LOG
        except Conflict:
            path = Path(os.devnull)
        return TaskLog(path, self.task.key)

    @property
    def own_staging_dir(self) -> Path:
        """Named by the fencing token, so that two holders of a task never write to one directory."""
        return self._staging_root / f"{self.task.id}-{self.task.token}"

    def get_lasting_staging_dir(self, task_id: int | None = None) -> Path:
        """Shared by all holders of a task, and removed once it has ended. No fencing token is 0."""
        return self._staging_root / f"{task_id or self.task.id}-0"

    @property
    def staging_dir(self) -> Path | None:
        """The directory of the downloaded results, until they move into the results tree."""
        return self._staging_root / self.task.staging if self.task.staging else None

    @property
    def _staging_root(self) -> Path:
        installation = self.services.installation
        return installation.get_staging(installation.layout.is_private(self.project))

    @property
    def has_symlink(self) -> bool:
        """Whether `reject_symlinks` raises. Such a task must not touch its result directory."""
        try:
            self.reject_symlinks()
        except TaskEnded:
            return True
        return False

    def reject_symlinks(self) -> None:
        """Raise TaskEnded if a symbolic link leads to the task's result directory or its repositories."""
        with translate_errors(Code.PUBLISH_FAILED):
            self._check_result_dir()
            self.open_repository(self.project)

    def _check_result_dir(self) -> Path:
        layout = self.services.installation.layout
        return self.result_dir if self.task.is_internal else layout.reject_symlinks(self.result_dir)

    def check_storage(self) -> None:
        """Raise TaskEnded if the configuration lacks the project's storage."""
        with translate_errors(Code.UNSUPPORTED):
            self.services.storages[self.task.storage].check_configured()

    def open_repository(self, project: Project, *, appstream: bool = False) -> ChrootRepository:
        return self.services.storages[self.task.storage].open_repository(
            project, self.task.chroot, self.claim.verify, appstream=appstream
        )

    def ensure_repositories(self) -> None:
        """For a builder that installs from the project's own repositories, which a first build lacks."""

        def create_repositories() -> None:
            for project in dict.fromkeys((self.project.main, self.project)):
                for devel in {False, self.task.devel}:
                    self.open_repository(project).create(devel=devel)

        with translate_errors(Code.PUBLISH_FAILED):
            self.cancellation.run(create_repositories)

    def retry_during_outage[T](self, operation: Callable[[], T]) -> T:
        """Repeat `operation` while it raises DependencyUnavailable. A cancel or a lost claim ends that."""
        failure_counter = count(1)
        while True:
            try:
                result = operation()
            except DependencyUnavailable as error:
                outage = escape_control_characters(str(error))
            else:
                if self.task.outage:
                    self.claim.set_outage(None)
                return result
            with self.cancellation.pause_stage_timeout():
                if outage != self.task.outage:
                    self.log.warning(f"Waiting, since {outage}")
                    self.claim.set_outage(outage)
                self.cancellation.sleep(get_retry_delay(next(failure_counter)))

    def convert_to_reason(self, error: Exception) -> Reason:
        """Return the reason that `error` ends the task with. An unexpected error's traceback is logged."""
        if isinstance(error, TaskEnded):
            return error.reason
        if is_disk_full(error):
            return Reason(Code.DISK_FULL, "Disk full: there is no space left for the results")
        self.log.error("Backend process error", error)
        return TaskEnded(Code.INTERNAL_ERROR, f"{type(error).__name__}: {error}").reason

    def log_bus_event(self, event: str) -> None:
        bus, layout = self.services.installation.config.bus, self.services.installation.layout
        if self.task.is_internal:
            return
        if bus.brokers and (bus.private_projects or not layout.is_private(self.project)):
            for broker in bus.brokers:
                self.log.info(f"Sending {broker.protocol} bus message in {event}")
        elif bus.brokers:
            self.log.info(f"Recording fedora-messaging bus message in {event} (the project is private)")
        else:
            self.log.info(f"Recording fedora-messaging bus message in {event} (no broker is configured)")
