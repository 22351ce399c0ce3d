"""What every action handler is given, and how it continues after a failed step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from sqlalchemy.orm import Session

from rpmsmith_backend.copr.storages import fetch_storage
from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_backend.names import Project
from rpmsmith_backend.store.tables import Action, Storage
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_osutil.files import remove_tree
from rpmsmith_signer.errors import SignerError
from rpmsmith_worker.claims.claim import Claim
from rpmsmith_worker.context.services import WorkerServices
from rpmsmith_worker.results.chroot_repository import ChrootRepository, RepositoryStorage

EXPECTED_ERRORS = (RpmsmithError, RepoError, SignerError, OSError)  # any other exception is a bug
STAGING_PREFIX = "action-"  # followed by the slot name


class ActionContext:
    def __init__(self, services: WorkerServices, claim: Claim[Action]) -> None:
        self.claim, self.database, self.tree = claim, services.database, services.tree
        self.installation, self.layout = services.installation, services.installation.layout
        self.announcer, self.redis_client = services.announcer, services.redis_client
        self._storages = services.storages

    @property
    def result(self) -> dict[str, Any]:
        """The stored result. After a crash, it contains what the earlier run stored."""
        return self.claim.row.result

    def update_result(self, **entries: Any) -> None:
        def merge_entries(_: Session, action: Action) -> None:
            action.result = {**action.result, **entries}

        self.claim.write(merge_entries)

    @cached_property
    def storage_kind(self) -> Storage:
        action = self.claim.row
        return action.storage or fetch_storage(self.database, Project.parse(action.scope))

    @cached_property
    def _storage(self) -> RepositoryStorage:
        storage = self._storages[self.storage_kind]
        storage.check_configured()
        return storage

    def open_repository(self, project: Project, chroot: str, *, appstream: bool = False) -> ChrootRepository:
        return self._storage.open_repository(project, chroot, self.claim.verify, appstream=appstream)

    def delete_external_data(self, project: Project, chroot: str | None = None) -> None:
        """Call this before the directory of `chroot`, or of `project`, is deleted."""
        self._storage.delete_external_data(project, chroot, self.claim.verify)

    @contextmanager
    def create_staging_dir(self, *, is_private: bool | None = None) -> Iterator[Path]:
        """Yield a temporary directory on the filesystem of a results tree, by default the project's."""
        self.claim.verify()
        if is_private is None:
            is_private = self.layout.is_private(Project.parse(self.claim.row.scope))
        (
            directory := self.installation.get_staging(is_private) / f"{STAGING_PREFIX}{self.claim.slot}"
        ).mkdir()
        try:
            yield directory
        finally:
            remove_tree(directory)


def run_steps(steps: Iterable[Callable[[], object]]) -> None:
    """Run every step, even after one raises an expected error. Then raise the first error's message.

    An outage is raised at once, because the whole action is repeated.
    """
    errors = []
    for step in steps:
        try:
            step()
        except DependencyUnavailable:
            raise
        except EXPECTED_ERRORS as error:
            errors.append(error)
    if errors:
        suffix = f" (and {len(errors) - 1} more failures)" if len(errors) > 1 else ""
        raise RpmsmithError(f"{errors[0]}{suffix}")
