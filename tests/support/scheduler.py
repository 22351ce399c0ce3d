"""The real store and scheduler with no worker behind them: the caller ends the tasks."""

import time

from sqlalchemy import insert, select

from rpmsmith_backend.builds import submission
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.pools import PoolConfig
from rpmsmith_backend.config.settings import Config, Scheduling
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.scheduling.scheduler import Scheduler
from rpmsmith_backend.states import ACTIVE, State
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database, set_value
from rpmsmith_backend.store.permissions import LOCAL
from rpmsmith_backend.store.redis_client import RedisClient
from rpmsmith_backend.store.tables import Build, Task, Worker
from rpmsmith_backend.tasks import lifecycle

X86, ARM = "fedora-43-x86_64", "fedora-43-aarch64"


class SchedulerHarness:
    def __init__(self, directory, capacity=2, **rules):
        chroots = (X86, "fedora-43-i686", ARM)
        pool = PoolConfig("daemon", "any:Driver", chroots=chroots, tags=("big",), capacity=capacity)
        self.database = Database(
            Installation(directory, Config(pools=(pool,), scheduling=Scheduling(**rules)))
        )
        self.scheduler = Scheduler(self.database, RedisClient(self.database.installation))
        with self.database.begin_write() as session:
            schema.migrate(session)
            worker = Worker(
                id="w", host="elsewhere", pid=1, slots=1000, action_slots=0, pools=[pool.describe("daemon")]
            )
            worker.heartbeat_at = time.time() + 10**6
            session.add(worker)

    def submit(self, project="a/p", chroot=X86, **options):
        with self.database.begin_write() as session:
            request = BuildRequest(project, 32 * "0", [Variant("a.spec")], [chroot], **options)
            return submission.submit_build(session, request, LOCAL).id

    def run_step(self):
        """The builds that are running after one step."""
        self.scheduler.run_step()
        with self.database.begin_read() as session:
            return sorted(session.scalars(select(Task.build_id).where(Task.state.in_(ACTIVE))))

    def end(self, build_id, reason=None):
        with self.database.begin_write() as session:
            (task,) = session.get(Build, build_id).tasks
            lifecycle.mark_running(session, task)
            lifecycle.finish_task(session, task, reason)

    def cancel(self, build_id):
        with self.database.begin_write() as session:
            lifecycle.cancel_task(session, session.get(Build, build_id).tasks[0])

    def get_task(self, build_id):
        with self.database.begin_read() as session:
            return Views(session, LOCAL).describe_build(session.get(Build, build_id))["tasks"][0]

    def run_all_tasks(self):
        """Run every task that can run, and return the builds in their start order."""
        started = []
        while running := self.run_step():
            started += running
            for build in running:
                self.end(build)
        return started


def enqueue_copies(database, build_id, count, owners):
    """Queue a build many times over, much quicker than by submitting, for `owners` owners in turn."""
    with database.begin_write() as session:
        build = dict(
            session.connection().execute(select(Build.__table__).filter_by(id=build_id)).one()._mapping
        )
        task = dict(session.connection().execute(select(Task).filter_by(build_id=build_id)).one()._mapping)
        del task["id"]
        builds, tasks = [], []
        for number in range(build_id + 1, build_id + count + 1):
            owner, chroot = f"owner{number % owners}", task["chroot"]
            project = {"project": f"{owner}/p", "scope": f"{owner}/p", "owner": owner}
            builds.append(build | project | {"id": number, "idempotency_key": None})
            names = {"owner": owner, "scope": f"{owner}/p", "sandbox": f"{owner}/p--{owner}"}
            own = {"build_id": number, "key": f"{number}-{chroot}", "folder": f"{number:08}-copy"}
            tasks.append(task | names | own | {"unseen": True})
        assert task["state"] is State.PENDING
        session.connection().execute(insert(Build), builds)
        session.connection().execute(insert(Task), tasks)
        set_value(session, submission.LAST_ID, build_id + count)
