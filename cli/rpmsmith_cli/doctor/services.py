"""Checks of the disk, and of the services that the daemon relies on."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from sqlalchemy import inspect

from rpmsmith_backend.chroots.definition import ChrootConfig
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Copr
from rpmsmith_backend.copr.frontend import FrontendClient
from rpmsmith_backend.daemon import main
from rpmsmith_backend.errors import ConfigError
from rpmsmith_backend.store import redis_client, schema
from rpmsmith_backend.store.database import Database, describe_cause
from rpmsmith_backend.system import storage_health
from rpmsmith_buildroot.cache import Cache
from rpmsmith_buildroot.signatures import load_verifier
from rpmsmith_cli.client import Client
from rpmsmith_cli.doctor import brokers, pulp
from rpmsmith_cli.doctor.check import CONNECT_TIMEOUT, Check
from rpmsmith_osutil.locks import is_locked
from rpmsmith_worker.builders.health import (
    CheckError,
    CheckWarning,
    format_install_command,
    require_programs,
)
from rpmsmith_worker.runtime.root_cache import get_cache_size_limit

RESTORE_REMEDY = "stop the daemon, move that file's directory away, and run `rpmsmith restore BACKUP`"


def list_checks(installation: Installation) -> Iterator[Check]:
    yield Check(
        "disk",
        partial(_check_disk, installation),
        "make the directory writable by this user, or configure another",
    )
    if any(pool.has_clean_roots for pool in installation.config.pools):
        yield Check(
            "root cache", partial(_describe_root_cache, installation), f"remove {installation.build_roots}"
        )
    for chroot in installation.config.chroots:
        yield Check(f"chroot {chroot.name}", partial(_check_chroot_keys, chroot), "correct its gpgkeys")
    yield Check(
        "database", partial(_check_database, installation), "start the server, or correct database_url"
    )
    yield Check("redis", partial(_check_redis, installation), "start the server, or correct redis_url")
    yield from brokers.list_checks(installation.config.bus)
    if installation.config.copr:
        yield Check(
            "frontend", partial(_check_frontend, installation.config.copr), "correct the [copr] table"
        )
    if installation.config.pulp:
        yield Check("pulp", partial(pulp.check_pulp, installation.config.pulp), pulp.REMEDY)
    yield Check(
        "daemon",
        partial(_check_daemon, installation),
        f"read {installation.state_dir}/log/rpmsmith.log, and restart it",
    )


def _check_disk(installation: Installation) -> str:
    if problem := (
        storage_health.describe_unwritable_directory(installation, include_builders=True)
        or storage_health.describe_low_disk_space(installation, include_builders=True)
    ):
        raise CheckError(*problem.rsplit(". ", 1))
    for directory in (
        installation.results,
        installation.staging,
        installation.private_staging,
        installation.uploads,
        installation.keys,
        installation.cache,
        installation.builders,
        installation.run_dir,
    ):
        tempfile.TemporaryFile(dir=directory).close()
    if installation.staging.stat().st_dev != installation.results.stat().st_dev:
        raise CheckError("staging and the results are on different filesystems", "set results_dir")
    if installation.keys.stat().st_mode & 0o077:
        raise CheckWarning("other users can enter the key directory", f"chmod 700 {installation.keys}")
    return f"{installation.results} is writable, and has enough free space"


def _check_chroot_keys(chroot: ChrootConfig) -> str:
    for path, key in zip(chroot.gpgkeys, chroot.definition.gpgkeys, strict=True):
        try:
            load_verifier((key,))
        except RuntimeError as error:
            raise CheckError(
                f"{path} is not a usable public key: {error}", "export it with gpg --armor"
            ) from None
    return "its keys are valid; no mirror was contacted"


def _describe_root_cache(installation: Installation) -> str:
    entries = list(Cache(installation.build_roots).list_entries())
    counts, size = Counter(entry.kind for entry in entries), sum(entry.size for entry in entries)
    return (
        f"{installation.build_roots} uses {size >> 20} of {get_cache_size_limit(installation) >> 20} MiB "
        f"(build_roots.cache_size), with {counts['layers']} layers and {counts['packages']} packages"
    )


def _check_database(installation: Installation) -> str:
    url = installation.config.database_url
    if not url and not installation.database_file.exists():
        return "SQLite; the first start creates it"
    database = Database(installation)
    try:
        if not url and not database.verify_integrity():
            raise CheckError(f"{installation.database_file} is corrupt", RESTORE_REMEDY)
        with database.begin_read() as session:
            product = "PostgreSQL" if url else "SQLite"
            if schema.is_current(session):
                return f"{product}, at schema {schema.get_latest_revision()}"
            has_tables = inspect(session.connection()).get_table_names()
            return f"{product}; the next start {'migrates' if has_tables else 'sets up'} its tables"
    except ConfigError as error:
        raise CheckError(str(error), "install the release that last served it") from None
    except Exception as error:
        if url or isinstance(error, CheckError):
            raise
        raise CheckError(
            f"cannot read {installation.database_file}: {describe_cause(error)}",
            RESTORE_REMEDY,
        ) from None
    finally:
        database.engine.dispose()


def _check_redis(installation: Installation) -> str:
    require_programs("setpriv")  # which kills the daemon's children, including Redis, when it exits
    if installation.config.redis_url:
        with closing(redis_client.connect_redis(installation)) as redis:
            redis.ping()
        return "the server at redis_url responds"
    try:
        return f"the daemon runs its own {Path(main.get_redis_command(installation)[0]).name}"
    except ConfigError as error:
        raise CheckError(str(error), format_install_command("redis-server")) from None


def _check_frontend(config: Copr) -> str:
    FrontendClient(config).post("update", {"builds": []})  # changes nothing, but needs the password
    return f"{config.frontend_url} accepts the password"


def _check_daemon(installation: Installation) -> str:
    if not is_locked(installation.daemon_lock):
        return "none is running here; a command that needs one starts it"
    overview = Client(installation.api_socket, patience=CONNECT_TIMEOUT).overview()
    if overview["problems"]:
        remedy = "the daemon's log has details: rpmsmith logs --level warning"
        raise CheckError("; ".join(overview["problems"]), remedy)
    if overview["draining"]:
        raise CheckWarning("the queue is draining, so nothing new starts", "rpmsmith resume")
    return f"running, with {overview['slots']} slots"
