"""The stages that need a builder: allocate, build and download. They share one SSH connection."""

import errno
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from sqlalchemy.orm import Session

from rpmsmith_backend.config.pools import CPU_COUNT
from rpmsmith_backend.layout import BUILD_INFO, BUILDER_LOG
from rpmsmith_backend.states import Code, Reason, Stage, State
from rpmsmith_backend.store.tables import Lease, Task
from rpmsmith_backend.tasks import lifecycle
from rpmsmith_osutil.files import sync_tree
from rpmsmith_worker.builders.local import LocalPool
from rpmsmith_worker.claims.claim import Change
from rpmsmith_worker.claims.deadline import load_deadline, store_deadline
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.disk_reserve import BuilderDisk, ResultSpace
from rpmsmith_worker.errors import BuilderLost, ConnectionLost, TaskEnded
from rpmsmith_worker.origins.base import TaskOrigin
from rpmsmith_worker.pipeline.builder_release import release_builder
from rpmsmith_worker.pipeline.builder_retention import is_keep_requested
from rpmsmith_worker.pipeline.rpm_inspection import RpmInspection, has_checked_rpms
from rpmsmith_worker.pipeline.start_limiter import StartLimiter
from rpmsmith_worker.recipes.base import JobRequest, RecipeResult
from rpmsmith_worker.recipes.download import download_files
from rpmsmith_worker.recipes.selection import create_recipe
from rpmsmith_worker.remote import transfer
from rpmsmith_worker.remote.job import CONTROL_FILES, TICK_INTERVAL, Job, LiveLog
from rpmsmith_worker.remote.ssh import SshConnection

RECONNECT_DELAYS = (0, 2, 10)  # seconds; a stable connection resets the sequence
STABLE_DURATION = (
    60  # seconds after which a connection counts as stable, and its task as not crashing workers
)
REQUEST_POLL_INTERVAL = 10  # seconds
MAX_FULL_DISK_COUNT = 5  # attempts that fail on a full disk, and do not count towards limits.attempts
# Seconds past the deadline for reading the job's state, and for copying the log of a job that has ended.
STATE_GRACE_PERIOD, LOG_GRACE_PERIOD = 3, 600

_start_limiter = StartLimiter(permit_count=2 * max(CPU_COUNT, 2), permit_lifetime=5)


class BuildStages:
    def __init__(self, context: TaskContext, origin: TaskOrigin, inspection: RpmInspection) -> None:
        self._inspection = inspection
        self.context, self.origin, self.log = context, origin, context.log
        self.claim, self.cancellation = context.claim, context.cancellation
        self.limits = context.services.installation.config.limits
        self.pool = context.pool
        self.lease = self.claim.find_lease()
        self.recipe = create_recipe(context, self.pool)
        self._disk = BuilderDisk(context.services.installation)
        self._exit_stack, self._needs_builder = ExitStack(), True
        self._connection: SshConnection | None = None
        self._job_result: tuple[int, LiveLog] | None = None  # the exit status and the log of an ended job
        self._has_logged_start = context.task.state is not State.STARTING
        self._follow_count, self._following_since, self._checked_at = 0, 0.0, time.monotonic()

    def close(self) -> None:
        self._connection = None
        self._exit_stack.close()

    def allocate_builder(self) -> Change[Task]:
        is_on_this_host = isinstance(self.pool, LocalPool)
        with _start_limiter.hold_permit(self.cancellation) if is_on_this_host else nullcontext():
            return self._prepare_builder()

    def _prepare_builder(self) -> Change[Task]:
        if self.lease:  # of an earlier attempt, or of an earlier slot
            release_builder(self.context, keep_reservation=True)
        if self.cancellation.run(self.recipe.prepare_attempt):
            self.log.info("An earlier build or attempt has built everything, so no builder is needed")
            self._needs_builder = False
            return self._create_start_change(None, 0)
        if self.pool.local and self._disk.is_full():
            raise OSError(errno.ENOSPC, "the builders' disk is full")
        requirements = replace(
            self.recipe.get_requirements(),
            attempt=self.context.task.attempt or 1,
            retry_during_outage=self.context.retry_during_outage,
            log=self.log,
        )
        if self.recipe.uses_project_repositories:
            self.context.ensure_repositories()
        self.log.info("Trying to allocate VM")
        self.lease = lease = Lease(
            id=secrets.token_hex(8),
            task_id=self.context.task.id,
            pool=self.pool.key,
            handle={},
            changed_at=time.time(),
        )
        self.claim.attach_lease(lease)
        host = self.pool.acquire(lease, requirements, self.cancellation)
        self.log.info(f"Allocated host {host.label}, hostname={host.address}")
        self.log.info("Allocating ssh connection to builder")
        connection = self._connect(lease)
        self.log.info("Checking that builder machine is OK")
        self.recipe.check_builder(connection)
        self.origin.wait_until_available()
        self.recipe.grant_user_access(
            lambda: self.pool.connect_as_root(lease, self.cancellation), host.address
        )
        upload = self.recipe.get_upload_archive()
        transfer.send_files(connection, CONTROL_FILES | self.recipe.create_job_files(), upload=upload)
        return self._create_start_change(host.address, self._start_result_files(host.address))

    def _create_start_change(self, address: str | None, log_start: int) -> Change[Task]:
        self.log.info(self.origin.running_message)
        self.recipe.summary = self.recipe.create_initial_summary()

        def mark_running(session: Session, task: Task) -> None:
            task.builder_address, task.log_start, task.summary = address, log_start, self.recipe.summary
            store_deadline(task, task.timeout + self.recipe.extra_timeout)
            if task.state is State.STARTING:
                lifecycle.mark_running(session, task)

        return mark_running

    def follow_build(self) -> None:
        if not self._has_logged_start:
            self._has_logged_start = True
            self.context.log_bus_event("build.start")
            self.context.log_bus_event("chroot.start")
        if not self._needs_builder:
            return
        if self._connection:
            self.log.info(f"Starting remote build: {self.recipe.describe_command()}")
        with self._stop_builder_on_end():
            self._job_result = self._run_connected(self._follow_job)

    def download_results(self) -> Change[Task]:
        self.context.services.rpm_parsers.start_parsers()  # they have stopped during a long build
        if self._needs_builder:
            return self._run_connected(self._download_results)
        space = ResultSpace(self.context.services.installation, self.context.result_dir)
        live_log = LiveLog(self.context.result_dir / BUILDER_LOG, 0, self.limits.log_size, space)
        return self._store_result(self._collect_results(self._create_download_dir(), 0, live_log))

    def handle_builder_loss(self, error: BuilderLost) -> Change[Task]:
        """Return the change that starts another attempt, or raise TaskEnded after the last one."""
        if self._connection and (message := self.pool.describe_full_disk(self._connection)):
            raise TaskEnded(Code.DISK_FULL, message)
        self.close()
        self.cancellation.check()
        if self._own_lease and (reason := self.pool.get_stop_reason(self._own_lease)):
            raise TaskEnded(reason.code, reason.message)
        attempt = self.context.task.attempt
        self.log.error(f"Re-try request for task on '{self.pool.config.name}': {error}")
        if self._own_lease:
            self.pool.report_loss(self._own_lease, error)
        full_disk_count = self.context.task.record.get("full_disk_count", 0)
        if self._has_met_full_disk():
            if (full_disk_count := full_disk_count + 1) > MAX_FULL_DISK_COUNT:
                raise TaskEnded(
                    Code.DISK_FULL, f"The builders' disk was full during {full_disk_count} attempts"
                )
        elif attempt - full_disk_count >= self.limits.attempts:
            raise TaskEnded(error.code, f"{attempt} builders were tried without success. The last: {error}")
        self._follow_count, self._job_result = 0, None
        self.log.info(f"Retry #{attempt} (on other host)")

        def start_attempt(_: Session, task: Task) -> None:
            task.attempt, task.summary = attempt + 1, []
            task.record = task.record | {"full_disk_count": full_disk_count}

        return start_attempt

    @property
    def _own_lease(self) -> Lease | None:
        """The lease, unless the task has moved to another pool."""
        return self.lease if self.lease and self.lease.pool == self.pool.key else None

    def _has_met_full_disk(self) -> bool:
        """If so, any write on the builder may have failed, whatever the package does."""
        return bool(self.pool.local and self.lease and self._disk.was_full_since(self.lease.changed_at))

    @contextmanager
    def _stop_builder_on_end(self) -> Iterator[None]:
        """Kill a build that has to end before its reason is stored, which waits while the disk is full."""

        def stop_builder(error: Exception | None) -> None:
            if isinstance(error, TaskEnded) and self._own_lease:
                if error.reason.code is Code.TIMEOUT and is_keep_requested(self.context):
                    return  # the finish stage stops only the job
                self.pool.stop_builder(self._own_lease, error.reason)

        try:
            with self.cancellation.call_on_interrupt(lambda: stop_builder(self.cancellation.error)):
                yield
        except TaskEnded as error:
            stop_builder(error)
            raise

    def _start_result_files(self, address: str) -> int:
        """Return the offset at which this attempt starts in the builder's log."""
        task, result_dir = self.context.task, self.context.result_dir
        self.log.info("Filling build.info file with builder info")
        (result_dir / BUILD_INFO).write_text(f"build_id={task.build_id}\nbuilder_ip={address}")
        with (result_dir / BUILDER_LOG).open("ab") as live_log:
            if live_log.tell():
                live_log.write(f"\n==> attempt {task.attempt}, on another builder\n".encode())
            return live_log.tell()

    def _connect(self, lease: Lease) -> SshConnection:
        self._connection = self._exit_stack.enter_context(self.pool.connect(lease, self.cancellation))
        return self._connection

    def _run_connected[T](self, operation: Callable[[SshConnection], T]) -> T:
        """Call `operation` on the open connection, and again on a new one after each ConnectionLost."""
        if self._connection:
            with suppress(ConnectionLost):
                return operation(self._connection)
        if not self.lease or self.lease.pool != self.pool.key:
            raise BuilderLost(f"task {self.context.task.key} has no lease in pool {self.pool.key}")
        delays = list(RECONNECT_DELAYS)
        while True:
            self.close()
            self.cancellation.sleep(delays.pop(0))
            self.log.info("Attaching to the build again")
            connected_at = time.monotonic()
            try:
                return operation(self._connect(self.lease))
            except ConnectionLost as error:
                self.log.warning(str(error))
                was_stable = time.monotonic() - connected_at > STABLE_DURATION + self.pool.idle_timeout
                if was_stable and self.context.task.stage is Stage.BUILD:
                    delays = list(RECONNECT_DELAYS)
                if not delays:
                    raise

    def _follow_job(self, connection: SshConnection) -> tuple[int, LiveLog]:
        """Start the job unless it has been started, and copy its log until it exits."""
        task = self.context.task
        result_dir = self.context.result_dir
        space = ResultSpace(self.context.services.installation, result_dir)
        live_log = LiveLog(result_dir / BUILDER_LOG, task.log_start, self.limits.log_size, space)
        job = Job(connection, live_log, self.pool.idle_timeout)
        deadline = load_deadline(task, task.timeout + self.recipe.extra_timeout)
        timeout = TaskEnded(Code.TIMEOUT, f"The build was stopped at its timeout of {task.timeout} seconds")

        def poll_build() -> None:
            if time.monotonic() > deadline:
                raise timeout
            if time.monotonic() - self._checked_at > TICK_INTERVAL:
                self._check_progress()

        served_at = time.monotonic()

        def serve_requests(requests: JobRequest = JobRequest.ANY) -> None:
            nonlocal served_at
            self.recipe.serve_requests(connection, poll_build, requests)
            if requests is JobRequest.ANY:
                served_at = time.monotonic()

        def handle_output(data: bytes) -> None:
            if requests := self.recipe.process_output(data):
                serve_requests(requests)

        def handle_tick() -> None:
            self._check_progress()
            # The announcement of a request is missed past the log's limit, or if the builder's disk is full.
            if (
                live_log.position >= live_log.head_size
                or time.monotonic() - served_at > REQUEST_POLL_INTERVAL
            ):
                serve_requests()

        # The build can block any command on its builder. A job that ended while no slot followed it has
        # not timed out, so a slot that attaches late gets the time to read its state.
        remaining_time = deadline - time.monotonic()
        time_limit = remaining_time + STATE_GRACE_PERIOD if remaining_time > 0 else self.pool.idle_timeout
        with self.cancellation.interrupt_after(time_limit, timeout):
            job.start()
            self._follow_count, self._following_since = self._follow_count + 1, time.monotonic()
            self.log.info(f"Downloading the builder-live.log file, attempt {self._follow_count}")
            if live_log.position:  # a request may have been announced over the previous connection
                serve_requests()
            if (status := job.follow(handle_output, handle_tick, deadline)) is None:
                raise timeout
        with self.cancellation.interrupt_after(
            max(0, deadline - time.monotonic()) + LOG_GRACE_PERIOD, timeout
        ):
            job.copy_remainder()
        return status, live_log

    def _check_progress(self) -> None:
        assert self.lease
        self._checked_at = time.monotonic()
        self.pool.check_builder(self.lease)
        self.recipe.refresh_summary()
        task = self.context.task
        is_cleared = bool(task.crash_score) and time.monotonic() - self._following_since > STABLE_DURATION
        if is_cleared or self.recipe.summary != task.summary:
            self.claim.set_summary(self.recipe.summary, reset_crash_score=is_cleared)

    def _download_results(self, connection: SshConnection) -> Change[Task]:
        status, live_log = self._job_result or self._follow_job(connection)
        self.log.info("Downloading results from builder")
        download_dir = self._create_download_dir()
        space = download_files(
            self.context, connection, self.recipe.results_directory, download_dir, has_failed=status != 0
        )
        result = self._collect_results(download_dir, status, live_log)
        if not (result.reason and result.reason.code is Code.BUILD_FAILED):
            space.require_all_files()
        is_failed = result.reason and result.reason.code in (Code.BUILD_FAILED, Code.NO_PACKAGES)
        if result.reason and result.reason.code.state is State.FAILED and self._has_met_full_disk():
            raise BuilderLost("the build failed while the builders' disk was full")
        if is_failed and (message := self.pool.describe_full_disk(connection)):
            result.reason = Reason(Code.DISK_FULL, message)
        return self._store_result(result)

    def _create_download_dir(self) -> Path:
        shutil.rmtree(self.context.own_staging_dir, ignore_errors=True)
        (download_dir := self.context.own_staging_dir / ".downloaded").mkdir(parents=True)
        return download_dir

    def _collect_results(self, download_dir: Path, status: int, live_log: LiveLog) -> RecipeResult:
        result = self.cancellation.run(
            lambda: self.recipe.collect_results(download_dir, download_dir.parent, status, live_log)
        )
        shutil.rmtree(download_dir)
        return result

    def _store_result(self, result: RecipeResult) -> Change[Task]:
        staging_dir = self.context.own_staging_dir
        if not result.reason and has_checked_rpms(self.context.task):
            self._inspection.start(staging_dir)
        # The builder, which has the only other copy, is released next.
        self.cancellation.run(lambda: sync_tree(staging_dir))

        def store_result(_: Session, task: Task) -> None:
            task.staging, task.summary = staging_dir.name, result.summary
            task.reason = result.reason and TaskEnded(result.reason.code, result.reason.message).reason
            task.record = task.record | result.record

        return store_result
