"""`/metrics` for Prometheus, and `/healthz`."""

import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.api.authentication import Reader
from rpmsmith_backend.api.context import SharedContext
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.scheduling import hosts
from rpmsmith_backend.states import UNFINISHED, Code, Stage, State
from rpmsmith_backend.store.database import OUTAGE_ERRORS, get_database_time, get_value
from rpmsmith_backend.store.permissions import Permissions
from rpmsmith_backend.store.tables import Action, Delivery, Lease, Message, ProjectUsage, Worker
from rpmsmith_backend.system import storage_health
from rpmsmith_backend.tasks import usage
from rpmsmith_backend.tasks.lifecycle import TOTALS

router = APIRouter()

VERSION = version("rpmsmith")
# Each series exists from the start, or Prometheus would miss its first increase.
OUTCOMES = sorted({(State.SUCCEEDED.value, "none"), *((code.state.value, code.blame.value) for code in Code)})


@router.get("/metrics")
def get_metrics(context: SharedContext, reader: Reader) -> Response:
    with context.database.begin_read() as session:
        text = generate_latest(_Collector(session, context.installation, reader))
    return Response(text, media_type="text/plain; version=0.0.4")


@router.api_route("/healthz", methods=["GET", "HEAD"])
def get_health(context: SharedContext) -> Response:
    """Respond with 200 if a build that is submitted now could run, and otherwise with 503."""
    installation = context.installation
    checks = {
        "database": False,
        "redis": context.redis_client.is_available(),
        "workers": False,
        "scheduler": context.scheduler.error is None,
        "storage": not storage_health.describe_storage_problem(installation),
    }
    if not context.startup_error:
        with suppress(*OUTAGE_ERRORS), context.database.begin_read() as session:
            oldest_valid_heartbeat = get_database_time(session) - installation.config.workers.lease_seconds
            query = select(Worker.paused).where(Worker.heartbeat_at > oldest_valid_heartbeat)
            pause_reasons = session.scalars(query).all()
            checks["database"] = not storage_health.describe_corruption(installation)
            checks["workers"] = bool(pause_reasons)
            checks["storage"] &= not pause_reasons or not all(pause_reasons)
    return JSONResponse(checks, 200 if all(checks.values()) else 503)


class _Collector:
    def __init__(self, session: Session, installation: Installation, reader: Permissions) -> None:
        self.session, self.installation, self.reader = session, installation, reader

    def collect(self) -> Iterator[Metric]:
        yield _create_gauge_family("build_info", "The version of rpmsmith", "version", {VERSION: 1})
        yield from self._collect_current_state()
        yield from self._collect_hosts()
        yield from self._collect_totals()
        yield from self._collect_usage()
        paths = {
            "results": self.installation.results,
            "state": self.installation.state_dir,
            "uploads": self.installation.uploads,
        }
        disks = {name: shutil.disk_usage(path) for name, path in paths.items()}
        yield _create_gauge_family(
            "disk_free_bytes", "Free space", "place", {name: disk.free for name, disk in disks.items()}
        )
        yield _create_gauge_family(
            "disk_size_bytes", "Total space", "place", {name: disk.total for name, disk in disks.items()}
        )

    def _collect_current_state(self) -> Iterator[Metric]:
        views = Views(self.session, self.reader)
        overview, resource_usage = views.get_overview(), views.resource_usage
        pools = overview["pools"]
        yield _create_gauge_family("tasks", "Unfinished tasks", "state", dict(overview["tasks"]))
        yield _create_gauge_family(
            "builders", "Capacity", "pool", {pool["name"]: pool["capacity"] for pool in pools}
        )
        yield _create_gauge_family(
            "builders_busy", "Builders in use", "pool", {pool["name"]: pool["busy"] for pool in pools}
        )
        unlabeled_gauges = {
            "queue_age_seconds": ("Age of the oldest pending task", _get_age(overview["oldest_pending_at"])),
            "draining": ("1 while the queue is draining", overview["draining"]),
            "builders_unreleased": ("Builders not yet released", views.count_rows(Lease, task_id=None)),
            "workers": ("Worker processes", overview["workers"]),
            "workers_paused": (
                "Workers paused by a storage problem",
                sum(bool(worker.paused) for worker in resource_usage.workers),
            ),
            "slots": ("Task slots of all workers", overview["slots"]),
            "actions": (
                "Unfinished actions",
                sum(views.count_rows(Action, state=state) for state in UNFINISHED),
            ),
            "outbox_waiting": ("Messages and updates not yet delivered", overview["unsent_messages"]),
            "outbox_lag_seconds": (
                "Age of the oldest undelivered message",
                _get_age(overview["oldest_unsent_at"]),
            ),
            "outbox_parked": (
                "Messages rejected permanently",
                views.count_rows(Message, delivery=Delivery.PARKED),
            ),
            "frontend_trouble": (
                "1 while the Copr frontend is unreachable",
                bool(resource_usage.origin_errors),
            ),
        }
        for name, (documentation, value) in unlabeled_gauges.items():
            yield GaugeMetricFamily(f"rpmsmith_{name}", documentation, value)

    def _collect_hosts(self) -> Iterator[Metric]:
        labels = ["pool", "host"]
        down = GaugeMetricFamily("rpmsmith_host_down", "1 while the host is down", labels=labels)
        disabled = GaugeMetricFamily("rpmsmith_host_disabled", "1 while the host is disabled", labels=labels)
        for builder in hosts.list_builders(self.session):
            down.add_metric([builder["pool"], builder["host"]], builder["health"] == "down")
            disabled.add_metric([builder["pool"], builder["host"]], builder["disabled"])
        yield from (down, disabled)

    def _collect_usage(self) -> Iterator[Metric]:
        labels = ["owner", "project"]
        disk = GaugeMetricFamily("rpmsmith_project_disk_bytes", "Space in the results tree", labels=labels)
        seconds = CounterMetricFamily(
            "rpmsmith_project_builder_seconds", "Time that ended tasks used a builder", labels=labels
        )
        for row in usage.list_usage(
            self.session, "project", self.reader.filter_readable(ProjectUsage.project)
        ):
            disk.add_metric([row["owner"], str(row["project"])], row["disk_bytes"])
            seconds.add_metric([row["owner"], str(row["project"])], row["builder_seconds"])
        yield from (disk, seconds)

    def _collect_totals(self) -> Iterator[Metric]:
        totals = Counter(get_value(self.session, TOTALS, {}))
        outcomes = CounterMetricFamily("rpmsmith_tasks_ended", "Ended tasks", labels=["state", "blame"])
        for state, blame in OUTCOMES:
            outcomes.add_metric([state, blame], totals[f"outcome {state} {blame}"])
        stages = SummaryMetricFamily(
            "rpmsmith_stage_seconds", "Time that ended tasks spent in each stage", labels=["stage"]
        )
        for stage in (stage for stage in Stage if stage is not Stage.FINISH):
            stages.add_metric([stage], totals[f"runs {stage}"], totals[f"seconds {stage}"])
        yield from (outcomes, stages)


def _create_gauge_family(name: str, documentation: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(f"rpmsmith_{name}", documentation, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _get_age(timestamp: float | None) -> float:
    return max(0, time.time() - timestamp) if timestamp else 0
