"""Checks of the builder pools, which each driver implements in `Pool.check_health`."""

from collections.abc import Iterator
from functools import partial

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.pools import PoolConfig
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Lease
from rpmsmith_cli.doctor.check import Check
from rpmsmith_worker.builders.base import create_pool
from rpmsmith_worker.builders.health import CHECK_TIMEOUT, CheckError, cancel_after
from rpmsmith_worker.builders.recipe_checks import check_recipe
from rpmsmith_worker.builders.ssh_pool import SshPool

TIMEOUT_PER_CHROOT = 5


def list_checks(installation: Installation) -> Iterator[Check]:
    for config in installation.config.pools:
        try:
            targets = create_pool(config, Database(installation)).list_health_targets()
        except Exception:
            targets = [""]  # the check raises the error again, and reports it
        for target in targets:
            name = f"pool {config.name}, {target}".removesuffix(", ")
            run = partial(_check_pool, config, installation, target)
            yield Check(name, run, f"install driver {config.driver} in rpmsmith's environment, or correct it")


def _check_pool(config: PoolConfig, installation: Installation, target: str) -> str:
    if config.recipe == "mock" and not installation.config.results_url:
        problem = "mock installs from the project's repository, but results_url is not set"
        raise CheckError(problem, "set results_url to an address that the builders can reach")
    pool = create_pool(config, Database(installation))
    detail = pool.check_health(target)
    if isinstance(pool, SshPool) and config.recipe != "rpmbuild":
        with (
            cancel_after(CHECK_TIMEOUT + TIMEOUT_PER_CHROOT * len(config.chroots)) as cancellation,
            pool.connect_to_host(Lease(handle={"host": target}), cancellation) as connection,
        ):
            check_recipe(connection, config, installation.config)
    return detail
