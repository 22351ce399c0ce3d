"""Upgrading from the release that has schema 0001. Its own code, from git history, writes the state."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.pool import NullPool

from tests.support.clients import install_packages, is_signed, list_locations, read_log
from tests.support.daemon import CHROOT, ROOT
from tests.support.polling import find_free_port, wait_until
from tests.support.replay import read_local_repositories, replay_changes, select_bodies
from tests.support.results_trees import (
    COMPS,
    find_repo_file,
    list_published_directories,
    list_record_types,
    publish_builds,
    set_age,
)
from tests.support.services import PostgreSQL
from tests.support.specs import GATED, render_spec

RELEASE_COMMIT = "7fe5e24"
PACKAGES = ("backend", "cli", "createrepo", "migrations", "signer", "worker")
RELEASE_ACTION_KINDS = (
    *("branch", "create_key", "delete_build", "delete_builds", "delete_chroot", "delete_project"),
    *("extend_keys", "fork", "prune", "prune_round", "regenerate", "resign", "set_comps"),
)
NEXT_CHROOT = "fedora-44-x86_64"
# Enqueues the kinds of action that the API cannot request. It uses the old release's names.
ENQUEUE_SCRIPT = """
import json, os, sys
from pathlib import Path
from rpmsmith_backend import actions
from rpmsmith_backend.config import load_config
from rpmsmith_backend.copr import orders
from rpmsmith_backend.database import Database, remember
from rpmsmith_backend.site import Site

site = Site(Path(os.environ["RPMSMITH_STATE_DIR"]), load_config(Path(os.environ["RPMSMITH_CONFIG"])))
data = {"ownername": "old", "projectname": "tree", "project_dirname": "tree"}
data["chroot_builddirs"] = {sys.argv[1]: ["00000002-devonly"]}
with Database(site).writing() as session:
    for record in ({"action_type": 5}, {"action_type": 0, "object_type": "build", "object_id": 2}):
        (order,) = orders.read({**record, "data": json.dumps(data)}, None)
        actions.add(session, order.kind, order.project, order.arguments)
    remember(session, "daily actions", 1)
    actions.add_daily(session)
"""


@pytest.fixture(scope="module")
def old_python_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, *PACKAGES], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    return os.pathsep.join(str(directory / package) for package in PACKAGES)


@pytest.fixture(params=["sqlite", "postgresql"])
def database_config(request):
    with PostgreSQL() if request.param == "postgresql" else nullcontext() as server:
        yield {"database_url": server.url} if server else {}


def run_query(daemon, statement):
    url = daemon.config.get("database_url", f"sqlite:///{daemon.state}/db/rpmsmith.sqlite")
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool)
    with engine.connect() as connection:
        return connection.execute(text(statement)).all()


def test_an_upgrade_resumes_a_running_build_and_runs_every_kind_of_pending_action(
    database_config, create_daemon, old_python_path, tmp_path
):
    daemon = create_daemon(**database_config, prune={"days": 14})
    results, new_env = daemon.state / "results", daemon.env
    for name in ("old/tree", "old/deleted"):
        for chroot in (CHROOT, NEXT_CHROOT):
            publish_builds(results / name / chroot, "00000001-hello", "00000002-devonly")
    expired_dir = results / "old/unclaimed/srpm-builds/00000001"
    expired_dir.mkdir(parents=True)
    set_age(expired_dir, days=30)

    daemon.env = {**new_env, "PYTHONPATH": old_python_path}
    daemon.start()
    kept, deleted, failed = (
        daemon.client.wait(daemon.submit(spec))["id"]
        for spec in (render_spec("kept"), render_spec("deleted"), render_spec("failed", build="exit 1"))
    )
    daemon.wait_for_gate(running := daemon.submit(render_spec("running", build=GATED)))
    old_key = tmp_path / "old.asc"
    old_key.write_bytes((results / "acme/tools/pubkey.gpg").read_bytes())
    daemon.stop()
    daemon.configure(workers={"slots": 0})  # so that the actions stay pending
    daemon.start()
    daemon.client.call("PUT", f"/projects/acme/tools/chroots/{CHROOT}/comps", content=COMPS)
    for method, path, body, query in (
        ("DELETE", f"/builds/{deleted}", None, {}),
        ("POST", "/projects/acme/tools/resign", None, {"rotate": True}),
        ("POST", "/projects/acme/tools/regenerate", {}, {}),
        ("POST", "/projects/acme/tools/branch", {"source": CHROOT, "destination": NEXT_CHROOT}, {}),
        ("POST", "/projects/acme/tools/fork", {"destination": "acme/fork"}, {}),
        ("POST", "/projects/acme/tools/prune", {"days": 1}, {}),
        ("DELETE", "/projects/old/tree", None, {"chroot": NEXT_CHROOT}),
        ("DELETE", "/projects/old/deleted", None, {}),
    ):
        daemon.client.call(method, path, body, **query)
    daemon.stop()
    subprocess.run([sys.executable, "-Pc", ENQUEUE_SCRIPT, CHROOT], env=daemon.env, check=True)
    assert run_query(daemon, "SELECT version_num FROM alembic_version") == [("0001",)]
    assert set(run_query(daemon, "SELECT kind, state FROM actions")) == {
        (kind, "pending") for kind in RELEASE_ACTION_KINDS
    }

    daemon.env = new_env
    daemon.configure(workers={}, signing={"grace_period": 0})
    daemon.start()
    committed = dict(run_query(daemon, "SELECT build_id, is_committed FROM tasks"))
    assert [committed[build_id] for build_id in (kept, failed, running)] == [True, False, False]
    daemon.open_gate()
    task = daemon.wait(running)
    assert task["state"] == "succeeded"
    assert read_log(task, "builder-live.log").count("\nat the gate\n") == 1
    wait_until(lambda: not run_query(daemon, "SELECT id FROM actions WHERE state IN ('pending', 'running')"))
    assert run_query(daemon, "SELECT kind, error FROM actions WHERE state != 'succeeded'") == []

    assert run_query(daemon, "SELECT owner, name, origin FROM projects ORDER BY owner, name") == [
        ("acme", "fork", "native"),
        ("acme", "tools", "native"),
        ("old", "tree", "native"),
        ("old", "unclaimed", None),
    ]
    assert run_query(daemon, "SELECT name FROM facts WHERE name LIKE 'native%'") == []
    chroot_dir = Path(task["repo_dir"])
    assert list_published_directories(chroot_dir) == [f"{kept:08}-kept", f"{running:08}-running"]
    assert "group" in list_record_types(chroot_dir)
    assert {rpm["name"] for rpm in daemon.client.list_packages("acme/tools")} == {"kept", "running"}
    assert replay_changes(select_bodies(daemon.client.events())) == read_local_repositories(daemon.state)
    assert not is_signed(old_key, *chroot_dir.glob("*/kept*.noarch.rpm"))
    for index, directory in enumerate((chroot_dir.with_name(NEXT_CHROOT), results / "acme/fork" / CHROOT)):
        install_packages(find_repo_file(directory), tmp_path / f"root{index}", "kept", "running")
    assert list_published_directories(results / "old/tree" / CHROOT) == ["00000001-hello"]
    assert not any(
        path.exists() for path in (results / "old/tree" / NEXT_CHROOT, results / "old/deleted", expired_dir)
    )


@pytest.mark.slow
def test_a_backup_of_the_old_release_is_restored_and_migrated(
    database_config, create_daemon, old_python_path, tmp_path
):
    results_config, backup_file = {"results_dir": str(tmp_path / "results")}, tmp_path / "backup.zip"
    old = create_daemon("old", **results_config)
    old.env["PYTHONPATH"] = old_python_path
    finished = old.start().client.wait(old.submit(render_spec("finished")))
    old.wait_for_gate(running := old.submit(render_spec("running", build=GATED)))
    old.run_cli("backup", backup_file)
    assert run_query(old, "SELECT version_num FROM alembic_version") == [("0001",)]
    old.open_gate()
    chroot_dir = Path(old.wait(running)["repo_dir"])
    old.stop()
    public_key = (chroot_dir.parent / "pubkey.gpg").read_text()

    new = create_daemon("new", **results_config, **database_config)
    new.run_cli("restore", backup_file)
    assert run_query(new, "SELECT owner, name, origin FROM projects") == [("acme", "tools", "native")]
    stages = finished["tasks"][0]["stages"]
    assert run_query(new, "SELECT project, owner, task_count, builder_seconds FROM project_usage") == [
        ("acme/tools", "acme", 1, stages["build"] + stages["download"])
    ]
    assert run_query(new, f"SELECT is_committed FROM tasks WHERE build_id = {finished['id']}") == [(True,)]
    new.start()
    assert Path(finished["tasks"][0]["repo_file"]).exists()
    finished["tasks"][0]["repo_file"] = str(find_repo_file(chroot_dir))
    restored = new.client.build(finished["id"])  # it has more keys
    assert restored.pop("tasks")[0].items() >= finished.pop("tasks")[0].items()
    assert restored.items() >= finished.items()
    assert new.wait(running)["state"] == "succeeded"
    new.assert_published_once(new.submit(render_spec("next")))
    assert len(list_locations(chroot_dir)) == 6
    wait_until(lambda: [row for row in new.client.list_usage() if row["disk_bytes"] and not row["measuring"]])
    assert [(row["project"], row["tasks"]) for row in new.client.list_usage("project")] == [("acme/tools", 3)]
    assert [builder["health"] for builder in new.client.list_builders()] == ["up"]
    assert (chroot_dir.parent / "pubkey.gpg").read_text() == public_key


@pytest.mark.slow
@pytest.mark.xdist_group("broker")
def test_the_unsent_messages_of_the_old_release_are_sent(create_daemon, old_python_path, broker, tmp_path):
    unreachable = broker.write_config(tmp_path / "bus.toml", amqp_url=f"amqp://127.0.0.1:{find_free_port()}")
    daemon = create_daemon(bus={"config": unreachable})
    new_env, daemon.env = daemon.env, {**daemon.env, "PYTHONPATH": old_python_path}
    daemon.start().client.wait(daemon.submit(render_spec()))
    daemon.stop()
    waiting_ids = [row[0] for row in run_query(daemon, "SELECT uuid FROM outbox WHERE delivery = 'waiting'")]
    broker.write_config(tmp_path / "bus.toml", "upgraded")
    broker.bind_queue("upgraded")
    daemon.env = new_env
    daemon.start()
    wait_until(lambda: not daemon.client.overview()["unsent_messages"])
    assert [each[0] for each in broker.drain_queue("upgraded")][:3] == waiting_ids
    assert len(waiting_ids) == 3
