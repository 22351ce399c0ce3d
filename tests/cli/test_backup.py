"""`backup` while a daemon is running, and `restore` into a new state directory."""

import shutil
import zipfile
from pathlib import Path

import psycopg
import pytest

from rpmsmith_backend.errors import Unauthorized
from rpmsmith_cli.transport import _open_connection
from tests.support.clients import is_signed, list_locations, read_log
from tests.support.http_daemon import HttpDaemonHarness, send_request
from tests.support.polling import wait_until
from tests.support.replay import read_repositories, replay_changes, select_bodies
from tests.support.services import PostgreSQL
from tests.support.specs import GATED, render_spec


@pytest.fixture(scope="module")
def postgresql():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def create_database(request):
    """Return a function that creates an empty database of the given kind, and returns its configuration."""

    def create(kind):
        if kind == "sqlite":
            return {}
        server = request.getfixturevalue("postgresql")
        name = f"db{len(list(server.dir.glob('data/base/*')))}"
        with psycopg.connect(server.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {"database_url": server.url.removesuffix("postgres") + name}

    return create


@pytest.mark.parametrize(("source", "target"), [("sqlite", "postgresql"), ("postgresql", "sqlite")])
@pytest.mark.slow
def test_a_restored_daemon_continues_with_a_newer_results_tree(
    create_daemon, create_database, tmp_path, source, target
):
    results, file = {"results_dir": str(tmp_path / "results")}, tmp_path / "backup.zip"
    old = create_daemon(
        "old", **results, **create_database(source), pools=[{"name": "two", "capacity": 2}]
    ).start()
    done = old.client.wait(old.submit(render_spec("done"), submitter="Žofie"))
    token = old.client.create_token("frontend", ["acme"])
    published_later, running = (
        old.submit(render_spec("outlived", build=GATED)),
        old.submit(render_spec("running", build=GATED)),
    )
    old.wait_for_gate(published_later)
    old.wait_for_gate(running)
    old.run_cli("backup", file)
    assert file.stat().st_mode & 0o777 == 0o600

    # After the backup, one build is canceled, one is published, and one is submitted.
    old.client.cancel(running)
    old.wait(running)
    old.open_gate()
    published = {rpm: rpm.read_bytes() for rpm in Path(old.wait(published_later)["result_dir"]).glob("*.rpm")}
    later = old.client.wait(old.submit(render_spec("later")))
    events = list(old.client.events(build_id=done["id"]))
    seen_events = list(old.client.events())
    old.stop()
    shutil.rmtree(old.state / "keys")

    new = create_daemon("new", **results, **create_database(target))
    assert "are valid: admin, frontend\n" in new.run_cli("restore", file).stdout
    assert (new.state / "api-token").read_text() == (old.state / "api-token").read_text()
    assert {path.stat().st_mode & 0o077 for path in (new.state / "keys").rglob("*")} == {0}
    assert new.start().client.build(done["id"]) == done
    assert new.client.builds("acme/tools", "succeeded", before=published_later)["builds"] == [done]
    for page in ("/", "/metrics"):
        assert send_request(_open_connection(new.client.address), "GET", page).status == 200
    assert list(new.client.events(build_id=done["id"])) == events
    assert {**token, "secret": None} in new.client.tokens()

    task = new.wait(published_later)
    assert (task["state"], len(task["packages"])) == ("succeeded", 2)
    assert published == {rpm: rpm.read_bytes() for rpm in Path(task["result_dir"]).glob("*.rpm")}
    assert read_log(task, "builder-live.log").count("\nat the gate\n") == 1
    wait_until(Path(new.get_task(running)["result_dir"], "builder-live.log").exists)
    new.wait_for_gate(running)
    new.open_gate()
    assert new.wait(running)["state"] == "succeeded"
    assert new.client.wait(new.submit(render_spec("next")))["id"] == later["id"] + 1
    repo = Path(task["repo_dir"])
    assert len(list_locations(repo)) == 10
    assert is_signed(repo.parent / "pubkey.gpg", *repo.glob("*/*.rpm"))
    # A reader continues after the last event that the lost database gave it.
    seen_events += new.client.events(after=seen_events[-1]["sequence"])
    finished_ids = [body["build"] for body in select_bodies(seen_events, "rpmsmith.build.finished")]
    assert finished_ids[-3:] == [published_later, running, later["id"] + 1]
    tree = tmp_path / "results"
    assert replay_changes(select_bodies(seen_events)) == read_repositories({tree: f"file://{tree}"})
    assert len(list(new.client.list_packages("acme/tools", latest=True))) == 10

    assert "a daemon is using" in new.run_cli("restore", file, status=2).stderr
    new.stop()
    assert "in use already" in new.run_cli("restore", file, status=2).stderr


def test_a_token_stays_revoked_if_only_the_database_is_restored(tmp_path):
    with HttpDaemonHarness(tmp_path, workers={"slots": 0}) as daemon:
        daemon.start()
        revoked, kept = (daemon.client.create_token(name, [])["secret"] for name in ("ci", "kept"))
        daemon.run_cli("backup", tmp_path / "backup.zip")
        daemon.client.revoke_token("ci")
        daemon.stop()
        shutil.rmtree(daemon.state / "db")
        output = daemon.run_cli("restore", tmp_path / "backup.zip").stdout
        assert "stay revoked: ci\n" in output and "are valid: admin, kept\n" in output
        daemon.start().create_client(kept).upload([b"x"])
        with pytest.raises(Unauthorized):
            daemon.create_client(revoked).upload([b"x"])


@pytest.mark.slow
def test_a_bad_backup_changes_nothing(daemon, create_daemon, project, tmp_path):
    daemon.build(render_spec(), project)
    daemon.run_cli("backup", tmp_path / "good.zip")
    good = (tmp_path / "good.zip").read_bytes()
    (tmp_path / "short.zip").write_bytes(good[: len(good) // 2])
    (tmp_path / "flipped.zip").write_bytes(good[:100] + bytes([good[100] ^ 0xFF]) + good[101:])
    zipfile.ZipFile(tmp_path / "other.zip", "w").close()
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as newer:
        newer.writestr("rpmsmith-backup.json", '{"schema": "9999", "taken_at": 0}')
    new = create_daemon()
    messages = {"short": "damaged", "flipped": "damaged", "other": "not a backup", "newer": "newer release"}
    for name, message in messages.items():
        assert message in new.run_cli("restore", tmp_path / f"{name}.zip", status=2).stderr
    assert not [path for path in new.state.rglob("*") if path.is_file()]
    assert "no database and no keys" in new.run_cli("backup", tmp_path / "good.zip", status=2).stderr
    assert (tmp_path / "good.zip").read_bytes() == good
    assert "public" in daemon.run_cli("backup", daemon.state / "results/backup.zip", status=2).stderr
    assert "cannot write" in daemon.run_cli("backup", tmp_path / "good.zip/inside.zip", status=2).stderr
