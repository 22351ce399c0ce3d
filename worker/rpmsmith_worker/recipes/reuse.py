"""`retry --failed`: a task starts with the variants that an earlier one has built."""

import json
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sqlalchemy import select

from rpmsmith_backend.layout import SCRATCH_DIRECTORY
from rpmsmith_backend.responses import VariantSummary
from rpmsmith_backend.states import UNFINISHED, Code, State
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.store.uploads import DAY
from rpmsmith_backend.system.storage_health import describe_storage_problem
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.recipes.variant_store import VARIANTS_DIRECTORY, VariantStore

REUSABLE_DIRECTORY = ".reusable"  # in a staging root. It has the store of each failed task, under its id.
SUMMARY_FILE = (
    ".summary.json"  # replaces the log of a published variant. A builder's hidden files are skipped.
)
# After these, every variant has succeeded, and one of their packages is at fault.
UNUSABLE_CODES = (Code.BAD_PACKAGE, Code.DUPLICATE_PACKAGE)


def retain_variants(context: TaskContext) -> None:
    """Keep the store of a task that has failed. Safe to repeat."""
    source, reason = context.get_lasting_staging_dir() / VARIANTS_DIRECTORY, context.task.reason
    if reason and reason.code not in UNUSABLE_CODES and not context.task.is_internal and source.is_dir():
        target = context.get_lasting_staging_dir().parent / REUSABLE_DIRECTORY / str(context.task.id)
        target.parent.mkdir(exist_ok=True)
        source.rename(target)


def restore_variants(context: TaskContext, store: VariantStore) -> None:
    """Copy what is left of the earlier task's variants. No file is linked, since signing changes it."""
    installation, task_id = context.services.installation, context.task.record.get("reused_task_id")
    if not task_id or context.task.attempt or not (earlier_task := _find_task(context, task_id)):
        return
    if earlier_task.state is State.SUCCEEDED:
        result_dir = installation.layout.reject_symlinks(installation.layout.get_result_dir(earlier_task))
        rpm_dir = result_dir / SCRATCH_DIRECTORY if earlier_task.record.get("scratch") else result_dir
        for summary in earlier_task.summary:
            log_dir = (
                result_dir / "variants" / summary["name"] if len(earlier_task.summary) > 1 else result_dir
            )
            paths = [
                *(rpm_dir / rpm for rpm in summary["rpms"]),
                *log_dir.glob("*.spec"),
                *log_dir.glob("*.log"),
            ]
            if summary["state"] == State.SUCCEEDED:
                _copy_variant(store, summary["name"], paths, summary)
    for directory in installation.list_staged_directories(f"{REUSABLE_DIRECTORY}/{task_id}/*"):
        _copy_variant(store, directory.name, directory.iterdir())


def read_reused_summary(directory: Path) -> VariantSummary | None:
    with suppress(FileNotFoundError):
        summary: VariantSummary = json.loads((directory / SUMMARY_FILE).read_bytes())
        return {**summary, "state": State.SUCCEEDED}
    return None


def delete_expired_variants(database: Database) -> None:
    """They are kept for limits.upload_days, unless their build is deleted or the disk is nearly full."""
    installation = database.installation
    if not (directories := installation.list_staged_directories(f"{REUSABLE_DIRECTORY}/*")):
        return
    oldest = time.time() - installation.config.limits.upload_days * DAY
    is_current = Task.state.in_(UNFINISHED) | (Task.ended_at > oldest)
    query = select(Task.id).where(Task.id.in_(int(path.name) for path in directories), is_current)
    current_ids = set(database.read_with_retry(lambda session: session.scalars(query).all()))
    for directory in sorted(directories, key=lambda path: int(path.name)):
        if int(directory.name) not in current_ids or describe_storage_problem(installation):
            _delete_retained_store(directory)


def delete_reused_variants(context: TaskContext) -> None:
    """Delete the stores of the earlier tasks that a succeeded one has completed. Safe to repeat."""
    task: Task | None = context.task
    while task and (task_id := task.record.get("reused_task_id")):
        for directory in context.services.installation.list_staged_directories(
            f"{REUSABLE_DIRECTORY}/{task_id}"
        ):
            _delete_retained_store(directory)
        task = _find_task(context, task_id)


def _delete_retained_store(directory: Path) -> None:
    """The rename makes a concurrent copy fail, instead of missing some files."""
    with suppress(FileNotFoundError):
        shutil.rmtree(directory.rename(directory.parents[1] / f"{directory.name}-00"), ignore_errors=True)


def _find_task(context: TaskContext, task_id: int) -> Task | None:
    return context.services.database.read_with_retry(lambda session: session.get(Task, task_id))


def _copy_variant(
    store: VariantStore, name: str, paths: Iterable[Path], summary: VariantSummary | None = None
) -> None:
    """A variant is built again if one of its files has been pruned or has expired."""
    directory = store.create_temporary_directory()
    with suppress(FileNotFoundError):
        for path in paths:
            if not path.is_dir():
                shutil.copyfile(path, directory / path.name)
        if summary:
            (directory / SUMMARY_FILE).write_text(json.dumps(summary))
        store.add_variant(name, directory)
