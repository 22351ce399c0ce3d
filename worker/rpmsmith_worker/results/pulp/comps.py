"""Package groups, which Pulp stores as units of four types."""

from pathlib import Path

from rpmsmith_worker.results.pulp.client import PulpClient
from rpmsmith_worker.results.pulp.distributions import ChrootObjects

UNIT_TYPES = ("packagegroups", "packagecategories", "packageenvironments", "packagelangpacks")


def upload_comps(client: PulpClient, path: Path) -> set[str]:
    """Return the hrefs of the file's units, which are in no repository yet."""
    return set(client.run_task("POST", "rpm/comps/", f"parse {path.name}", is_error_final=True, file=path))


def replace_comps(client: PulpClient, hrefs: set[str], objects: ChrootObjects) -> None:
    """Make `hrefs` the package groups of both distributions."""
    for version, modify in (
        (objects.latest_version, objects.modify_latest),
        (objects.pinned_version, objects.modify_pinned),
    ):
        if version:
            query = {"repository_version": version, "fields": "pulp_href"}
            listings = (client.list_objects(f"content/rpm/{name}/", **query) for name in UNIT_TYPES)
            current = {unit["pulp_href"] for listing in listings for unit in listing}
            modify(hrefs - current, current - hrefs)
