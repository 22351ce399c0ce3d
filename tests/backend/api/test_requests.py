"""Tokens, idempotency, paging and uploads."""

import dataclasses
import io
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpmsmith_backend.errors import BadRequest, Conflict, Forbidden, NotFound, TooLarge, Unauthorized
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_cli.transport import _open_connection
from tests.support.http_daemon import HttpDaemonHarness, send_request
from tests.support.polling import wait_until
from tests.support.specs import render_spec


def create_request(client, project, **options):
    upload = client.upload([render_spec().encode()], filename="hello.spec")
    return BuildRequest(project, upload["id"], [Variant("hello.spec")], **options)


def test_a_limited_token_acts_only_for_its_owners(workerless_daemon):
    limited = workerless_daemon.create_client(
        workerless_daemon.run_cli("token", "create", "limited", "--owner", "@ours").stdout.strip()
    )
    own_build, other_build = (
        limited.submit(create_request(limited, "@ours/tools")),
        workerless_daemon.submit(render_spec(), "ours/tools"),
    )
    assert limited.cancel(own_build["id"])["state"] == "canceled"
    assert limited.retry(own_build["id"])["state"] == "pending"
    urgent = workerless_daemon.submit(render_spec(), "@ours/tools", priority=5)
    limited.cancel(urgent)
    for forbidden_call in (
        lambda: limited.submit(create_request(limited, "ours/tools")),
        lambda: limited.submit(create_request(limited, "@ours/tools", priority=1)),
        lambda: limited.retry(urgent),
        lambda: limited.cancel(other_build),
        lambda: limited.retry(other_build),
        lambda: limited.delete(other_build),
        lambda: limited.create_token("wider", []),
        lambda: limited.revoke_token("admin"),
        lambda: limited.call("POST", "/drain"),
        lambda: list(limited.stream("/log")),
        limited.resend,
        limited.tokens,
    ):
        with pytest.raises(Forbidden):
            forbidden_call()
    assert workerless_daemon.create_client().build(other_build)["state"] == "pending"


def test_a_token_is_shown_once_and_is_rejected_after_revocation(workerless_daemon):
    secret = workerless_daemon.run_cli("token", "create", "brief").stdout.strip()
    expected = {"name": "brief", "owners": [], "read_only": False, "secret": None}
    assert expected in workerless_daemon.create_client(secret).tokens()
    assert secret not in str(workerless_daemon.execute_sql("SELECT * FROM tokens"))
    assert "already" in workerless_daemon.run_cli("token", "create", "brief", status=2).stderr
    workerless_daemon.run_cli("token", "revoke", "brief")
    assert "brief" not in workerless_daemon.run_cli("token", "list").stdout
    with pytest.raises(Unauthorized, match="revoked"):
        workerless_daemon.create_client(secret).tokens()
    assert (workerless_daemon.state / "api-token").stat().st_mode & 0o777 == 0o600


def test_the_socket_grants_nothing_to_a_request_that_came_through_a_proxy(workerless_daemon):
    def get_status(**headers):
        return send_request(
            _open_connection(workerless_daemon.client.address), "GET", "/api/v1/tokens", **headers
        ).status

    assert (get_status(), get_status(X_Forwarded_For="192.0.2.1"), get_status(Authorization="Bearer no")) == (
        200,
        401,
        401,
    )


def test_one_idempotency_key_makes_one_build(workerless_daemon, project):
    request = create_request(workerless_daemon.client, project)
    with ThreadPoolExecutor(6) as executor:
        ids = {
            build["id"]
            for build in executor.map(lambda _: workerless_daemon.client.submit(request, "once"), range(6))
        }
    assert ids == {
        workerless_daemon.client.submit(create_request(workerless_daemon.client, project), "once")["id"]
    }
    assert len(workerless_daemon.client.builds(project)["builds"]) == 1
    with pytest.raises(Conflict, match="different request"):
        workerless_daemon.client.submit(dataclasses.replace(request, timeout=5), "once")
    assert (
        workerless_daemon.client.submit(dataclasses.replace(request, project="another/owner"), "once")["id"]
        not in ids
    )


def test_pages_neither_skip_nor_repeat_while_builds_arrive(workerless_daemon, project):
    request = create_request(workerless_daemon.client, project)
    ids = [workerless_daemon.client.submit(request)["id"] for _ in range(6)]
    workerless_daemon.client.cancel(ids[1])
    first = workerless_daemon.client.builds(project, limit=3)
    newer = workerless_daemon.client.submit(request)["id"]
    second = workerless_daemon.client.builds(project, before=first["next_before"], limit=3)
    assert [build["id"] for build in first["builds"] + second["builds"]] == ids[::-1]
    assert second["next_before"] is None
    assert [build["id"] for build in workerless_daemon.client.all_builds(project, "canceled")] == [ids[1]]
    assert [build["id"] for build in workerless_daemon.client.all_builds(project)] == [newer, *ids[::-1]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "the body is not JSON"),
        (b"[" * 100_000, "body"),
        (b'{"project": "\xff"}', "body"),
        (b'{"project": "a/b", "uplaod": 1}', "uplaod: unknown key"),
        (b'{"project": "\\ud800"}', "project"),
        (b'{"project": "a/b", "variants": [{"file": 1}]}', "variants[0].file"),
        (b'{"timeout": NaN}', "timeout"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_an_invalid_body_is_rejected_with_its_cause(workerless_daemon, body, message):
    response = workerless_daemon.call_api("POST", "/builds", body, Content_Type="application/json")
    assert response.status == 400
    assert message in response.json()["error"]


def test_a_json_body_has_a_limit(workerless_daemon):
    with pytest.raises(TooLarge):
        workerless_daemon.client.call("POST", "/builds", {"project": "x" * 9 * 2**20})


@pytest.mark.parametrize("name", ["příliš žluťoučký.spec", "x" * 190 + ".spec", "a&b=#?.spec"])
def test_a_plain_file_keeps_its_name_and_bytes(workerless_daemon, name):
    upload = workerless_daemon.client.upload([b"Name", b"", b": x"], filename=name)
    with tarfile.open(workerless_daemon.state / f"uploads/{upload['id']}.tar") as archive:
        assert (archive.getnames(), archive.extractfile(name).read()) == ([name], b"Name: x")
    assert upload["size"] == 7


@pytest.mark.parametrize("name", ["..", "../x.spec", "/x.spec", "x\n"])
def test_a_filename_is_not_a_path(workerless_daemon, name):
    with pytest.raises(BadRequest):
        workerless_daemon.client.upload([b"x"], filename=name)


def test_an_upload_is_checked_when_it_is_used(workerless_daemon, project):
    unsafe_archive = io.BytesIO()
    with tarfile.open(fileobj=unsafe_archive, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../hello.spec"))
    for content, message in (
        (b"", "tar file"),
        (b"junk" * 999, "tar file"),
        (unsafe_archive.getvalue(), "outside"),
    ):
        with pytest.raises(BadRequest, match=message):
            workerless_daemon.client.submit(
                BuildRequest(project, workerless_daemon.client.upload([content])["id"], [Variant("a.spec")])
            )
    with pytest.raises(NotFound, match="upload the files again"):
        workerless_daemon.client.submit(BuildRequest(project, "0" * 32, [Variant("a.spec")]))


def test_a_rejected_upload_leaves_no_file(http_daemon):
    client, megabyte = http_daemon.create_client(http_daemon.token), bytes(2**20)
    assert client.upload([megabyte] * 20)["size"] == 20 * 2**20
    with pytest.raises(TooLarge, match=r"limits\.upload_size"):
        client.upload([megabyte] * 200)
    with pytest.raises(Unauthorized):
        http_daemon.create_client().upload([megabyte] * 200)
    assert http_daemon.call_api("POST", "/uploads", Content_Length=str(2**40)).status == 413
    assert not list(http_daemon.state.glob("uploads/.*"))


def test_an_interrupted_upload_leaves_no_file(workerless_daemon):
    connection = workerless_daemon.connect()
    headers = {"Authorization": f"Bearer {workerless_daemon.token}", "Content-Length": "1000"}
    connection.request("POST", "/api/v1/uploads", b"only this", headers)
    wait_until(lambda: list(workerless_daemon.state.glob("uploads/.*")))
    connection.close()
    wait_until(lambda: not list(workerless_daemon.state.glob("uploads/.*")))
    assert "Traceback" not in workerless_daemon.read_daemon_log()


def test_a_bug_in_sql_is_an_internal_error_and_not_an_outage(tmp_path):
    with HttpDaemonHarness(tmp_path, workers={"slots": 0}) as daemon:
        daemon.start().execute_sql("ALTER TABLE tokens RENAME COLUMN digest TO other")
        assert daemon.call_api("GET", "/tokens").status == 500
        wait_until(lambda: "no such column: tokens.digest" in daemon.read_daemon_log())
