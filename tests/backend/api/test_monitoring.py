"""/metrics and /healthz, and the alert rules that read them."""

import re
import subprocess

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import ROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.services import Redis
from tests.support.specs import GATED, render_spec

RULES = ROOT / "conf/prometheus-alerts.yml"
# For each alert, the series (one sample per minute) that make it fire.
ALERT_SERIES = {
    "RpmsmithDown": {'up{job="rpmsmith"}': "0x400"},
    "RpmsmithHasNoWorker": {"rpmsmith_workers": "0x400"},
    "RpmsmithQueueIsSlow": {"rpmsmith_queue_age_seconds": "0+60x400", "rpmsmith_draining": "0x400"},
    "RpmsmithIsStillDraining": {"rpmsmith_queue_age_seconds": "0+60x400", "rpmsmith_draining": "1x400"},
    "RpmsmithInfrastructureFailures": {
        'rpmsmith_tasks_ended_total{state="failed",blame="infrastructure"}': "0+1x400",
        'rpmsmith_tasks_ended_total{state="succeeded",blame="none"}': "0+10x400",
    },
    "RpmsmithOutboxLags": {"rpmsmith_outbox_lag_seconds": "0+60x400"},
    "RpmsmithMessagesAreParked": {"rpmsmith_outbox_parked": "1x400"},
    "RpmsmithFrontendIsAway": {"rpmsmith_frontend_trouble": "1x400"},
    "RpmsmithBuildersAreNotReleased": {"rpmsmith_builders_unreleased": "1x400"},
    "RpmsmithDiskIsFilling": {"rpmsmith_disk_free_bytes": "9x400", "rpmsmith_disk_size_bytes": "100x400"},
    "RpmsmithWorkersArePaused": {"rpmsmith_workers_paused": "1x400"},
    "RpmsmithHostIsDown": {
        'rpmsmith_host_down{host="dead"}': "1x400",
        'rpmsmith_host_down{host="in repair"}': "1x400",
        'rpmsmith_host_disabled{host="dead"}': "0x400",
        'rpmsmith_host_disabled{host="in repair"}': "1x400",
    },
}


def get_samples(http_daemon):
    families = text_string_to_metric_families(http_daemon.get("/metrics").body.decode())
    return {
        " ".join([sample.name.removeprefix("rpmsmith_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_and_health_follow_the_daemon(tmp_path):
    config = {"host_name": "here", "pools": [{"name": "one", "capacity": 1}]}
    with Redis() as redis, HttpDaemonHarness(tmp_path, redis_url=redis.url, **config) as http_daemon:
        assert get_samples(http_daemon.start())["tasks_ended_total package failed"] == 0
        gated, failing = (
            http_daemon.submit(render_spec(build=GATED)),
            http_daemon.submit(render_spec(build="false")),
        )
        http_daemon.wait_for_gate(gated)
        metrics = get_samples(http_daemon)
        assert [metrics[name] for name in ("tasks running", "tasks pending", "builders_busy one@here")] == [
            1,
            1,
            1,
        ]
        assert metrics["queue_age_seconds"] > 0
        http_daemon.open_gate()
        tasks = http_daemon.wait(gated), http_daemon.wait(failing)
        http_daemon.client.delete(failing)
        metrics = get_samples(http_daemon)
        assert metrics["tasks_ended_total none succeeded"] == metrics["tasks_ended_total package failed"] == 1
        assert (metrics["queue_age_seconds"], metrics["stage_seconds_count sign"]) == (0, 1)
        assert metrics["stage_seconds_sum build"] == sum(task["stages"]["build"] for task in tasks)

        assert metrics["host_down here one"] == metrics["host_disabled here one"] == 0
        assert metrics["project_builder_seconds_total acme acme/tools"] == pytest.approx(
            sum(task["stages"][stage] for task in tasks for stage in ("build", "download")), abs=0.001
        )
        wait_until(lambda: get_samples(http_daemon)["project_disk_bytes acme acme/tools"])

        text = http_daemon.get("/metrics").body.decode()
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
        names = set(re.findall(r"^rpmsmith_\w+", text, re.MULTILINE))
        assert set(re.findall(r"rpmsmith_\w+", RULES.read_text())) <= names
        manual = (ROOT / "docs/monitoring.md").read_text()
        assert {name for name in names if name not in manual} == set()

        assert http_daemon.get("/healthz").status == 200
        redis.stop()
        health = http_daemon.get("/healthz")
        assert (health.status, health.json()) == (
            503,
            {"database": True, "redis": False, "workers": True, "scheduler": True, "storage": True},
        )
        redis.start()
        wait_until(lambda: http_daemon.get("/healthz").status == 200)

        http_daemon.execute_sql("ALTER TABLE tasks RENAME COLUMN unseen TO missing")
        wait_until(lambda: http_daemon.get("/healthz").json()["scheduler"] is False)
        assert http_daemon.get("/healthz").status == 503
        http_daemon.execute_sql("ALTER TABLE tasks RENAME COLUMN missing TO unseen")
        wait_until(lambda: http_daemon.get("/healthz").status == 200)
        assert http_daemon.read_daemon_log().count("Cannot schedule: no such column") == 1


def test_each_alert_fires_only_for_its_own_series(tmp_path):
    (group,) = yaml.safe_load(RULES.read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(ALERT_SERIES)
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "390m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
                }
            ],
        }
        for alert, series in ALERT_SERIES.items()
    ]
    test_file = {"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": tests}
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(test_file))
    subprocess.run(["promtool", "test", "rules", tmp_path / "tests.yml"], check=True)
