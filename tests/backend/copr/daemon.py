"""A daemon behind the fake frontend, with fake builders."""

from contextlib import contextmanager

from tests.backend.copr.builder import POOL
from tests.backend.copr.frontend import CANCELED, FAILED, IMPORTING, SUCCEEDED, Frontend
from tests.support.clients import read_log
from tests.support.daemon import DaemonHarness
from tests.support.polling import find_free_port, wait_until


class CoprDaemonHarness(DaemonHarness):
    def __init__(self, directory, frontend, poll_seconds=0.1, **config):
        self.frontend, address = frontend, f"127.0.0.1:{find_free_port()}"
        self.results_url = f"http://{address}/results"
        config = {"pools": [POOL], "listen": address, "results_url": self.results_url, **config}
        super().__init__(directory, copr=frontend.render_config(poll_seconds=poll_seconds), **config)
        self.results = self.state / "results"

    def find_task(self, job):
        """Return the daemon's task for the frontend's job, or None."""
        if self.execute_sql(f"SELECT 1 FROM tasks WHERE key = '{job.key}'"):
            chroot = job.key.partition("-")[2] or "srpm-builds"
            tasks = self.client.build(job.record["build_id"])["tasks"]
            return next((task for task in tasks if task["chroot"] == chroot), None)
        return None

    def wait_for_end(self, job):
        """Return the daemon's task, once it has ended on both sides and its updates are delivered."""
        wait_until(lambda: job.status in (FAILED, SUCCEEDED, CANCELED, IMPORTING))
        wait_until(lambda: "waiting" not in self.list_deliveries(job))
        return self.find_task(job)

    def list_deliveries(self, job):
        rows = f"SELECT delivery FROM outbox WHERE destination = 'frontend' AND task_key = '{job.key}'"
        return [delivery for (delivery,) in self.execute_sql(f"{rows} ORDER BY id")]

    def wait_for_log(self, job, text, name="builder-live.log"):
        wait_until(lambda: (task := self.find_task(job)) and text in read_log(task, name))

    def wait_for_job_gate(self, job):
        self.wait_for_log(job, "\nat the gate\n")

    def wait_for_state(self, job, state):
        wait_until(lambda: (self.find_task(job) or {}).get("state") == state)

    def wait_for_polls(self, count=3):
        expected = self.frontend.count("pending-jobs") + count
        wait_until(lambda: self.frontend.count("pending-jobs") >= expected)

    def count_starts(self, job):
        """How often copr-rpmbuild ran: it requests the task without the final slash."""
        return self.frontend.count(f"build-task/{job.key} ")

    def get_builder_directory(self):
        """Return the work directory of the only builder."""
        (sandbox_dir,) = self.list_sandboxes()
        return sandbox_dir / "box/work"


@contextmanager
def open_copr_daemon(directory, **config):
    with Frontend() as frontend, CoprDaemonHarness(directory, frontend, **config) as made:
        yield made
