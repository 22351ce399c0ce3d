"""The fake Copr builders, with fault injection at the steps of a change in Pulp."""

from rpmsmith_worker.results.pulp import packages
from rpmsmith_worker.results.pulp.client import PulpClient
from rpmsmith_worker.results.pulp.distributions import ChrootObjects, ServedPublication
from rpmsmith_worker.results.pulp.references import ReferenceTable
from rpmsmith_worker.results.pulp.repository import PulpRepository
from tests.backend.copr import builder
from tests.support.fault_injection import wrap_step

POOL = {**builder.POOL, "driver": f"{__name__}:PulpBuilders"}
STEPS = {
    "upload": (packages, "upload_rpm"),
    "store": (ReferenceTable, "store"),
    "task": (PulpClient, "_wait_for_task"),  # Pulp runs the task although its submitter is killed
    "modify": (ChrootObjects, "_modify"),
    "pin": (ChrootObjects, "_update_distribution"),
    "serve": (ServedPublication, "wait_until_served"),
    "discard": (PulpRepository, "delete_redundant_rpms"),
}


class PulpBuilders(builder.CoprBuilders):
    def __init__(self, config, database):
        super().__init__(config, database)
        for step, (owner, name) in STEPS.items():
            setattr(owner, name, wrap_step(self.installation, step, getattr(owner, name)))
