"""Pulp repositories in the test's process."""

import itertools
import secrets

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.validation import validate_table
from rpmsmith_createrepo.package import describe
from rpmsmith_worker.results.pulp.repository import PulpStorage
from rpmsmith_worker.results.results_tree import ResultsTree
from tests.backend.copr.frontend import CHROOT

# Label queries span all projects, so no two tests share a build id.
BUILD_IDS = itertools.count(secrets.randbelow(10**5) * 1000 + 1)


class StorageHarness:
    def __init__(self, directory, pulp_config):
        self.installation = Installation(directory, validate_table({"pulp": pulp_config}, Config, directory))
        self.database, self.tree = Database(self.installation), ResultsTree(self.installation)
        self.database.write_with_retry(schema.migrate)
        self.storage = PulpStorage(self.tree, self.database)

    def close(self):
        self.tree.__exit__()
        self.database.engine.dispose()

    def open_repository(self, project, chroot=CHROOT, verify_claim=lambda: None):
        return self.storage.open_repository(project, chroot, verify_claim)

    def write_build(self, repository, files, build_id=None, *, is_signed=True):
        """Create a result directory with `files`, by name. Return the arguments of `add_packages`."""
        (directory := repository.path / f"{build_id or next(BUILD_IDS):08}-test").mkdir(parents=True)
        for name, content in files.items():
            (directory / name).write_bytes(content)
        rpms = sorted(directory.iterdir())
        if is_signed:
            assert not self.tree.signer.sign_rpms(self.tree.get_key(repository.project), rpms)
        return directory.name, [describe(rpm, f"{directory.name}/{rpm.name}") for rpm in rpms]
