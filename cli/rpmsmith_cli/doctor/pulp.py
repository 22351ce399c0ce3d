"""The check of Pulp: its health, the credentials, and the content URL."""

from rpmsmith_backend.config.settings import Pulp
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.builders.health import CheckError, CheckWarning
from rpmsmith_worker.results.pulp.client import PulpClient
from rpmsmith_worker.results.pulp.distributions import DISTRIBUTIONS, fetch_revision

REMEDY = "start Pulp, or correct the [pulp] table"


def check_pulp(config: Pulp) -> str:
    client = PulpClient(config)
    try:
        status = client.check_health()
        versions = {each["component"]: each["version"] for each in status["versions"]}
        if "rpm" not in versions:
            raise CheckError("Pulp has no RPM plugin", "install pulp-rpm")
        oldest = next(client.list_objects(DISTRIBUTIONS, ordering="pulp_created", limit=1), None)
        base_path = oldest["base_path"] if oldest else "absent"
        if fetch_revision(client, base_path) is None and oldest:
            raise CheckWarning(f"pulp.content_url serves no metadata for {base_path}", "check that URL")
    except DependencyUnavailable as error:
        raise CheckError(str(error), REMEDY) from None
    return (
        f"pulpcore {versions['core']} with pulp-rpm {versions['rpm']} accepts the credentials; "
        f"online workers: {len(status['online_workers'])}"
    )
