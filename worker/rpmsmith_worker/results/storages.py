"""The implementations of `RepositoryStorage`."""

from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Storage
from rpmsmith_worker.results.chroot_repository import RepositoryStorage
from rpmsmith_worker.results.disk_repository import DiskStorage
from rpmsmith_worker.results.pulp.repository import PulpStorage
from rpmsmith_worker.results.results_tree import ResultsTree


def create_storages(tree: ResultsTree, database: Database) -> dict[Storage, RepositoryStorage]:
    return {Storage.DISK: DiskStorage(tree), Storage.PULP: PulpStorage(tree, database)}
