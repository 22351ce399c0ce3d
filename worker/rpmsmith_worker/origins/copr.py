"""Tasks of a Copr frontend. Their rows are completed from the frontend's record when they start."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, cast

from pydantic import BaseModel, Field, ValidationError
from sqlalchemy.orm import Session

from rpmsmith_backend.copr.frontend import MAX_TRIES, FrontendClient, FrontendError, RequestRejectedError
from rpmsmith_backend.copr.storages import parse_storage
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.layout import PREVIOUS_RUN_DIRECTORY
from rpmsmith_backend.names import SOURCE_BUILDS, Project, format_result_directory_name
from rpmsmith_backend.projects import ownership
from rpmsmith_backend.states import Code
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import Storage, Task
from rpmsmith_backend.store.task_record import TaskRecord
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_backend.tasks.copr_updates import create_update
from rpmsmith_backend.validation import format_validation_error
from rpmsmith_osutil.files import remove_tree
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import TaskEnded, translate_errors
from rpmsmith_worker.origins.base import TaskOrigin


class CoprRecord(BaseModel):
    """The fields of the frontend's record that a backend needs. The builder fetches the others itself."""

    project_owner: str
    project_dirname: str
    submitter: str | None = None
    package_name: str | None = None
    package_version: str | None = None
    appstream: bool = False
    timeout: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    uses_devel_repo: bool = False
    storage: int | None = None
    ssh_public_keys: str | None = None
    distributions_in_project: list[str] = []
    distributions_in_build: list[str] = []


def get_task_path(task: Task) -> str:
    return f"get-srpm-build-task/{task.key}" if task.chroot == SOURCE_BUILDS else f"get-build-task/{task.key}"


def fetch_record(context: TaskContext) -> Any:
    response = _call_frontend(context, lambda frontend: frontend.get(get_task_path(context.task)))
    if response is None:
        raise TaskEnded(Code.UNSUPPORTED, f"The frontend no longer offers the chroot {context.task.chroot}")
    return response


class CoprOrigin(TaskOrigin):
    running_message = "Marking build as running on frontend"

    @property
    def is_prepared(self) -> bool:
        return bool(self.context.task.record)

    def prepare_task(self) -> None:
        """Fetch the task's record, which names its result directory, and get permission to start it."""
        context = self.context
        record, project = _parse_record(fetch_record(context))
        with translate_errors(Code.UNSUPPORTED):
            context.claim.write(partial(_apply_record, record, project))
        context.reject_symlinks()
        update = {
            **create_update(context.services.installation, context.task),
            "result_dir": context.task.directory_name,
        }
        if not _call_frontend(context, lambda frontend: frontend.post("starting_build", update))["can_start"]:
            raise TaskEnded(Code.CANCELED, f"Frontend forbade to start the job {context.task.key}")
        _clear_previous_run(context, project)

        def store_record(_: Session, task: Task) -> None:
            task.record = cast(TaskRecord, record.model_dump())

        context.claim.write(store_record)

    def wait_until_available(self) -> None:
        """copr-rpmbuild fetches the record too, and fails the build if the frontend is unavailable."""
        fetch_record(self.context)

    def update_build(self, task: Task) -> None:
        """The frontend's record has named the version."""


def _parse_record(response: Any) -> tuple[CoprRecord, Project]:
    try:
        record = CoprRecord.model_validate(response)
        parse_storage(record.storage)
        return record, Project.parse(f"{record.project_owner}/{record.project_dirname}")
    except ValidationError as error:
        error_text = format_validation_error(error)
    except BadRequest as error:
        error_text = str(error)
    raise TaskEnded(Code.UNSUPPORTED, f"The frontend's record of the task is unusable: {error_text}")


def _apply_record(record: CoprRecord, project: Project, session: Session, task: Task) -> None:
    storage = parse_storage(record.storage)
    ownership.claim_for_frontend(session, project, storage)
    task.storage = storage or Storage.DISK
    build, limits = task.build, get_installation(session).config.limits
    build.project, task.scope = str(project), str(project.main)
    build.submitter, build.package, build.version = (
        text and escape_control_characters(text)
        for text in (record.submitter, record.package_name, record.package_version)
    )
    if task.chroot != SOURCE_BUILDS:
        task.directory_name = format_result_directory_name(task.build_id, record.package_name or "package")
    task.timeout = limits.timeout if record.timeout is None else record.timeout or limits.max_timeout
    task.devel, task.user_ssh = record.uses_devel_repo, bool(record.ssh_public_keys)


def _clear_previous_run(context: TaskContext, project: Project) -> None:
    """Delete another backend's partial results of the task, except its logs."""
    task = context.task
    result_dir = context.services.installation.layout.get_result_dir(task)
    if not result_dir.exists():
        return
    with translate_errors(Code.PUBLISH_FAILED):
        context.open_repository(project).unlist([task.directory_name])
    backup_dir = result_dir / PREVIOUS_RUN_DIRECTORY
    if backup_dir.is_symlink() or backup_dir.is_file():  # copr-backend keeps any file that a builder creates
        backup_dir.unlink()
    backup_dir.mkdir(exist_ok=True)
    for path in result_dir.iterdir():
        if path.name.endswith((".info", ".log", ".log.gz")) and path.is_file() and not path.is_symlink():
            path.replace(backup_dir / path.name)
        elif path != backup_dir:
            remove_tree(path)


def _call_frontend[T](context: TaskContext, request: Callable[[FrontendClient], T]) -> T:
    """Retry for as long as the frontend is unavailable, but only MAX_TRIES times while it is healthy."""
    if not (config := context.services.installation.config.copr):
        raise TaskEnded(Code.INTERNAL_ERROR, "This worker's configuration has no [copr] table")
    frontend, failure_count, previous_error = FrontendClient(config), 0, ""
    while True:
        try:
            return context.cancellation.run(lambda: request(frontend))
        except RequestRejectedError as error:
            code = Code.CANCELED if error.status == 404 else Code.FRONTEND_FAILED  # 404: it was deleted
            raise TaskEnded(code, str(error)) from None
        except FrontendError as error:
            if str(error) != previous_error:
                context.log.warning(f"Waiting for the frontend: {(previous_error := str(error))}")
            failure_count += context.cancellation.run(frontend.is_healthy)
            if failure_count >= MAX_TRIES:
                raise TaskEnded(Code.FRONTEND_FAILED, str(error)) from None
        context.cancellation.sleep(config.poll_seconds * 2 ** max(0, failure_count - 1))
