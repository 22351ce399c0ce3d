"""No token's uploads can fill the disk, or keep other tokens from uploading."""

import json
import os
import secrets
import time
from contextlib import closing, suppress

import pytest

from rpmsmith_backend.errors import Conflict, Forbidden, NotFound, TooLarge, Unavailable
from rpmsmith_backend.request import BuildRequest, Variant
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.mount_namespace import MountNamespace
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec

KiB, MiB = 2**10, 2**20


@pytest.fixture(scope="module")
def _quota_daemon(tmp_path_factory):
    limits = {"upload_quota": "2 MiB", "upload_quota_per_token": "1 MiB"}
    with HttpDaemonHarness(tmp_path_factory.mktemp("quota"), workers={"slots": 0}, limits=limits) as daemon:
        yield daemon.start()


@pytest.fixture
def quota_daemon(_quota_daemon):
    yield _quota_daemon
    for build in _quota_daemon.client.all_builds(state="pending"):
        _quota_daemon.client.cancel(build["id"])
    for upload_id in list_uploads(_quota_daemon):
        _quota_daemon.client.delete_upload(upload_id)


def create_limited_client(daemon, name=None):
    return daemon.create_client(daemon.client.create_token(name or secrets.token_hex(4), ["bob"])["secret"])


def upload_spec(client, size):
    return client.upload(b"#" * size, filename="p.spec")["id"]


def submit_upload(client, upload_id):
    return client.submit(BuildRequest("bob/p", upload_id, [Variant("p.spec")]))["id"]


def list_uploads(daemon):
    return {path.stem for path in daemon.state.glob("uploads/*.tar")}


def test_a_token_has_a_quota(quota_daemon):
    client, other = create_limited_client(quota_daemon), create_limited_client(quota_daemon)
    first_id, _ = upload_spec(client, 400 * KiB), upload_spec(client, 400 * KiB)
    for content in (bytes(400 * KiB), [bytes(4 * KiB)] * 100):  # with a length, and chunked
        with pytest.raises(TooLarge, match="upload_quota_per_token"):
            client.upload(content)
    with pytest.raises(Forbidden):
        other.delete_upload(first_id)
    client.delete_upload(first_id)
    upload_spec(client, 400 * KiB)


def test_tiny_uploads_count_as_64_kib(quota_daemon):
    client = create_limited_client(quota_daemon)
    for _ in range(16):
        upload_spec(client, 1)
    with pytest.raises(TooLarge):
        upload_spec(client, 1)


def test_only_the_uploads_of_finished_builds_are_evicted(quota_daemon):
    client = create_limited_client(quota_daemon)
    needed_id, evicted_id = upload_spec(client, 400 * KiB), upload_spec(client, 400 * KiB)
    _, build_id = submit_upload(client, needed_id), submit_upload(client, evicted_id)
    with pytest.raises(TooLarge):
        upload_spec(client, 400 * KiB)
    with pytest.raises(Conflict):
        client.delete_upload(needed_id)
    client.cancel(build_id)
    with pytest.raises(TooLarge):
        upload_spec(client, 900 * KiB)
    assert list_uploads(quota_daemon) == {needed_id, evicted_id}
    assert {upload_spec(client, 400 * KiB), needed_id} == list_uploads(quota_daemon)
    with pytest.raises(NotFound):
        submit_upload(client, evicted_id)


def test_all_tokens_share_a_quota_and_the_socket_has_none(quota_daemon):
    first, second, third = (create_limited_client(quota_daemon) for _ in range(3))
    old_id, _ = upload_spec(first, 900 * KiB), upload_spec(second, 900 * KiB)
    with pytest.raises(Unavailable, match=r"limits\.upload_quota\)"):
        upload_spec(third, 900 * KiB)
    local_id = upload_spec(quota_daemon.client, 3 * MiB)
    quota_daemon.stop()
    for upload_id in (old_id, local_id):
        os.utime(quota_daemon.state / f"uploads/{upload_id}.tar", (0, time.time() - 7200))
    quota_daemon.start()
    with pytest.raises(TooLarge):  # the usage survives a restart
        upload_spec(second, 900 * KiB)
    upload_spec(third, 900 * KiB)
    assert list_uploads(quota_daemon) & {old_id, local_id} == {local_id}


@pytest.mark.parametrize("path", ["/uploads", "/tokens"])
def test_a_revocation_stops_a_request_whose_body_is_incomplete(quota_daemon, path):
    secret = quota_daemon.client.create_token("revoked", [])["secret"]
    body = json.dumps({"name": "successor"}).encode()
    headers = {"Authorization": f"Bearer {secret}", "Content-Length": len(body), "Expect": "100-continue"}
    with closing(quota_daemon.connect()) as connection:
        connection.request("POST", f"/api/v1{path}", None, headers | {"Content-Type": "application/json"})
        assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
        quota_daemon.client.revoke_token("revoked")
        connection.send(body)
        assert connection.getresponse().status == 401


def test_by_default_builds_and_revocations_work_after_a_token_has_uploaded_all_it_can(tmp_path):
    with MountNamespace() as namespace, HttpDaemonHarness(tmp_path) as daemon:
        namespace.mount_tmpfs(daemon.state, "size=100m")
        host_state, daemon.state = daemon.state, namespace.resolve(daemon.state)
        daemon.client = type(daemon.client)(daemon.state / "run/api.sock")
        bob = create_limited_client(daemon.start(prefix=namespace.prefix), "bob")
        running_id = daemon.submit(render_spec(build=GATED))
        for size in (8 * MiB, MiB, 64 * KiB, 4 * KiB):
            with suppress(TooLarge):
                while upload_spec(bob, size):
                    pass
        assert daemon.build(render_spec("second"))["state"] == "succeeded"
        daemon.client.revoke_token("bob")
        assert len(list_uploads(daemon)) == 2

        filler = namespace.fill_disk(host_state / "filler", free_size=12 * MiB)
        with pytest.raises(Unavailable, match="min_free_disk"):
            upload_spec(daemon.client, 4 * MiB)
        filler.unlink()
        wait_until(lambda: daemon.open_gate() or daemon.get_task(running_id)["state"] == "succeeded")
