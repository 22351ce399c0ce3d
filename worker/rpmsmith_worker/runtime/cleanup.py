"""Periodic jobs that remove what failed releases and dead slots have left. One process per host runs them."""

import logging
import re
import shutil
import time
from collections.abc import Callable
from functools import partial

from sqlalchemy import select

from rpmsmith_backend.projects.prune_schedule import enqueue_due_deletions
from rpmsmith_backend.states import ACTIVE
from rpmsmith_backend.store.tables import Lease, Task
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_osutil.locks import lock_file
from rpmsmith_osutil.subprocesses import CommandError
from rpmsmith_osutil.threads import start_thread
from rpmsmith_worker.builders.base import Pool
from rpmsmith_worker.context.services import WorkerServices
from rpmsmith_worker.errors import BuilderLost
from rpmsmith_worker.recipes.reuse import delete_expired_variants
from rpmsmith_worker.runtime.root_cache import CacheMaintainer
from rpmsmith_worker.runtime.shell_server import start_shell_server

log = logging.getLogger(__name__)

INTERVAL = 2
RELEASE_GRACE_PERIOD = 3  # seconds that a slot has to release its own builder


def start_cleanup(services: WorkerServices) -> None:
    def start_job(job: Callable[[], None]) -> None:
        start_thread("cleanup job", partial(_repeat_job, job))

    def start_pool_jobs(key: str) -> None:
        """The pool is looked up each time, since a reload may replace it."""
        start_job(lambda: services.pools[key].run_maintenance())
        start_job(lambda: _release_detached_leases(services.pools[key]))

    def run_jobs() -> None:
        with lock_file(services.installation.run_dir / "janitor.lock"):
            start_job(partial(_delete_unused_staging, services))
            start_job(partial(delete_expired_variants, services.database))
            start_job(partial(enqueue_due_deletions, services.database))
            start_job(CacheMaintainer(services.database).run)
            start_shell_server(services)
            known_keys = set[str]()
            while True:
                for key in services.pools.keys() - known_keys:
                    known_keys.add(key)
                    start_pool_jobs(key)
                time.sleep(INTERVAL)

    start_thread("cleanup", run_jobs)


def _repeat_job(job: Callable[[], None]) -> None:
    previous_error = ""
    while True:
        try:
            job()
            previous_error = ""
        except Exception as error:
            if str(error) != previous_error:
                is_bug = not isinstance(error, (OSError, BuilderLost, CommandError, DependencyUnavailable))
                log.warning("A cleanup job failed, and will be retried: %s", error, exc_info=is_bug)
            previous_error = str(error)
        time.sleep(INTERVAL)


def _release_detached_leases(pool: Pool) -> None:
    query = select(Lease).filter_by(task_id=None, pool=pool.key)
    query = query.where(Lease.changed_at < time.time() - RELEASE_GRACE_PERIOD)
    errors = []
    for lease in pool.database.read_with_retry(lambda session: session.scalars(query).all()):
        try:
            pool.release_and_delete(lease)
        except Exception as error:
            errors.append(error)  # one unreachable builder must not block the release of the others
    if errors:
        raise errors[0]


def _delete_unused_staging(services: WorkerServices) -> None:
    # The directories are listed before the query, so that one created meanwhile is not among them.
    staged = services.installation.list_staged_directories("*")
    if directories := [path for path in staged if re.fullmatch(r"\d+-\d+", path.name)]:
        query = select(Task.id, Task.token, Task.staging).where(Task.state.in_(ACTIVE))
        tasks = services.database.read_with_retry(lambda session: session.execute(query).all())
        used_names = {
            name for task in tasks for name in (f"{task.id}-{task.token}", f"{task.id}-0", task.staging)
        }
        for directory in directories:
            if directory.name not in used_names:
                shutil.rmtree(directory, ignore_errors=True)
