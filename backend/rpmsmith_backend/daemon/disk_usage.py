"""Measures the disk usage of each project after a task or an action has changed it."""

import logging
import threading
import time
from pathlib import Path

from sqlalchemy import bindparam, select, update
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project
from rpmsmith_backend.states import State
from rpmsmith_backend.store.database import OUTAGE_ERRORS, Database, describe_cause
from rpmsmith_backend.store.tables import Action, ProjectUsage
from rpmsmith_backend.store.uploads import DAY
from rpmsmith_osutil.subprocesses import CommandError, run_command

log = logging.getLogger(__name__)

MAX_AGE = 7 * DAY  # of a measurement; another program may have changed the files
POLL_INTERVAL, MIN_PAUSE = 1, 0.05
NOTIFICATION_DELAY = 0.25  # a build sends several notifications, which then share one query
# A project is measured again only after this multiple of its last measurement's duration.
COOLDOWN_FACTOR, MIN_COOLDOWN = 20, 1
MEASURE_TIMEOUT = 6 * 3600
# du fails if a file is deleted meanwhile, and still prints the total of the others.
MEASURE_SCRIPT = 'nice du --summarize --total --block-size=1 -- "$@" | tail -n 1'
SELECT_MEASURABLE = (
    select(ProjectUsage)
    .where(
        ProjectUsage.project.not_in(bindparam("excluded", expanding=True)),
        ProjectUsage.project.not_in(select(Action.scope).filter_by(state=State.RUNNING)),
    )
    .limit(1)
)
SELECT_CHANGED = SELECT_MEASURABLE.where(ProjectUsage.change_count > 0).order_by(
    ProjectUsage.change_count.desc()
)
SELECT_EXPIRED = SELECT_MEASURABLE.where(ProjectUsage.measured_at < bindparam("oldest"))


class DiskUsageMeter:
    def __init__(self, database: Database) -> None:
        self._database, self.wake = database, threading.Event()
        self._cooldown_deadlines: dict[str, float] = {}

    def run(self) -> None:
        while True:
            self.wake.clear()
            started_at, has_measured = time.monotonic(), False
            try:
                has_measured = self.measure_next_project()
            except OUTAGE_ERRORS:
                pass  # the scheduler logs an outage
            except Exception as error:
                log.exception("Cannot measure the disk usage: %s", describe_cause(error))
                time.sleep(60)
            time.sleep(max(MIN_PAUSE, min(time.monotonic() - started_at, 60)))  # leaves the disk to others
            if not has_measured:
                time.sleep(NOTIFICATION_DELAY * self.wake.wait(POLL_INTERVAL))

    def measure_next_project(self) -> bool:
        """Return whether a project was due."""
        started_at = time.monotonic()
        with self._database.begin_read() as session:
            if not (row := self._find_due_row(session)):
                return False
        try:
            layout = self._database.installation.layout
            directories = layout.list_project_directories(Project.parse(row.project))
            size = measure_directories([layout.get_project_dir(each) for each in directories])
        except (OSError, CommandError, BadRequest, ValueError) as error:
            log.warning("Cannot measure the disk usage of %s: %s", row.project, error)
            size = row.disk_bytes
        with self._database.begin_write() as session:
            # A change during the measurement stays counted, and causes another one.
            remaining_count = ProjectUsage.change_count - row.change_count
            statement = update(ProjectUsage).filter_by(project=row.project)
            session.execute(
                statement.values(disk_bytes=size, measured_at=time.time(), change_count=remaining_count)
            )
        cooldown = max(MIN_COOLDOWN, COOLDOWN_FACTOR * (time.monotonic() - started_at))
        self._cooldown_deadlines[row.project] = started_at + cooldown
        return True

    def _find_due_row(self, session: Session) -> ProjectUsage | None:
        """Changed projects come first. An action counts as a change at its start, so its end is awaited."""
        now = time.monotonic()
        self._cooldown_deadlines = {name: end for name, end in self._cooldown_deadlines.items() if end > now}
        parameters = {"excluded": list(self._cooldown_deadlines), "oldest": time.time() - MAX_AGE}
        return session.scalar(SELECT_CHANGED, parameters) or session.scalar(SELECT_EXPIRED, parameters)


def measure_directories(directories: list[Path]) -> int:
    """Return the allocated bytes. A hard-linked file counts once, and no symbolic link is followed."""
    if not directories:
        return 0
    argv = ["sh", "-c", MEASURE_SCRIPT, "du", *map(str, directories)]
    return int(run_command(argv, timeout=MEASURE_TIMEOUT).partition(b"\t")[0])
