"""The SQL schema: the only source of truth about builds. A change here needs a migration."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any, ClassVar

from sqlalchemy import JSON, BigInteger, Double, Enum, ForeignKey, Index, Integer, Text, false, true
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

from rpmsmith_backend.names import Project
from rpmsmith_backend.responses import PackageInfo, PoolInfo, VariantSummary
from rpmsmith_backend.states import Code, Origin, Reason, Stage, State
from rpmsmith_backend.store.task_record import TaskRecord

NEVER_REUSE_IDS = {"sqlite_autoincrement": True}
BYTEWISE_TEXT = Text().with_variant(Text(collation="C"), "postgresql")  # sorts as SQLite does


class Table(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: BigInteger().with_variant(Integer, "sqlite"),
        float: Double,
        str: Text,
        StrEnum: Enum(StrEnum, native_enum=False, length=32, values_callable=lambda enum: [*map(str, enum)]),
    }


class Storage(StrEnum):
    DISK = "disk"  # the results tree
    PULP = "pulp"


class ProjectRow(Table):
    """A project, including its side directories."""

    __tablename__ = "projects"

    owner: Mapped[str] = mapped_column(BYTEWISE_TEXT, primary_key=True)
    name: Mapped[str] = mapped_column(BYTEWISE_TEXT, primary_key=True)
    # None: imported from the results tree while no frontend was configured, and not written to since.
    origin: Mapped[Origin | None]
    storage: Mapped[Storage] = mapped_column(default=Storage.DISK)  # as the frontend last named it
    is_private: Mapped[bool] = mapped_column(default=False, server_default=false(), index=True)
    is_resigning: Mapped[bool] = mapped_column(
        default=False
    )  # a resign action started, and none has completed

    @property
    def project(self) -> Project:
        return Project(self.owner, self.name)


def _derive_from_project(separator: str) -> Callable[[Any], str]:
    """Return a column default: the start of the new row's `project`, up to `separator`."""
    return lambda context: context.get_current_parameters()["project"].partition(separator)[0]


class Build(Table):
    """A row with a negative id is internal: it has no result directory, no message and no listing."""

    __tablename__ = "builds"
    __table_args__ = (
        Index("builds_by_project", "project", "id"),
        Index("builds_by_state", "state", "id"),
        Index("builds_by_owner", "owner", "id"),
        Index("builds_by_package", "package", "id"),
    )

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)
    project: Mapped[str]
    package: Mapped[str | None]
    version: Mapped[str | None]
    submitter: Mapped[str | None]
    state: Mapped[State] = mapped_column(default=State.PENDING)
    request: Mapped[dict[str, Any]] = mapped_column(JSON, deferred=True)
    upload: Mapped[str | None] = mapped_column(index=True)
    idempotency_key: Mapped[str | None] = mapped_column(unique=True)
    submitted_at: Mapped[float]
    owner: Mapped[str] = mapped_column(default=_derive_from_project("/"), server_default="")
    scope: Mapped[str] = mapped_column(
        default=_derive_from_project(":"), server_default=""
    )  # as `Task.scope`
    token_name: Mapped[str | None]
    retry_of: Mapped[int | None]

    label_rows: Mapped[list[Label]] = relationship(cascade="all, delete-orphan", passive_deletes=True)
    tasks: Mapped[list[Task]] = relationship(
        back_populates="build", order_by="Task.id", cascade="all, delete-orphan"
    )

    @property
    def target(self) -> Project:
        return Project.parse(self.project)

    @property
    def labels(self) -> dict[str, str]:
        return dict(sorted((row.key, row.value) for row in self.label_rows))


IS_LISTED = Build.id >= 0


class Label(Table):
    __tablename__ = "labels"
    __table_args__ = (Index("labels_by_value", "key", "value", "build_id"),)

    build_id: Mapped[int] = mapped_column(ForeignKey("builds.id", ondelete="CASCADE"), primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class Task(Table):
    """One build in one chroot."""

    __tablename__ = "tasks"
    __table_args__ = (
        Index("tasks_by_state", "state", "id"),
        Index("tasks_by_end", "ended_at"),
        Index("tasks_by_build_and_state", "build_id", "state"),
        NEVER_REUSE_IDS,
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    build_id: Mapped[int] = mapped_column(ForeignKey("builds.id"), index=True)
    key: Mapped[str] = mapped_column(index=True)  # "<build>-<chroot>", as logs and messages name it
    chroot: Mapped[str]
    directory_name: Mapped[str] = mapped_column("folder")
    timeout: Mapped[int]
    record: Mapped[TaskRecord] = mapped_column(JSON, default=dict)
    devel: Mapped[bool] = mapped_column(default=False)
    storage: Mapped[Storage] = mapped_column(default=Storage.DISK, server_default="disk")
    state: Mapped[State] = mapped_column(default=State.PENDING)

    # Scheduling.
    origin: Mapped[str] = mapped_column(default=Origin.NATIVE)
    arch: Mapped[str | None]  # None for a source build, which runs on any architecture
    owner: Mapped[str]
    scope: Mapped[str]  # the project without its suffix
    sandbox: Mapped[str]
    tags: Mapped[list[str]] = mapped_column(JSON, default=list)
    user_ssh: Mapped[bool] = mapped_column(default=False)
    rank: Mapped[int] = mapped_column(default=0)  # lowest first
    after: Mapped[int | None] = mapped_column(
        index=True
    )  # the id of an unfinished build that must succeed first
    # True until the scheduler has added the task to its PendingQueue.
    needs_queueing: Mapped[bool] = mapped_column("unseen", default=True, index=True)

    # The claim. Each assignment increments the fencing token, which invalidates every earlier claim.
    worker_id: Mapped[str | None] = mapped_column(index=True)
    token: Mapped[int] = mapped_column(default=0)
    slot: Mapped[str | None]
    pool: Mapped[str | None]
    orphaned_at: Mapped[float | None]
    crash_score: Mapped[int] = mapped_column("suspicion", default=0)
    crashes: Mapped[int] = mapped_column(default=0)
    cancel_requested: Mapped[bool] = mapped_column(default=False)

    # Progress.
    stage: Mapped[Stage] = mapped_column(default=Stage.ALLOCATE)
    # Set on entering createrepo: from then on, a repository may list the task's RPMs.
    is_committed: Mapped[bool] = mapped_column(default=False, server_default=false())
    stage_started_at: Mapped[float | None]
    attempt: Mapped[int] = mapped_column(default=0)
    outage: Mapped[str | None]  # the cause, while its stage waits for a dependency
    # The builder of the last attempt that started its build.
    builder_pool: Mapped[str | None]
    builder_host: Mapped[str | None]
    builder_address: Mapped[str | None]
    log_start: Mapped[int] = mapped_column(default=0)  # this attempt's offset in the builder's log
    deadline: Mapped[float] = mapped_column(default=0)
    # The same moment on the monotonic clock of the kernel `deadline_boot_id`.
    monotonic_deadline: Mapped[float | None]
    deadline_boot_id: Mapped[str | None]
    staging: Mapped[str | None]
    started_at: Mapped[float | None]
    ended_at: Mapped[float | None]

    # The result.
    reason_code: Mapped[Code | None]
    reason_message: Mapped[str | None]
    stages: Mapped[dict[str, float]] = mapped_column(JSON, default=dict)
    packages: Mapped[list[PackageInfo]] = mapped_column(JSON, default=list)
    summary: Mapped[list[VariantSummary]] = mapped_column(JSON, default=list)

    build: Mapped[Build] = relationship(back_populates="tasks", lazy="joined", innerjoin=True)

    @property
    def project(self) -> Project:
        return self.build.target

    @property
    def release_build_id(self) -> int:
        """The id in its %autorelease, which all variants share, whichever task builds them."""
        return self.record.get("release_build_id", self.build_id)

    @property
    def is_internal(self) -> bool:
        return self.build_id < 0

    @property
    def reason(self) -> Reason | None:
        return Reason(self.reason_code, self.reason_message or "") if self.reason_code else None

    @reason.setter
    def reason(self, reason: Reason | None) -> None:
        self.reason_code, self.reason_message = (reason.code, reason.message) if reason else (None, None)


class Lease(Table):
    """A builder. The row is written before the builder is requested, and deleted after it is released."""

    __tablename__ = "leases"

    id: Mapped[str] = mapped_column(primary_key=True)
    task_id: Mapped[int | None] = mapped_column(unique=True)  # None: the builder must be released
    pool: Mapped[str]
    handle: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict)  # opaque, except to the driver
    changed_at: Mapped[float]
    kept_until: Mapped[float | None]  # see tasks/kept_builders.py

    def detach(self, changed_at: float) -> None:
        """A cleanup job releases the builder once a grace period has passed since `changed_at`."""
        self.task_id, self.kept_until, self.changed_at = None, None, changed_at


class Worker(Table):
    """A worker process. Its claims on tasks and actions are valid for as long as this row exists."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str]
    pid: Mapped[int]
    slots: Mapped[int]
    action_slots: Mapped[int]
    pools: Mapped[list[PoolInfo]] = mapped_column(JSON)
    # By pool name, the hosts of each pool that lists them. See `scheduling.hosts.list_pool_hosts`.
    pool_hosts: Mapped[dict[str, list[str]]] = mapped_column(JSON, default=dict, server_default="{}")
    paused: Mapped[str | None]  # the reason why it accepts no new task
    heartbeat_at: Mapped[float]


class HostRow(Table):
    """The state of a host that builders run on, which all pools share. A new host has no row."""

    __tablename__ = "hosts"

    name: Mapped[str] = mapped_column(primary_key=True)
    is_disabled: Mapped[bool] = mapped_column(default=False)
    down_since: Mapped[float | None]
    suspended_until: Mapped[float] = mapped_column(default=0)  # no task and no check uses it before then
    checked_at: Mapped[float | None]
    last_error: Mapped[str | None]
    last_error_at: Mapped[float | None]
    # Of a worker host that has stopped sending heartbeats: the local pools that it served.
    lost_pools: Mapped[list[PoolInfo]] = mapped_column(JSON, default=list)


class ProjectUsage(Table):
    """A project's running totals, including its side directories. The row outlasts the project."""

    __tablename__ = "project_usage"

    project: Mapped[str] = mapped_column(BYTEWISE_TEXT, primary_key=True)  # as `Task.scope`
    owner: Mapped[str] = mapped_column(BYTEWISE_TEXT)
    task_count: Mapped[int] = mapped_column(default=0)
    builder_seconds: Mapped[float] = mapped_column(default=0)
    disk_bytes: Mapped[int] = mapped_column(default=0)
    measured_at: Mapped[float] = mapped_column(default=0, index=True)
    # The tasks and actions whose files `disk_bytes` may not include yet.
    change_count: Mapped[int] = mapped_column(default=0, index=True)


class Action(Table):
    """Work on the results tree. Actions that share a project run in the order of their ids."""

    __tablename__ = "actions"
    __table_args__ = (
        Index("actions_by_scope", "state", "scope", "id"),
        Index("actions_by_source", "state", "source", "id"),
        NEVER_REUSE_IDS,
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    frontend_id: Mapped[int | None] = mapped_column(unique=True)
    arguments: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict)  # see projects/action_types.py
    owner: Mapped[str]
    scope: Mapped[str]
    source: Mapped[str | None]  # a second project that it reads
    storage: Mapped[Storage | None]  # of both projects, if the frontend has named it
    # False if its requester may not change `source`: then it delays that project only while it runs.
    is_queued_in_source: Mapped[bool] = mapped_column(default=True, server_default=true())
    exclusive: Mapped[bool] = mapped_column(default=False)  # never concurrent with a task of its project
    build_id: Mapped[int | None]  # a build that must finish first
    rank: Mapped[int] = mapped_column(default=0)
    state: Mapped[State] = mapped_column(default=State.PENDING)
    worker_id: Mapped[str | None]
    token: Mapped[int] = mapped_column(default=0)
    slot: Mapped[str | None]
    crash_count: Mapped[int] = mapped_column(default=0, server_default="0")
    outage: Mapped[str | None]  # the cause, from its postponement until it ends
    outage_count: Mapped[int] = mapped_column(default=0, server_default="0")
    retry_at: Mapped[float] = mapped_column(default=0, server_default="0")
    # Of a failed action with a `frontend_id`: the frontend has its result, and the row stays for a retry.
    is_reported: Mapped[bool] = mapped_column(default=False, server_default=false())
    error: Mapped[str | None]
    result: Mapped[dict[str, Any]] = mapped_column(JSON, default=dict)
    created_at: Mapped[float]


class Delivery(StrEnum):
    WAITING = "waiting"
    SENT = "sent"
    RECORDED = "recorded"  # no broker was configured
    PARKED = "parked"  # permanently rejected


class Message(Table):
    """The outbox. A row is written in the transaction of the change that it reports."""

    __tablename__ = "outbox"
    __table_args__ = (Index("outbox_by_delivery", "delivery", "destination", "id"), NEVER_REUSE_IDS)

    id: Mapped[int] = mapped_column(primary_key=True)
    uuid: Mapped[str]
    destination: Mapped[str]
    build_id: Mapped[int] = mapped_column(index=True)  # 0 unless it is about a build
    task_key: Mapped[str]  # empty unless it is ordered with that task's updates to a frontend
    scope: Mapped[str] = mapped_column(default="", server_default="")  # the project that it is about
    topic: Mapped[str]
    body: Mapped[dict[str, Any]] = mapped_column(JSON)
    delivery: Mapped[Delivery]
    tries: Mapped[int] = mapped_column(default=0)
    # The time of the last attempt that may have reached the frontend.
    uncertain_since: Mapped[float | None] = mapped_column("doubted_at")
    error: Mapped[str | None]
    created_at: Mapped[float]

    pending_deliveries: Mapped[list[PendingDelivery]] = relationship(passive_deletes=True)


class PendingDelivery(Table):
    """A bus message that `broker` has not confirmed. The message is `waiting` until it has no such row."""

    __tablename__ = "pending_deliveries"

    broker: Mapped[str] = mapped_column(primary_key=True)
    message_id: Mapped[int] = mapped_column(
        ForeignKey("outbox.id", ondelete="CASCADE"), primary_key=True, index=True
    )
    has_failed: Mapped[bool] = mapped_column(default=False, server_default=false())


class PackageListRow(Table):
    """A repository, as of the last time that its packages were recorded and announced."""

    __tablename__ = "package_lists"
    __table_args__ = (Index("package_lists_by_repository", "project", "chroot", "devel", unique=True),)

    id: Mapped[int] = mapped_column(primary_key=True)
    project: Mapped[str]
    scope: Mapped[str] = mapped_column(index=True)
    chroot: Mapped[str]
    devel: Mapped[bool]
    chroot_url: Mapped[str]  # ends with a slash; the hrefs of both repositories are relative to it
    revision: Mapped[str]  # the checksum of the repodata's primary file
    delivery: Mapped[Delivery | None]  # of its last message; None if no consumer is known to have the list
    last_check: Mapped[dict[str, Any] | None] = mapped_column(JSON, deferred=True)  # see package_checks


class ListedPackage(Table):
    __tablename__ = "listed_packages"
    __table_args__ = (Index("listed_packages_by_name", "list_id", "name", "arch", "version_key", "href"),)

    list_id: Mapped[int] = mapped_column(ForeignKey("package_lists.id"), primary_key=True)
    href: Mapped[str] = mapped_column(BYTEWISE_TEXT, primary_key=True)
    name: Mapped[str] = mapped_column(BYTEWISE_TEXT)
    epoch: Mapped[int]
    version: Mapped[str]
    release: Mapped[str]
    arch: Mapped[str] = mapped_column(BYTEWISE_TEXT)
    sha256: Mapped[str | None]  # None if another program indexed it with another algorithm
    version_key: Mapped[str] = mapped_column(BYTEWISE_TEXT)  # sorts as rpm compares versions


class PulpPackage(Table):
    """An RPM of a build that is published in Pulp. A newer build's RPM with its file name shadows it."""

    __tablename__ = "pulp_packages"
    __table_args__ = (Index("pulp_packages_by_file_name", "repository", "file_name"),)

    repository: Mapped[str] = mapped_column(BYTEWISE_TEXT, primary_key=True)  # OWNER/DIRNAME/CHROOT
    build_id: Mapped[int] = mapped_column(primary_key=True)
    file_name: Mapped[str] = mapped_column(primary_key=True)
    prn: Mapped[str]  # Pulp's identifier of the file


class Token(Table):
    __tablename__ = "tokens"

    name: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    owners: Mapped[list[str]] = mapped_column(JSON)
    is_read_only: Mapped[bool] = mapped_column(default=False, server_default=false())


class AuditRow(Table):
    __tablename__ = "audit_log"
    __table_args__ = (
        Index("audit_log_by_owner", "owner", "id"),
        Index("audit_log_by_scope", "scope", "id"),
        NEVER_REUSE_IDS,
    )

    id: Mapped[int] = mapped_column(primary_key=True)
    created_at: Mapped[float]
    token_name: Mapped[str | None]
    operation: Mapped[str]
    target: Mapped[str]
    owner: Mapped[str | None]
    scope: Mapped[str | None]
    outcome: Mapped[str]
    status: Mapped[int | None]  # of the response to a request that changed nothing
    action_id: Mapped[int | None] = mapped_column(index=True)


class KeyValueEntry(Table):
    """A named value, such as the last build id or whether the queue is draining."""

    __tablename__ = "facts"

    name: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[Any] = mapped_column(JSON)
