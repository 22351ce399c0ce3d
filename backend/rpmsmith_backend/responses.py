"""The API's responses, for the server and its client alike. Times are seconds since the epoch."""

from typing import Any, Literal, NotRequired, TypedDict

from rpmsmith_backend.states import Blame, Code, Stage, State


class PackageInfo(TypedDict):
    name: str
    epoch: int | None
    version: str
    release: str
    arch: str


class UninstallablePackage(PackageInfo):
    problems: list[str]


class ReasonInfo(TypedDict):
    code: Code
    blame: Blame
    message: str


class RevisionInfo(TypedDict):
    commit: str
    url: str | None
    ref: str | None
    spec: str | None
    dirty: bool


class VariantSummary(TypedDict):
    name: str
    state: State
    phases: list[str]
    rpms: list[str]
    warnings: list[str]
    failed_in: str | None
    explanation: list[str]
    reason: NotRequired[str]  # if it is one of several, and has not succeeded
    revision: NotRequired[RevisionInfo]  # if the variant was built from git


class TaskBuilder(TypedDict):
    pool: str
    host: str
    address: str


class TaskInfo(TypedDict):
    chroot: str
    state: State
    stage: Stage | None
    waiting: str | None
    reason: ReasonInfo | None
    attempts: int
    builder: TaskBuilder | None
    kept_until: float | None
    log_idle_seconds: float | None
    started_at: float | None
    ended_at: float | None
    result_dir: str
    result_url: str
    repo_dir: str
    repo_file: str
    repo_url: str
    repo_file_url: str
    packages: list[PackageInfo]
    uninstallable: list[UninstallablePackage] | None  # None if its packages were not checked
    stages: dict[str, float]
    summary: list[VariantSummary]


class BuildInfo(TypedDict):
    id: int
    project: str
    package: str | None
    version: str | None
    submitter: str | None
    token: str | None
    labels: dict[str, str]
    devel: bool
    scratch: bool
    retry_of: int | None
    published: list[str]
    state: State
    submitted_at: float
    tasks: list[TaskInfo]


class BuildPage(TypedDict):
    builds: list[BuildInfo]
    next_before: int | None


class SpecInfo(TypedDict):
    """What a chroot's rpm makes of a spec. After an `error`, only `missing_files` is filled in."""

    name: str | None
    epoch: int | None
    version: str | None
    release: str | None
    sources: list[str]  # the expanded tags, Source0 first
    patches: list[str]
    prep: str  # the start of the expanded %prep section
    missing_files: list[str]  # the paths that the spec failed to read, relative to its source directory
    is_excluded: bool  # whether it is not meant for the chroot's architecture
    error: str | None


class ChrootEvaluation(TypedDict):
    chroot: str
    waiting: str | None
    reason: ReasonInfo | None
    specs: list[SpecInfo]  # in the order of the request's variants


class EvaluationInfo(TypedDict):
    id: int
    state: State
    chroots: list[ChrootEvaluation]


class ShellInfo(TypedDict):
    id: str
    variant: str


class ResultFile(TypedDict):
    name: str  # relative to the result directory
    size: int


class UploadInfo(TypedDict):
    id: str
    size: int


class ActionInfo(TypedDict):
    id: int
    kind: str
    project: str | None
    frontend_id: int | None
    state: State
    waiting: str | None
    error: str | None
    result: dict[str, Any]
    created_at: float


class PublishedChroot(TypedDict):
    """`repository_url` is that of the current generation, or null if the chroot is withdrawn."""

    chroot: str
    changed: bool
    repository_url: str | None
    mirrorlist_url: str
    repo_file_url: str
    uploaded_packages: int
    uploaded_bytes: int
    deleted_files: int


class PublishResult(TypedDict):
    destination: str
    public_url: str
    chroots: list[PublishedChroot]


class Event(TypedDict):
    id: str
    sequence: int
    topic: str
    body: dict[str, Any]
    created_at: float
    delivery: str
    waiting_for: list[str]  # the names of the brokers that have not confirmed it


class Resent(TypedDict):
    count: int


class PoolInfo(TypedDict):
    name: str
    driver: str
    recipe: str
    chroots: list[str]
    tags: list[str]
    capacity: int
    busy: int


HostHealth = Literal["up", "down", "paused", "unknown"]


TicketState = Literal["waiting", "in use", "set aside", "closing", "unconfirmed"]


class TicketInfo(TypedDict):
    """An open ticket of a resalloc pool."""

    id: int
    pool: str
    state: TicketState
    task: str | None
    host: str | None


class BuilderTask(TypedDict):
    build: int
    project: str
    chroot: str
    stage: Stage
    kept_until: float | None


class BuilderInfo(TypedDict):
    """One host of one pool."""

    host: str
    pool: str
    driver: str
    health: HostHealth
    disabled: bool
    capacity: int
    tasks: list[BuilderTask]
    down_since: float | None
    checked_at: float | None
    last_error: str | None
    last_error_at: float | None


class ReloadResult(TypedDict):
    applied: list[str]
    restart_required: list[str]


UsageGroup = Literal["owner", "project"]


class UsageInfo(TypedDict):
    owner: str
    project: str | None
    disk_bytes: int
    builder_seconds: float
    tasks: int
    measuring: bool


LogLevel = Literal["info", "warning", "error", "critical"]


class LogEntry(TypedDict):
    """An entry of the daemon's log. `time` is in UTC, in the format of RFC 3339."""

    time: str
    level: LogLevel
    pid: int
    project: str | None
    task: str | None
    stage: str | None
    message: str


class LogPage(TypedDict):
    entries: list[LogEntry]
    next_after: str
    has_more: bool


ChrootSource = Literal["host", "pool", "built-in", "added", "configured"]


class ChrootInfo(TypedDict):
    name: str
    source: ChrootSource
    repos: list[str]
    base: list[str]


class Overview(TypedDict):
    draining: bool
    tasks: dict[str, int]
    oldest_pending_at: float | None
    pools: list[PoolInfo]
    workers: int
    slots: int
    unsent_messages: int
    oldest_unsent_at: float | None
    problems: list[str]


class TokenInfo(TypedDict):
    name: str
    owners: list[str]
    read_only: bool
    secret: str | None


class AuditEntry(TypedDict):
    id: int
    time: float
    token: str | None
    operation: str
    project: str | None
    target: str
    outcome: str
    status: int | None


class AuditPage(TypedDict):
    entries: list[AuditEntry]
    next_before: int | None


class ProjectInfo(TypedDict):
    name: str
    origin: Literal["native", "copr"]
    private: bool
    chroots: list[str]
    side_folders: list[str]
    builds: int
    url: str


class RepositoryInfo(TypedDict):
    chroot: str
    devel: bool
    url: str
    repo_file_url: str


class ProjectDetails(ProjectInfo):
    key_url: str
    repositories: list[RepositoryInfo]


class PackageFile(TypedDict):
    """A package that a repository lists. `sha256` is None if its repodata uses another algorithm."""

    name: str
    epoch: int
    version: str
    release: str
    arch: str
    url: str
    sha256: str | None


class ProjectPackage(PackageFile):
    chroot: str
    devel: bool


class PackagePage(TypedDict):
    packages: list[ProjectPackage]
    next_after: str | None


class ChrootCheck(TypedDict):
    """The last check of a repository. Before the first, `checked_at` is None."""

    chroot: str
    current: bool
    checked_at: float | None
    chroot_known: bool  # otherwise only the dependencies on the project's own names were checked
    packages: int
    uninstallable: list[UninstallablePackage]
    error: str | None


class ProjectCheck(TypedDict):
    project: str
    devel: bool
    current: bool
    chroots: list[ChrootCheck]


class PromotedBuild(TypedDict):
    source: int
    id: int  # in the destination
    chroots: list[str]
    new: bool  # otherwise the destination already had it


class Promotion(TypedDict):
    """The result of the action. `uninstallable` is keyed by chroot, and is empty without `force`."""

    project: str
    copied: int
    builds: list[PromotedBuild]
    uninstallable: dict[str, list[UninstallablePackage]]


class ProjectPage(TypedDict):
    projects: list[ProjectInfo]
    next_after: str | None


class Problem(TypedDict):
    error: str
