"""The services that the slots of one process share."""

import copy
from typing import Self

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.pools import CPU_COUNT
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_worker.builders.base import Pool, create_pool
from rpmsmith_worker.claims.cancellation import ClaimMonitor
from rpmsmith_worker.results.announcements import Announcer
from rpmsmith_worker.results.results_tree import ResultsTree
from rpmsmith_worker.results.rpm_parser_pool import RpmParserPool
from rpmsmith_worker.results.storages import create_storages


class WorkerServices:
    def __init__(self, installation: Installation, echo: bool) -> None:
        self.installation, self.echo = installation, echo
        self.database, self.redis_client = Database(installation), RedisClient(installation)
        self.rpm_parsers = RpmParserPool(min(CPU_COUNT, 4))
        self.announcer = Announcer(self.database, self.redis_client.notify_progress)
        self.tree = ResultsTree(
            installation, self.rpm_parsers.describe_all, self.announcer.announce_publication
        )
        self.tree.signer  # noqa: B018 (opened now, so that the slots share one)
        self.storages = create_storages(self.tree, self.database)
        self.claim_monitor = ClaimMonitor(self.database)
        self.pools = {
            pool.key: pool
            for pool in (create_pool(each, self.database) for each in installation.config.pools)
        }

    def create_snapshot(self) -> Self:
        """Return the services for one task, which keeps its pool objects if a reload replaces them."""
        return copy.copy(self)

    def apply_config(self, config: Config) -> list[Pool]:
        """Return the pools that were created. If a driver raises, nothing has changed.

        A removed pool is kept as retired, so that its tasks can end and its builders are released.
        """
        current = {pool.config.name: pool for pool in self.pools.values() if not pool.is_retired}
        pools = [
            pool
            if (pool := current.get(each.name)) and pool.can_adopt_config(each)
            else create_pool(each, self.database)
            for each in config.pools
        ]
        created_pools = [pool for pool in pools if pool not in current.values()]
        self.installation.replace_config(config)
        for pool, pool_config in zip(pools, config.pools, strict=True):
            pool.config, pool.idle_timeout = pool_config, config.limits.ssh_silence
        active_pools = {pool.key: pool for pool in pools}
        retired_pools = {key: pool for key, pool in self.pools.items() if key not in active_pools}
        for pool in retired_pools.values():
            pool.is_retired = True
        self.pools = active_pools | retired_pools
        return created_pools
