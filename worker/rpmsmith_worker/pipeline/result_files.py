"""Moving a task's files from staging into its result directory, and deleting them. All is safe to repeat."""

import shutil
from contextlib import suppress
from pathlib import Path

from rpmsmith_backend.layout import (
    BACKEND_LOG,
    BUILD_INFO,
    BUILDER_LOG,
    LIVE_LOGS_DIRECTORY,
    PREVIOUS_RUN_DIRECTORY,
    PROVENANCE,
    PROVENANCE_SIGNATURE,
    PRUNE_LOG,
    RESULTS_JSON,
    SCRATCH_DIRECTORY,
    SUCCESS_FILE,
    SUMMARY_JSON,
    get_variant_log,
)
from rpmsmith_backend.states import Origin
from rpmsmith_createrepo.repository import MARKER
from rpmsmith_osutil.files import create_directory, sync_path
from rpmsmith_worker.context.task_context import TaskContext

# A builder's file of one of these names must not replace the backend's.
RESERVED_NAMES = {BUILD_INFO, SUMMARY_JSON, PRUNE_LOG, PREVIOUS_RUN_DIRECTORY} | {
    name + suffix for name in (BACKEND_LOG, BUILDER_LOG) for suffix in ("", ".gz")
}
PROVENANCE_FILES = {PROVENANCE, PROVENANCE_SIGNATURE}  # only a native task's are from the sign stage


def move_results(context: TaskContext, *, include_packages: bool) -> None:
    """Without `include_packages`, the RPMs and the files that indicate success are discarded."""
    staging_dir, result_dir = context.staging_dir, context.result_dir
    if not staging_dir or not staging_dir.exists():
        return
    reserved_names = RESERVED_NAMES | (set() if context.task.origin == Origin.NATIVE else PROVENANCE_FILES)
    for path in sorted(staging_dir.iterdir(), key=lambda path: path.name == SUCCESS_FILE):
        if (
            path.name not in reserved_names
            and path.name[0] != "."
            and (include_packages or not _indicates_success(path))
        ):
            is_unsigned = path.suffix == ".rpm" and context.task.record.get("scratch")
            if is_unsigned:
                create_directory(result_dir / SCRATCH_DIRECTORY)
            path.replace(result_dir / (SCRATCH_DIRECTORY if is_unsigned else "") / path.name)
    if (result_dir / SCRATCH_DIRECTORY).is_dir():
        sync_path(result_dir / SCRATCH_DIRECTORY)
    for directory in (result_dir, *result_dir.parents[:4]):  # up to the root of the tree
        sync_path(directory)
    shutil.rmtree(staging_dir)


def has_all_results(context: TaskContext) -> bool:
    """Whether `move_results` has moved the packages. It moves SUCCESS_FILE last."""
    return not context.has_symlink and (context.result_dir / SUCCESS_FILE).is_file()


def delete_packages(context: TaskContext) -> None:
    shutil.rmtree(context.result_dir / SCRATCH_DIRECTORY, ignore_errors=True)
    for path in context.result_dir.glob("*"):
        if _indicates_success(path) or path.name == MARKER:
            path.unlink()


def delete_temporary_files(context: TaskContext) -> None:
    """Delete what an interrupted `write_atomically` has left."""
    for path in context.result_dir.glob("**/.*.part"):
        path.unlink()


def delete_live_logs(context: TaskContext) -> None:
    """Delete the live log of each variant whose log has been downloaded."""
    for path in (directory := context.result_dir / LIVE_LOGS_DIRECTORY).glob("*.log"):
        if get_variant_log(context.result_dir, path.stem).exists():
            path.unlink()
    with suppress(OSError):  # it is missing, or not empty
        directory.rmdir()


def _indicates_success(path: Path) -> bool:
    return path.suffix == ".rpm" or path.name in (SUCCESS_FILE, RESULTS_JSON, *PROVENANCE_FILES)
