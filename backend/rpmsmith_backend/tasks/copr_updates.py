"""The updates that report a task to a Copr frontend."""

from typing import Any

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.names import SOURCE_BUILDS, format_evr
from rpmsmith_backend.responses import PackageInfo
from rpmsmith_backend.states import COPR_STATUS, FINAL, State
from rpmsmith_backend.store.tables import Task


def create_update(installation: Installation, task: Task) -> dict[str, Any]:
    update = {
        "id": task.build_id,
        "build_id": task.build_id,
        "task_id": task.key,
        "chroot": task.chroot,
        "status": COPR_STATUS[task.state],
        "result_dir": task.directory_name
        if task.record
        else "",  # omitting the key would clear the frontend's value
        "started_on": task.started_at,
    }
    if task.state not in FINAL:
        return update
    update["ended_on"] = task.ended_at
    if task.state is not State.SUCCEEDED:
        return {**update, "status": COPR_STATUS[State.FAILED]}  # the API has no other status for a backend
    if task.chroot != SOURCE_BUILDS:
        results = {"packages": task.packages} if task.packages else None
        return {**update, "built_packages": format_built_packages(task.packages), "results": results}
    source = task.record["source"]
    return {
        **update,
        "pkg_name": source["name"],
        "pkg_version": format_evr(source["epoch"], source["version"], source["release"]),
        "srpm_url": installation.get_url(installation.layout.get_result_dir(task) / task.record["srpm"]),
        "results": source,
    }


def format_built_packages(packages: list[PackageInfo]) -> str:
    return "\n".join(
        sorted(f"{each['name']} {each['version']}" for each in packages if each["arch"] != "src")
    )
