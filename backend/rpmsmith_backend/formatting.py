"""Formatting of tasks and packages, shared by the command line and the status page."""

import time

from rpmsmith_backend.names import format_evr
from rpmsmith_backend.responses import PackageInfo, TaskInfo, UninstallablePackage, VariantSummary

UNITS = ((86_400, "d", 3600, "h"), (3600, "h", 60, "min"), (60, "min", 1, "s"))


def format_duration(seconds: float) -> str:
    for unit_seconds, unit, subunit_seconds, subunit in UNITS:
        if seconds >= unit_seconds:
            count, remainder = divmod(seconds, unit_seconds)
            return f"{count:.0f} {unit} {remainder // subunit_seconds:.0f} {subunit}"
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"


def format_size(size: int) -> str:
    for exponent, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 2**exponent:
            return f"{size / 2**exponent:.1f} {unit}"
    return f"{size} B"


def format_elapsed_time(task: TaskInfo) -> str:
    return (
        format_duration((task["ended_at"] or time.time()) - task["started_at"]) if task["started_at"] else ""
    )


def format_state_detail(task: TaskInfo) -> str:
    """Return the task's reason code, or else why it waits, or else its stage."""
    if task["reason"]:
        return f"{task['reason']['code']} ({task['reason']['blame']})"
    return task["waiting"] or task["stage"] or ""


def format_nevra(package: PackageInfo) -> str:
    version = format_evr(package["epoch"], package["version"], package["release"])
    return f"{package['name']}-{version}.{package['arch']}"


def format_revision(variant: VariantSummary) -> str:
    """`variant` must have a revision."""
    revision = variant["revision"]
    origin = f" of {revision['url']}" if revision["url"] else ""
    return (
        f"{variant['name']}: {revision['commit']}{origin}" + ", with uncommitted changes" * revision["dirty"]
    )


def format_uninstallable(package: UninstallablePackage) -> str:
    return f"{format_nevra(package)} cannot be installed: {'; '.join(package['problems'])}"
