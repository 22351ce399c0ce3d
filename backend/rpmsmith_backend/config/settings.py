"""The configuration file. Every key has a default, so the file is optional."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from rpmsmith_backend.chroots.definition import ChrootConfig
from rpmsmith_backend.config.brokers import Bus
from rpmsmith_backend.config.destinations import Destination, parse_destination
from rpmsmith_backend.config.pools import PoolConfig, SandboxPoolConfig, parse_pool_config
from rpmsmith_backend.request import RepoUrl
from rpmsmith_backend.validation import (
    Constraint,
    Count,
    File,
    ParsedBy,
    Seconds,
    Size,
    Strict,
    Url,
    read_toml,
)

GiB = 2**30

Address = Annotated[
    str, Constraint(pattern="^(.*:)?[0-9]{1,5}$", message="should be HOST:PORT, or :PORT for loopback")
]
DatabaseUrl = Annotated[
    str, Constraint(pattern=r"^postgresql(\+psycopg)?://", message="should begin with postgresql://")
]
RedisUrl = Annotated[
    str, Constraint(pattern="^(rediss?|unix)://", message="should begin with redis://, rediss:// or unix://")
]
PlainUrl = Annotated[
    str,
    Constraint(
        pattern="^https?://[^ /@?#]+(/[^ ?#]*)?$",
        message="should be an http or https URL without a password or a query",
    ),
]
Pool = Annotated[PoolConfig, ParsedBy(parse_pool_config)]


@dataclass(frozen=True)
class Limits(Strict):
    timeout: Count = 18_000
    max_timeout: Count = 108_000
    keep_time: Count = 3600
    max_keep_time: Annotated[int, Constraint(ge=0)] = 86_400
    stage_timeout: Seconds = 21_600
    attempts: Count = 3
    ssh_silence: Seconds = 30
    client_timeout: Annotated[float, Constraint(ge=0.001, le=86_400)] = 300
    upload_size: Size = 16 * GiB
    upload_files: Count = 500_000
    upload_days: Seconds = 14
    upload_quota: Size | None = None
    upload_quota_per_token: Size | None = None
    log_size: Size = 1 * GiB
    result_size: Size = 64 * GiB
    result_files: Count = 20_000
    min_free_disk: Size | None = None


@dataclass(frozen=True)
class Scheduling(Strict):
    total: Count | None = None
    per_owner: Count | None = None
    per_sandbox: Count | None = None
    per_arch: dict[str, Count] = field(default_factory=dict)
    per_arch_and_owner: dict[str, Count] = field(default_factory=dict)
    per_tag: dict[str, Count] = field(default_factory=dict)
    user_ssh_per_owner: Count = 2
    blocked_owners: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workers(Strict):
    slots: Annotated[int, Constraint(ge=0)] | None = None
    slots_per_process: Count | None = None
    action_slots: Count = 2
    lease_seconds: Annotated[float, Constraint(ge=2, allow_inf_nan=False)] = 30


@dataclass(frozen=True)
class Signing(Strict):
    backend: Literal["inprocess", "gnupg", "obs-sign"] = "inprocess"
    domain: str = "localhost"
    keygen_url: Url | None = None
    sign_command: Annotated[tuple[str, ...], Constraint(min_length=1)] = ("/bin/sign",)
    grace_period: Annotated[float, Constraint(strict=True, ge=0, le=86_400)] = 600


@dataclass(frozen=True)
class Audit(Strict):
    retention_days: Seconds = 365


@dataclass(frozen=True)
class Copr(Strict):
    frontend_url: Url
    password: str = field(repr=False)
    poll_seconds: Seconds = 2


@dataclass(frozen=True)
class Pulp(Strict):
    url: PlainUrl
    content_url: PlainUrl
    api_root: str = "/pulp/"
    domain: str | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    cert: File | None = None
    key: File | None = None
    ca_file: File | None = None
    content_guard: str | None = None
    redirect_file: File | None = None
    error_timeout: Seconds = 1800

    def __post_init__(self) -> None:
        if (self.username is None) != (self.password is None):
            raise ValueError("set both username and password, or neither")
        if self.key and not self.cert:
            raise ValueError("key needs cert")


@dataclass(frozen=True)
class Prune(Strict):
    days: Annotated[float, Constraint(ge=0)] | None = None
    workers: Count | None = None


@dataclass(frozen=True)
class Log(Strict):
    format: Literal["text", "json"] = "text"


@dataclass(frozen=True)
class BuildRoots(Strict):
    cache_size: Size | None = None
    metadata_expire: Annotated[float, Constraint(ge=0)] = 3600
    download_timeout: Seconds = 30
    allowed_repos: tuple[RepoUrl, ...] = ()


@dataclass(frozen=True)
class Config(Strict):
    listen: Address | None = None
    host_name: str = os.uname().nodename
    shared_dir: File | None = None
    results_dir: File | None = None
    results_url: Url | None = None
    private_results_dir: File | None = None
    private_results_url: Url | None = None
    private_by_default: bool = False
    database_url: DatabaseUrl | None = None
    redis_url: RedisUrl | None = None
    pools: tuple[Pool, ...] = field(default_factory=lambda: (SandboxPoolConfig("local"),))
    chroots: tuple[ChrootConfig, ...] = ()
    build_roots: BuildRoots = BuildRoots()
    limits: Limits = Limits()
    scheduling: Scheduling = field(default_factory=Scheduling)
    workers: Workers = Workers()
    signing: Signing = Signing()
    bus: Bus = field(default_factory=Bus)
    audit: Audit = Audit()
    log: Log = Log()
    prune: Prune = Prune()
    publish: tuple[Annotated[Destination, ParsedBy(parse_destination)], ...] = ()
    copr: Copr | None = None
    pulp: Pulp | None = None

    def __post_init__(self) -> None:
        if len({pool.name for pool in self.pools}) < len(self.pools):
            raise ValueError("pools: two pools have the same name")
        if len({chroot.name for chroot in self.chroots}) < len(self.chroots):
            raise ValueError("chroots: two tables have the same name")
        if len({each.destination for each in self.publish}) < len(self.publish):
            raise ValueError("publish: two tables have the same destination")
        shared, results = self.shared_dir, self.results_dir
        if shared and results and shared.resolve().is_relative_to(results.resolve()):
            raise ValueError("results_dir: it is public, so it cannot hold shared_dir with the secret keys")
        if self.copr and not self.results_url:
            raise ValueError("results_url: required with [copr], whose frontend links to the results")


def load_config(path: Path | None) -> Config:
    return read_toml(path, Config) if path else Config()
