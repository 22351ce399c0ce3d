"""The audit log."""

import time

import pytest

from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.store import audit
from tests.support.http_daemon import send_request
from tests.support.scheduler import SchedulerHarness
from tests.support.specs import render_spec


def summarize(entries):
    return [(each["token"], each["operation"], each["outcome"]) for each in entries]


def test_a_projects_writes_are_recorded_with_their_token_and_outcome(http_daemon):
    client = http_daemon.create_client(http_daemon.client.create_token("audited", ["audit"])["secret"])
    upload = client.upload([render_spec().encode()], filename="a.spec")["id"]
    anonymous, claimed = (
        client.wait(client.submit(BuildRequest("audit/a", upload, [Variant("a.spec")], submitter=name))["id"])
        for name in (None, "ceo")
    )
    assert [(each["submitter"], each["token"]) for each in (anonymous, claimed)] == [
        ("audited", "audited"),
        ("ceo", "audited"),
    ]
    client.delete(claimed["id"])
    for body in (b"<comps", None):
        with pytest.raises(RpmsmithError):
            client.act(
                "PUT",
                f"/projects/audit/a/chroots/{claimed['tasks'][0]['chroot'] if body else 'x'}/comps",
                content=body,
            )
    http_daemon.run_cli("key", "extend", "-p", "audit/a")
    entries = http_daemon.run_json("audit", "-p", "audit/a")
    assert summarize(entries) == [
        *[("audited", "submit", "succeeded")] * 2,
        ("audited", "delete", "succeeded"),
        ("audited", "set_comps", "failed"),
        ("audited", "set_comps", "rejected"),
        (None, "extend_key", "succeeded"),
    ]
    assert (
        entries[0]["target"] == f"/builds/{anonymous['id']}" and 0 < time.time() - entries[0]["time"] < 3600
    )
    assert list(client.list_audit_entries()) == entries[::-1]


def test_every_write_of_the_api_is_recorded_once(workerless_daemon):
    for template, operations in workerless_daemon.get("/api/v1/openapi.json").json()["paths"].items():
        for method in operations.keys() - {"get"}:
            path = template.removeprefix("/api/v1").replace("{", "").replace("}", "")
            previous = next(workerless_daemon.client.list_audit_entries(), {"id": 0})
            status = workerless_daemon.call_api(method.upper(), path).status
            entry = next(workerless_daemon.client.list_audit_entries())
            assert (entry["id"], entry["token"]) == (previous["id"] + 1, "admin"), path
            assert entry["operation"] == operations[method]["operationId"]
            assert entry["status"] == (status if status >= 400 else None)
    workerless_daemon.client.call("POST", "/resume")


def test_no_secret_and_no_anonymous_request_is_recorded(workerless_daemon):
    secret = workerless_daemon.client.create_token("discreet", [], read_only=True)["secret"]
    workerless_daemon.call_api("DELETE", f"/tokens/{secret}?password=hunter2")
    send_request(workerless_daemon.connect(), "POST", "/api/v1/drain")
    lines = workerless_daemon.run_cli("audit", "--limit", 2).stdout.splitlines()
    assert lines[1].endswith("/tokens/discreet with read access to all owners") and "(local)" in lines[1]
    assert lines[2].endswith("/tokens/[secret]") and "rejected (400)" in lines[2]


def test_entries_expire(tmp_path):
    with SchedulerHarness(tmp_path).database.begin_write() as session:
        for target in ("old", "new"):
            audit.add_entry(session, "drain", target)
        session.flush()
        session.get(audit.AuditRow, 1).created_at -= 366 * 86_400
        assert audit.delete_expired_entries(session) == 1
        assert [each["target"] for each in audit.list_entries(session, None, None, None, 9)["entries"]] == [
            "new"
        ]
