"""A snapshot of the slots, builders and limits in use, which decides whether a task can start."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.config.pools import HOST_OWNERS, SshPoolConfig
from rpmsmith_backend.scheduling.hosts import get_host_capacity, list_pool_hosts
from rpmsmith_backend.scheduling.pending_queue import QueueEntry, SubqueueKey, TaskRequirements
from rpmsmith_backend.scheduling.routing import Router
from rpmsmith_backend.states import ACTIVE, UNFINISHED
from rpmsmith_backend.store.database import get_installation, get_value
from rpmsmith_backend.store.hosts import get_lease_host
from rpmsmith_backend.store.tables import Action, HostRow, Lease, Task, Worker
from rpmsmith_backend.system.storage_health import describe_storage_problem
from rpmsmith_backend.tasks.kept_builders import list_kept_leases
from rpmsmith_backend.tasks.origins import INTERACTIVE_CAPACITY, POLICIES
from rpmsmith_backend.tasks.stages import STAGES

DRAINING = "draining"
LIMIT_DESCRIPTIONS = {
    "total": "in all",
    "per_arch": "on {}",
    "per_tag": "with tag {}",
    "per_owner": "for owner {}",
    "per_arch_and_owner": "on {} for owner {}",
    "user_ssh_per_owner": "with user SSH for owner {}",
    "per_sandbox": "in sandbox {}",
    "interactive_per_owner": "evaluations for owner {}",
}
MAX_INTERACTIVE_TASKS_PER_OWNER = 4
ENTRY_COLUMNS = (
    Task.id,
    Task.origin,
    Task.arch,
    Task.chroot,
    Task.tags,
    Task.user_ssh,
    Task.rank,
    Task.owner,
    Task.scope,
    Task.sandbox,
    Task.stage,
)
# Built once: building a statement takes longer than running it, and each build causes several snapshots.
SELECT_WORKERS = select(Worker)
SELECT_BLOCKED_SCOPES = select(Action.scope).where(Action.state.in_(UNFINISHED), Action.exclusive)
SELECT_ACTIVE_TASKS = select(*ENTRY_COLUMNS, Task.worker_id, Task.pool).where(Task.state.in_(ACTIVE))
SELECT_UNUSABLE_HOSTS = select(HostRow.name, HostRow.is_disabled).where(
    HostRow.is_disabled | HostRow.down_since.is_not(None)
)
SELECT_LEASES = select(Lease.pool, Lease.handle, Task.owner).join(Task, Task.id == Lease.task_id)


def create_queue_entry(task: Any) -> QueueEntry:
    """`task` is a Task, or a row of ENTRY_COLUMNS."""
    requirements = TaskRequirements(
        task.origin, task.chroot, task.arch, tuple(task.tags), task.user_ssh, STAGES[task.stage].needs_builder
    )
    return QueueEntry(task.id, requirements, task.rank, task.owner, SubqueueKey(task.scope, task.sandbox))


def _get_extra_capacity(requirements: TaskRequirements) -> int:
    return INTERACTIVE_CAPACITY * POLICIES[requirements.origin].is_interactive


class ResourceUsage:
    def __init__(self, session: Session) -> None:
        self._installation = get_installation(session)
        self.limits = self._installation.config.scheduling
        self.draining: bool = get_value(session, DRAINING, False)
        self.origin_errors = {
            origin: reason
            for origin, policy in POLICIES.items()
            if (reason := policy.get_blocking_reason(session))
        }
        self.workers = session.scalars(SELECT_WORKERS).all()
        self.can_serve = Router(session, self.workers).can_serve
        self.pools = {pool["name"]: pool for worker in self.workers for pool in worker.pools}
        self.blocked_scopes = set(session.scalars(SELECT_BLOCKED_SCOPES))
        self.busy_slots = Counter[str | None]()
        self.busy_builders = Counter[str | None]()
        self._builder_counts = Counter[tuple[str | None, str]]()
        self._pool_configs = {pool.name: pool for pool in self._installation.config.pools}
        self._host_owners: dict[str, str] = get_value(session, HOST_OWNERS, {})
        self._running_counts = Counter[tuple[str, ...]]()
        self._load_host_states(session)
        for task in session.execute(SELECT_ACTIVE_TASKS):
            self.count_running_task(create_queue_entry(task))
            self.busy_slots[task.worker_id] += 1
            self.reserve_builder(task.pool, task.owner)
        self.kept_leases = list_kept_leases(session)
        for lease, ended_task in self.kept_leases:
            self.reserve_builder(lease.pool, ended_task.owner if ended_task else "")

    def _load_host_states(self, session: Session) -> None:
        self._pool_hosts = list_pool_hosts(self.workers)
        rows = session.execute(SELECT_UNUSABLE_HOSTS).all()
        self._disabled_hosts = {row.name for row in rows if row.is_disabled}
        self._unusable_hosts = {row.name for row in rows}
        # The pool, the host and the owner of each task that holds a host which gets no new task.
        self._unusable_leases = [
            (pool, host, owner)
            for pool, handle, owner in (session.execute(SELECT_LEASES) if rows else ())
            if (host := get_lease_host(pool, handle)) in self._unusable_hosts
        ]

    @cached_property
    def storage_problem(self) -> str | None:
        """Unlike `Worker.paused`, it is current, and it is known while the database accepts no write."""
        return describe_storage_problem(self._installation)

    def reserve_builder(self, pool: str | None, owner: str, count: int = 1) -> None:
        self.busy_builders[pool] += count
        self._builder_counts[pool, owner] += count

    def count_usable_builders(self, pool: str, owner: str | None) -> int:
        """Return how many builders of `pool`, busy or not, `owner` can get, or with None all owners."""
        if pool not in self.pools:
            return 0
        hosts = set(self._list_allowed_hosts(pool, owner)) - self._unusable_hosts
        host_capacity = get_host_capacity(self.pools[pool], len(self._pool_hosts[pool]))
        return min(len(hosts) * host_capacity, self.pools[pool]["capacity"])

    def count_running_task(self, entry: QueueEntry) -> None:
        self._running_counts.update(
            counter for counter, _ in self._list_limits(entry.requirements, entry.owner, entry.subqueue)
        )

    def can_start(
        self, requirements: TaskRequirements, owner: str | None, subqueue: SubqueueKey | None
    ) -> bool:
        if owner is None:
            return not self._get_requirements_blocking_reason(requirements)
        return not self._get_owner_blocking_reason(requirements, owner, subqueue)

    def get_blocking_reason(self, entry: QueueEntry) -> str | None:
        return self._get_owner_blocking_reason(
            entry.requirements, entry.owner, entry.subqueue
        ) or self._get_requirements_blocking_reason(entry.requirements)

    def select_worker(
        self, requirements: TaskRequirements, owner: str | None = None
    ) -> tuple[Worker, str] | None:
        """Return the least busy worker that has a suitable free builder, and that builder's pool.

        For a task that needs no builder, the pool is empty.
        """
        extra_count = _get_extra_capacity(requirements)
        for worker in self.list_idle_workers(extra_count):
            if not requirements.needs_builder and not worker.paused:
                return worker, ""
            for pool in worker.pools:
                name = pool["name"]
                is_free = self.busy_builders[name] < pool["capacity"] + extra_count and not worker.paused
                if (
                    is_free
                    and self.can_serve(pool, requirements)
                    and self._has_host(name, requirements, owner)
                ):
                    return worker, name
        return None

    def count_machines(self, entry: QueueEntry) -> int:
        """Return on how many machines a task could run. Pools differ in their tools, so it uses one."""
        pools = [self.pools[name] for name in self._list_serving_pools(entry.requirements)]
        if len({pool["name"].partition("@")[0] for pool in pools}) > 1:
            return 1
        return sum(
            len(self._list_allowed_hosts(pool["name"], entry.owner))
            if pool["driver"] in ("sandbox", "ssh")
            else pool["capacity"]
            for pool in pools
        )

    def list_idle_workers(self, extra_slot_count: int = 0) -> list[Worker]:
        idle = (
            worker
            for worker in self.workers
            if worker.slots and self.busy_slots[worker.id] < worker.slots + extra_slot_count
        )
        return sorted(idle, key=lambda worker: self.busy_slots[worker.id])

    def get_builder_blocking_reason(self, requirements: TaskRequirements) -> str | None:
        if self.select_worker(requirements):
            return None
        if not requirements.needs_builder:
            return next((each.paused for each in self.workers if each.paused), "no worker has a free slot")
        serving_workers = [
            worker
            for worker in self.workers
            if any(self.can_serve(pool, requirements) for pool in worker.pools)
        ]
        if not serving_workers:
            return f"no running worker serves {' with tag '.join((requirements.chroot, *requirements.tags))}"
        if all(worker.paused for worker in serving_workers):
            return serving_workers[0].paused
        hosts = {host for pool in self._list_serving_pools(requirements) for host in self._pool_hosts[pool]}
        if hosts <= self._disabled_hosts:
            return f"all builders for {requirements.chroot} are disabled; `rpmsmith builders` lists them"
        return f"all builders for {requirements.chroot} are {self._describe_host_states(hosts)}"

    def _get_requirements_blocking_reason(self, requirements: TaskRequirements) -> str | None:
        if self.draining and not POLICIES[requirements.origin].is_interactive:
            return "the queue is draining; `rpmsmith resume` ends that"
        if self.storage_problem:
            return self.storage_problem
        if requirements.origin in self.origin_errors:
            return self.origin_errors[requirements.origin]
        return self._describe_reached_limit(requirements, None, None) or self.get_builder_blocking_reason(
            requirements
        )

    def _get_owner_blocking_reason(
        self, requirements: TaskRequirements, owner: str, subqueue: SubqueueKey | None
    ) -> str | None:
        if owner in self.limits.blocked_owners:
            return f"owner {owner} is blocked"
        if subqueue and subqueue.scope in self.blocked_scopes:
            return f"an action on {subqueue.scope} has to end first"
        if not self.select_worker(requirements, owner) and self.select_worker(requirements):
            pools = self._list_serving_pools(requirements)
            hosts = {host for pool in pools for host in self._list_allowed_hosts(pool, owner)}
            return f"the hosts that {owner} may use are {self._describe_host_states(hosts)}"
        return self._describe_reached_limit(requirements, owner, subqueue)

    def _has_host(self, pool: str, requirements: TaskRequirements, owner: str | None) -> bool:
        """Whether `pool` has a free host for `owner`, or with None for any owner.

        If every host is down, the task tries them anyway, so that it ends after `limits.attempts`. A task
        for which no pool has a host is started too, so that it fails at once with the reason.
        """
        if not self._unusable_hosts and (not owner or self._has_free_host(pool, requirements, owner, set())):
            return True
        pools = self._list_serving_pools(requirements)
        hosts = {host for each in pools for host in self._list_allowed_hosts(each, owner)}
        excluded = self._disabled_hosts if hosts <= self._unusable_hosts else self._unusable_hosts
        return not hosts or all(
            self._has_free_host(pool, requirements, each, excluded) for each in {None, owner}
        )

    def _has_free_host(
        self, pool: str, requirements: TaskRequirements, owner: str | None, excluded_hosts: set[str]
    ) -> bool:
        busy_count = self._builder_counts[pool, owner] if owner else self.busy_builders[pool]
        busy_count -= sum(
            lease_pool == pool and host in excluded_hosts and owner in (None, lease_owner)
            for lease_pool, host, lease_owner in self._unusable_leases
        )
        host_count = sum(host not in excluded_hosts for host in self._list_allowed_hosts(pool, owner))
        capacity = host_count * get_host_capacity(self.pools[pool], len(self._pool_hosts[pool]))
        return capacity > 0 and busy_count < capacity + _get_extra_capacity(requirements)

    def _list_allowed_hosts(self, pool: str, owner: str | None) -> list[str]:
        if owner and isinstance(config := self._pool_configs.get(pool), SshPoolConfig):
            return config.list_allowed_hosts(owner, self._host_owners)
        return self._pool_hosts[pool]

    def _list_serving_pools(self, requirements: TaskRequirements) -> list[str]:
        return [name for name, pool in self.pools.items() if self.can_serve(pool, requirements)]

    def _describe_host_states(self, hosts: set[str]) -> str:
        states = {
            "busy": hosts - self._unusable_hosts,
            "down": hosts & self._unusable_hosts - self._disabled_hosts,
            "disabled": hosts & self._disabled_hosts,
        }
        return " or ".join(state for state, members in states.items() if members) or "busy"

    def _describe_reached_limit(
        self, requirements: TaskRequirements, owner: str | None, subqueue: SubqueueKey | None
    ) -> str | None:
        for counter, limit in self._list_limits(requirements, owner, subqueue):
            if limit and self._running_counts[counter] >= limit:
                name, *values = counter
                return f"the limit of {limit} at once {LIMIT_DESCRIPTIONS[name].format(*values)} is reached"
        return None

    def _list_limits(
        self, requirements: TaskRequirements, owner: str | None, subqueue: SubqueueKey | None
    ) -> Iterator[tuple[tuple[str, ...], int | None]]:
        """Yield the key of each counter that the task adds to, and that counter's limit."""
        if POLICIES[requirements.origin].is_interactive:
            if owner:
                yield ("interactive_per_owner", owner), MAX_INTERACTIVE_TASKS_PER_OWNER
            return
        # i386 to i686 run on x86_64 builders.
        arch = (
            "x86_64" if (requirements.arch or "").endswith("86") else requirements.arch or "any architecture"
        )
        yield ("total",), self.limits.total
        yield ("per_arch", arch), self.limits.per_arch.get(arch)
        for tag in requirements.tags:
            yield ("per_tag", tag), self.limits.per_tag.get(tag)
        if owner:
            yield ("per_owner", owner), self.limits.per_owner
            yield ("per_arch_and_owner", arch, owner), self.limits.per_arch_and_owner.get(arch)
            if requirements.user_ssh:
                yield ("user_ssh_per_owner", owner), self.limits.user_ssh_per_owner
        if subqueue:
            yield ("per_sandbox", subqueue.sandbox), self.limits.per_sandbox
