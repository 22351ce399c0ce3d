"""The hosts of each pool: their state as an operator sees it, and disabling them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.config.pools import LocalPoolConfig, RemotePoolConfig
from rpmsmith_backend.errors import NotFound
from rpmsmith_backend.responses import BuilderInfo, BuilderTask, HostHealth, PoolInfo
from rpmsmith_backend.store import hosts
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import IS_LISTED, Build, HostRow, Lease, Task, Worker


def list_pool_hosts(workers: Sequence[Worker]) -> dict[str, list[str]]:
    """Return the hosts of each pool that `workers` serve, by the pool's key."""
    return {
        pool["name"]: worker.pool_hosts.get(pool["name"]) or [hosts.get_default_host(pool["name"])]
        for worker in workers
        for pool in worker.pools
    }


def get_host_capacity(pool: PoolInfo, host_count: int) -> int:
    return math.ceil(pool["capacity"] / host_count)


def list_builders(session: Session) -> list[BuilderInfo]:
    workers = session.scalars(select(Worker)).all()
    rows = {row.name: row for row in session.scalars(select(HostRow))}
    pool_hosts = list_pool_hosts(workers)
    pause_reasons = {pool["name"]: worker.paused for worker in workers for pool in worker.pools}
    pools = {pool["name"]: pool for worker in workers for pool in worker.pools}
    for pool, names in _list_unserved_pools(session, list(rows.values())):
        pools.setdefault(pool["name"], pool)
        pool_hosts.setdefault(pool["name"], names or [hosts.get_default_host(pool["name"])])
    tasks, builders = _list_tasks_by_host(session), []
    removed_hosts = set[tuple[str, str]]()
    for key, host in tasks:
        if host not in pool_hosts.setdefault(key, []):  # a reload has removed the pool or the host
            pools.setdefault(
                key, PoolInfo(name=key, driver="", recipe="", chroots=[], tags=[], capacity=0, busy=0)
            )
            removed_hosts.add((key, host))
    for key, pool in sorted(pools.items()):
        is_local = "@" in key
        for host in [*pool_hosts[key], *sorted(name for each, name in removed_hosts if each == key)]:
            row = rows.get(host) or HostRow(is_disabled=False)
            pause_reason = pause_reasons.get(key) if is_local else None
            health: HostHealth = "up" if (key in pause_reasons if is_local else row.checked_at) else "unknown"
            builders.append(
                BuilderInfo(
                    host=host,
                    pool=key.partition("@")[0],
                    driver=pool["driver"],
                    health="down" if row.down_since else "paused" if pause_reason else health,
                    disabled=row.is_disabled,
                    capacity=0
                    if (key, host) in removed_hosts
                    else get_host_capacity(pool, len(pool_hosts[key])),
                    tasks=tasks[key, host],
                    down_since=row.down_since,
                    checked_at=row.checked_at,
                    last_error=pause_reason or row.last_error,
                    last_error_at=None if pause_reason else row.last_error_at,
                )
            )
    return builders


def set_disabled(session: Session, host: str, is_disabled: bool) -> list[BuilderInfo]:
    """Return the host's entries. Enabling ends a suspension, so that a repaired host is checked at once."""
    known_hosts = sorted({builder["host"] for builder in list_builders(session)})
    if host not in known_hosts and not session.get(HostRow, host):
        raise NotFound(f"no pool has a host {host!r}; `rpmsmith builders` lists the hosts")
    row = hosts.ensure_row(session, host)
    row.is_disabled = is_disabled
    if is_disabled:
        row.lost_pools = []  # this is how a worker host that will not return leaves the list
    else:
        row.suspended_until = 0
    return [builder for builder in list_builders(session) if builder["host"] == host]


def _list_unserved_pools(session: Session, rows: list[HostRow]) -> Iterator[tuple[PoolInfo, list[str]]]:
    """Yield the pools of lost worker hosts, and those of this host, whose worker may still be starting."""
    yield from ((pool, []) for row in rows for pool in row.lost_pools)
    config = get_installation(session).config
    for pool in config.pools if config.workers.slots != 0 else ():
        if isinstance(pool, LocalPoolConfig):
            yield pool.describe(f"{pool.name}@{config.host_name}"), []
        elif isinstance(pool, RemotePoolConfig):
            yield pool.describe(pool.name), pool.list_hosts()


def _list_tasks_by_host(session: Session) -> defaultdict[tuple[str, str], list[BuilderTask]]:
    query = select(Lease.pool, Lease.handle, Task.build_id, Build.project, Task.chroot, Task.stage)
    query = query.add_columns(Lease.kept_until)
    query = query.select_from(Lease).join(Task, Task.id == Lease.task_id).join(Build)
    query = query.where(IS_LISTED).order_by(Lease.task_id)
    tasks = defaultdict[tuple[str, str], list[BuilderTask]](list)
    for row in session.execute(query):
        task = BuilderTask(
            build=row.build_id,
            project=row.project,
            chroot=row.chroot,
            stage=row.stage,
            kept_until=row.kept_until,
        )
        tasks[row.pool, hosts.get_lease_host(row.pool, row.handle)].append(task)
    return tasks
