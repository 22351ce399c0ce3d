"""What pruning and deletion do differently in a Copr frontend's project."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from rpmsmith_backend.copr.frontend import FrontendClient, FrontendError, RequestRejectedError
from rpmsmith_backend.copr.project_settings import fetch_project_settings
from rpmsmith_backend.layout import parse_result_directory_name
from rpmsmith_backend.names import Project

PULP_EXEMPTION = "it is stored in Pulp"


class ChrootStatus(BaseModel):
    active: bool
    final_prunerepo_done: bool


@dataclass(frozen=True)
class PrunePolicy:
    chroots: list[str]  # those that may be pruned
    exemption: str | None  # the reason why the project keeps every RPM
    appstream: bool = False


def fetch_prune_policy(frontend: FrontendClient, project: Project, chroots: list[str]) -> PrunePolicy:
    try:
        with frontend.detect_outage():
            settings = fetch_project_settings(frontend, project)
    except RequestRejectedError as error:
        return PrunePolicy([], f"the frontend does not show it ({error.status})")
    exemptions = {
        "it is in devel mode": settings.devel_mode,
        "it is persistent": settings.persistent,
        "its auto-prune setting is off": not settings.auto_prune,
        PULP_EXEMPTION: settings.storage == "pulp",
    }
    return PrunePolicy(
        chroots,
        next((exemption for exemption, applies in exemptions.items() if applies), None),
        settings.appstream,
    )


def fetch_chroot_status(frontend: FrontendClient, *, finalized: bool = False) -> dict[str, ChrootStatus]:
    """Return the status of each chroot that has not had its final pruning or, with `finalized`, of all."""
    with frontend.detect_outage():
        response = frontend.get("chroots-prunerepo-status")
    try:
        status = TypeAdapter(dict[str, ChrootStatus]).validate_python(response)
    except ValidationError:
        raise FrontendError("cannot parse the frontend's list of chroots") from None
    return {name: chroot for name, chroot in status.items() if finalized or not chroot.final_prunerepo_done}


def delete_legacy_logs(chroot_dir: Path, directory_names: Iterable[str]) -> None:
    """Delete the logs that old releases of copr-backend wrote beside the result directories."""
    for build_id in {parse_result_directory_name(name)[0] for name in directory_names} - {0}:
        for suffix in (f"{build_id:08}.log", f"{build_id}.log", f"{build_id}.rsync.log"):
            (chroot_dir / f"build-{suffix}").unlink(missing_ok=True)
