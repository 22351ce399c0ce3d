"""The `[[pools]]` tables of the configuration: one dataclass per driver, and the registry of drivers."""

import math
import os
from annotationlib import Format
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, get_type_hints

from rpmsmith_backend.names import CHROOT, get_arch, get_host_chroot
from rpmsmith_backend.request import Owner, Word
from rpmsmith_backend.validation import Constraint, Count, File, Seconds, Size, Strict, Url, validate_table

if TYPE_CHECKING:
    from rpmsmith_backend.responses import PoolInfo

CPU_COUNT = os.process_cpu_count() or 1
DEFAULT_CAPACITY = max(2, CPU_COUNT)
ANY = "*"  # the wildcard in `chroots` and `tags`
HOST_OWNERS = "owners of hosts"  # the key-value entry that maps each host to the owner that has built on it
HOST = r"[A-Za-z0-9_:][A-Za-z0-9_.:%-]{0,252}"  # never an option to ssh, and needs no shell quoting
HostName = Annotated[
    str,
    Constraint(
        pattern=f"^{HOST}$", message="should be a host name or address; its user goes in the key user"
    ),
]
UserName = Annotated[str, Constraint(pattern=r"^\w[\w.-]*$", message="should be a user name")]
WorkDir = Annotated[
    str,
    Constraint(
        pattern=r"^/[A-Za-z0-9_./-]*$", message="should be an absolute path of letters, digits and _.-"
    ),
]
ChrootPattern = Annotated[
    str, Constraint(pattern=rf"^({CHROOT}|\*)$", message="should be like fedora-43-x86_64, or *")
]


@dataclass(frozen=True)
class PoolConfig(Strict):
    """The keys of every pool. A driver adds its own keys in a subclass."""

    name: Word
    driver: str = "sandbox"  # a key of DRIVERS, or "module:Class"
    recipe: Literal["rpmbuild", "mock", "copr-rpmbuild"] = "rpmbuild"
    chroots: tuple[ChrootPattern, ...] = ()
    tags: tuple[str, ...] = ()
    capacity: Count = DEFAULT_CAPACITY
    require_nspawn: bool = True

    def __post_init__(self) -> None:
        if ANY in self.chroots and self.recipe != "copr-rpmbuild" and not self.has_clean_roots:
            raise ValueError('only a pool with clean roots or copr-rpmbuild can serve every chroot ("*")')
        if not self.chroots:
            raise ValueError("list the chroots that this pool serves")

    @property
    def has_clean_roots(self) -> bool:
        return False

    def list_hosts(self) -> list[str]:
        """Return the hosts that an operator can disable one by one. Without any, the pool counts as one."""
        return []

    def describe(self, key: str) -> PoolInfo:
        wildcard = f"{ANY}-{os.uname().machine}" if self.has_clean_roots else ANY
        return {
            "name": key,
            "driver": self.driver,
            "recipe": self.recipe,
            "chroots": [wildcard if name == ANY else name for name in self.chroots],
            "tags": list(self.tags),
            "capacity": self.capacity,
            "busy": 0,
        }


@dataclass(frozen=True, kw_only=True)
class LocalPoolConfig(PoolConfig):
    """Builders on the worker's own host, which can mount the layers of a clean root."""

    clean_roots: bool = True
    memory: Size | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory is not None and self.memory < 2**20:
            raise ValueError(f'memory is {self.memory} bytes; give it a unit, as in "2 GiB"')

    @property
    def has_clean_roots(self) -> bool:
        return self.clean_roots and self.recipe == "rpmbuild"


@dataclass(frozen=True, kw_only=True)
class SandboxPoolConfig(LocalPoolConfig):
    processes: Count = 4096
    disk: Size | None = None
    files: Count | None = None

    def __post_init__(self) -> None:
        if self.disk is not None and self.disk < 2**20:
            raise ValueError(f'disk is {self.disk} bytes; give it a unit, as in "20 GiB"')
        if self.driver == "sandbox":  # a custom subclass may provide other tools and chroots
            if self.recipe != "rpmbuild":
                raise ValueError(f"{self.recipe} cannot run in a sandbox; use another driver")
            host_chroot = get_host_chroot()
            host_arch = get_arch(host_chroot)
            if not self.clean_roots and self.chroots not in ((), (host_chroot,)):
                raise ValueError(
                    f"without clean_roots, a sandbox serves only the host's chroot, {host_chroot}"
                )
            if foreign := [name for name in self.chroots if get_arch(name) not in (ANY, host_arch)]:
                raise ValueError(f"a sandbox on {host_arch} cannot run the architecture of {foreign[0]}")
            default_chroots = (host_chroot, ANY) if self.clean_roots else (host_chroot,)
            object.__setattr__(self, "chroots", self.chroots or default_chroots)
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class QemuPoolConfig(LocalPoolConfig):
    image: File
    cpus: Count = 2
    booted_ahead: Annotated[int, Constraint(ge=0)] = 1
    boot_timeout: Seconds = 300
    allow_network: bool = False

    def __post_init__(self) -> None:
        if self.has_clean_roots and not self.chroots:
            object.__setattr__(self, "chroots", (ANY,))
        super().__post_init__()
        if self.driver == "qemu" and self.recipe != "rpmbuild" and not self.allow_network:
            raise ValueError(f"{self.recipe} downloads packages, so its VMs need allow_network = true")


@dataclass(frozen=True, kw_only=True)
class RemotePoolConfig(PoolConfig):
    ssh_config: File | None = None
    user: UserName | None = None
    work_dir: WorkDir = "/var/tmp"


@dataclass(frozen=True, kw_only=True)
class SshPoolConfig(RemotePoolConfig):
    capacity: Count = 0  # if omitted, the number of hosts
    hosts: tuple[HostName, ...] = ()
    share_hosts: bool = False
    host_owners: dict[str, Owner] = field(default_factory=dict)
    set_aside: Seconds = 30
    check_interval: Seconds = 60

    def __post_init__(self) -> None:
        if not self.hosts:
            raise ValueError(f"driver {self.driver} needs the key hosts")
        object.__setattr__(self, "capacity", self.capacity or len(self.hosts))
        super().__post_init__()
        if len(set(self.hosts)) < len(self.hosts):
            raise ValueError("hosts names a host twice; raise capacity to run several builds on each")
        if unknown_hosts := sorted(self.host_owners.keys() - self.hosts):
            raise ValueError(f"host_owners names {unknown_hosts[0]}, which is not in hosts")
        if self.recipe == "copr-rpmbuild" and len(self.hosts) < self.capacity:
            raise ValueError("copr-rpmbuild runs one build on a host, so capacity cannot exceed their number")

    @property
    def builds_per_host(self) -> int:
        return math.ceil(self.capacity / len(self.hosts))

    def list_hosts(self) -> list[str]:
        return list(self.hosts)

    def list_allowed_hosts(self, owner: str, bound_owners: Mapping[str, str]) -> list[str]:
        """`bound_owners` is the entry HOST_OWNERS."""
        owners = {**({} if self.share_hosts else bound_owners), **self.host_owners}
        return [host for host in self.hosts if owners.get(host, owner) == owner]


@dataclass(frozen=True, kw_only=True)
class ResallocPoolConfig(RemotePoolConfig):
    url: Url
    set_aside: Seconds = 300
    retry_delay: Seconds = 5
    exclusive_server: bool = False


class Driver(NamedTuple):
    config_class: type[PoolConfig]
    pool_class: str  # as "module:Class", since only a worker imports it


DRIVERS = {
    "sandbox": Driver(SandboxPoolConfig, "rpmsmith_worker.builders.sandbox:SandboxPool"),
    "ssh": Driver(SshPoolConfig, "rpmsmith_worker.builders.ssh_pool:SshPool"),
    "qemu": Driver(QemuPoolConfig, "rpmsmith_worker.builders.qemu:QemuPool"),
    "resalloc": Driver(ResallocPoolConfig, "rpmsmith_worker.builders.resalloc:ResallocPool"),
}
REMOTE_DRIVERS = [name for name in DRIVERS if issubclass(DRIVERS[name].config_class, RemotePoolConfig)]


def load_pool_class(driver: str) -> Any:
    """Import the subclass of `rpmsmith_worker.builders.base.Pool` that `driver` names."""
    return resolve_name(DRIVERS[driver].pool_class if driver in DRIVERS else driver)


def parse_pool_config(table: Any, directory: Path) -> PoolConfig:
    """Validate `table` as its driver's dataclass, with paths relative to `directory`."""
    if not isinstance(table, dict) or not isinstance(driver := table.get("driver", "sandbox"), str):
        return validate_table(table, PoolConfig, directory)  # raises the type error
    if driver in DRIVERS:
        config_class = DRIVERS[driver].config_class
    elif ":" not in driver:
        raise ValueError(f"unknown driver {driver!r}; choose from {', '.join(DRIVERS)}")
    else:
        try:
            config_class = get_type_hints(load_pool_class(driver), format=Format.FORWARDREF)["config"]
        except Exception:
            # Only a worker needs the driver. It reports the error when it imports it, and so does `doctor`.
            common_keys = {key: table[key] for key in table.keys() & _get_defaults(PoolConfig)}
            return validate_table(common_keys, PoolConfig, directory)
        if not (isinstance(config_class, type) and issubclass(config_class, PoolConfig)):
            raise ValueError(f"driver {driver} annotates `config` with {config_class}, not with a PoolConfig")
    return validate_table(_drop_foreign_keys(table, driver, config_class), config_class, directory)


def _drop_foreign_keys(table: dict[str, Any], driver: str, config_class: type[PoolConfig]) -> dict[str, Any]:
    """Another built-in driver's key is ignored if it has its default value, or if `driver` is custom."""
    own_defaults, table = _get_defaults(config_class), dict(table)
    for other_driver in DRIVERS.values():
        for key, default in _get_defaults(other_driver.config_class).items():
            if key not in own_defaults and key in table:
                value = table.pop(key)
                if driver in DRIVERS and value not in (default, [], {}):
                    raise ValueError(f"driver {driver} does not accept the key {key}")
    return table


def _get_defaults(config_class: type[PoolConfig]) -> dict[str, object]:
    return {key.name: key.default for key in fields(config_class)}
