"""`--keep`, `shell` and `release`, on sandboxes."""

import os
import signal
import time

import pytest

from rpmsmith_backend.errors import BadRequest, Conflict, Forbidden, NotFound, RpmsmithError, Unauthorized
from tests.backend.api.nginx import Nginx
from tests.support.clients import read_log
from tests.support.daemon import CHROOT
from tests.support.debugging_specs import assert_shell_works, assert_terminal_works, render_failing_spec
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import render_spec

pytestmark = pytest.mark.xdist_group("kept-builders")

POOL = {"name": "local", "driver": "sandbox", "capacity": 2}


@pytest.fixture(scope="module")
def shared_daemon(tmp_path_factory):
    with HttpDaemonHarness(tmp_path_factory.mktemp("kept"), pools=[POOL]) as daemon:
        yield daemon.start()


@pytest.fixture
def daemon(shared_daemon):
    yield shared_daemon
    shared_daemon.execute_sql("UPDATE leases SET kept_until = 1 WHERE kept_until IS NOT NULL")
    wait_until(lambda: not shared_daemon.client.overview()["pools"][0]["busy"])


def keep_builder(daemon, spec=None, **options):
    build_id = daemon.submit(spec or render_failing_spec(), keep=True, **options)
    assert daemon.wait(build_id)["kept_until"], read_log(daemon.get_task(build_id))
    return build_id


def run_command(client, build_id, *command, **options):
    with client.open_shell(build_id, CHROOT, command, **options) as session:
        session.close_input()
        return b"".join(data for _, data in session.read_output()).decode()


def test_a_shell_enters_the_build_directory_until_the_release(daemon, project):
    build_id = assert_shell_works(daemon, project)
    assert 3000 < daemon.get_task(build_id)["kept_until"] - time.time() <= 3600
    assert daemon.client.overview()["pools"][0]["busy"] == 1
    assert daemon.client.list_builders()[0]["tasks"][0]["kept_until"]
    with daemon.client.open_shell(build_id, CHROOT, ["echo started; sleep 600"]) as session:
        next(output := session.read_output())
        daemon.client.release_builder(build_id, CHROOT)
        with pytest.raises(RpmsmithError, match="released, since that was requested"):
            next(output)
    operations = [entry["operation"] for entry in daemon.client.list_audit_entries(project)]
    assert operations == ["release", *["open_shell"] * 3, "submit"]


@pytest.mark.slow
def test_only_the_owners_token_opens_a_shell_behind_nginx(daemon, monkeypatch):
    build_id = keep_builder(daemon)
    owner, stranger = (daemon.client.create_token(name, [name])["secret"] for name in ("acme", "other"))
    reader = daemon.client.create_token("reader", ["acme"], read_only=True)["secret"]
    with Nginx(daemon, "/prefix") as nginx:
        monkeypatch.setenv("SSL_CERT_FILE", str(nginx.dir / "cert.pem"))
        for token, error in ((None, Unauthorized), (stranger, Forbidden), (reader, Forbidden)):
            with pytest.raises(error):
                run_command(nginx.create_client(token), build_id, "true")
        environment = {"SSL_CERT_FILE": os.environ["SSL_CERT_FILE"], "RPMSMITH_TOKEN": owner}
        monkeypatch.setattr(daemon, "env", daemon.env | environment)
        assert_terminal_works(daemon, build_id, "--url", nginx.url)
        data = os.urandom(20 * 2**20)
        assert (
            daemon.run_cli("shell", build_id, "--url", nginx.url, "cat", input=data, text=False).stdout
            == data
        )

        client = nginx.create_client(owner)
        path = "/shells/" + client.call("POST", f"/builds/{build_id}/tasks/{CHROOT}/shells", {})["id"]
        with nginx.create_client(stranger)._transport.open_websocket(path) as connection:
            assert b"no such shell session" in connection.recv()
        with client._transport.open_websocket(path) as connection:
            connection.send("text")
            assert b"expected a binary frame" in connection.recv()
        with client.open_shell(build_id, CHROOT, ["echo started; sleep 600"]) as session:
            next(output := session.read_output())
            daemon.client.revoke_token("acme")
            with pytest.raises(RpmsmithError, match="token"):
                next(output)


@pytest.mark.slow
def test_a_kept_builder_survives_a_restart_and_expires(daemon):
    build_id = keep_builder(daemon)
    with daemon.client.open_shell(build_id, CHROOT, ["echo started; sleep 600"]) as session:
        next(output := session.read_output())
        daemon.list_workers()[0].send_signal(signal.SIGKILL)
        with pytest.raises(RpmsmithError, match="the builder is still kept"):
            next(output)
    daemon.kill()
    assert run_command(daemon.start().client, build_id, "cat", "evidence") == "found-42\n"
    brief_id = daemon.submit(render_failing_spec(), keep_time=1)
    daemon.wait(brief_id)
    wait_until(lambda: not daemon.get_task(brief_id)["kept_until"])
    with pytest.raises(Conflict, match="its time was over"):
        run_command(daemon.client, brief_id, "true")
    daemon.client.delete(build_id)
    daemon.wait_for_cleanup()


@pytest.mark.slow
def test_a_waiting_build_evicts_the_least_recently_used_builder(daemon):
    used_id, idle_id = keep_builder(daemon), keep_builder(daemon)
    run_command(daemon.client, used_id, "true")
    build_ids = [daemon.submit(render_spec(), keep=True) for _ in range(2)]
    assert [daemon.wait(build_id)["state"] for build_id in build_ids] == ["succeeded"] * 2
    assert [bool(daemon.get_task(each)["kept_until"]) for each in (used_id, idle_id)] == [True, False]
    with pytest.raises(Conflict, match="only the builder of a failed build"):
        run_command(daemon.client, build_ids[0], "true")


@pytest.mark.slow
def test_a_builder_is_kept_after_a_timeout_and_after_a_bad_package(daemon):
    build_id = keep_builder(daemon, render_spec(build="touch evidence; sleep 600"), timeout=3)
    assert daemon.get_task(build_id)["reason"]["code"] == "timeout"
    assert run_command(daemon.client, build_id, "ls evidence; pgrep sleep") == "evidence\n"
    build_id = keep_builder(daemon, render_spec(build="touch evidence", extra="%post\n%undefined_post"))
    assert daemon.get_task(build_id)["reason"]["code"] == "bad_package"
    assert run_command(daemon.client, build_id, "ls evidence") == "evidence\n"


@pytest.mark.slow
def test_a_shell_enters_the_variant_that_failed(daemon, tmp_path):
    (tmp_path / "good.spec").write_text(render_spec("good"))
    (tmp_path / "hello.spec").write_text(render_failing_spec())
    specs = sorted(tmp_path.glob("*.spec"))
    build_id = daemon.run_json("build", "-p", "acme/tools", "--keep-for", 600, *specs, status=1)["id"]
    assert run_command(daemon.client, build_id, "cat evidence") == "found-42\n"
    daemon.run_cli("shell", build_id, "--", "kill -KILL $$", input="", status=128 + signal.SIGKILL)
    assert "it has not failed" in run_command(daemon.client, build_id, "true", variant="good")
    with pytest.raises(NotFound, match="only good, hello"):
        run_command(daemon.client, build_id, "true", variant="other")


def test_the_keep_time_is_limited(daemon):
    with pytest.raises(BadRequest, match="max_keep_time"):
        daemon.submit(render_spec(), keep_time=86_401)
