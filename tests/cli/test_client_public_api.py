"""Uses every name of the client that docs/api.md documents, with each parameter passed by keyword."""

from contextlib import closing

import pytest

from rpmsmith_backend.chroots.builtin import KEY_DIRECTORY
from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.errors import Conflict, NotFound
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_cli.client import Client
from tests.support.daemon import CHROOT
from tests.support.specs import render_spec


@pytest.fixture
def client(daemon):
    return Client(address=daemon.client.address, token=None, patience=90)


def test_documented_build_methods(client, project):
    upload = client.upload(content=[render_spec().encode()], filename="hello.spec")
    request = BuildRequest(project=project, upload=upload["id"], variants=[Variant(file="hello.spec")])
    build_id = client.submit(request=request, idempotency_key=project)["id"]
    assert client.wait(build_id=build_id)["state"] == "succeeded"
    assert client.build(build_id=build_id, wait=1)["state"] == "succeeded"
    assert b"Wrote:" in b"".join(
        client.log(build_id=build_id, chroot=CHROOT, name="builder", offset=0, follow=True)
    )
    events = list(client.events(after=0, build_id=build_id))
    with closing(client.follow_events(after=events[0]["sequence"], build_id=build_id)) as stream:
        assert next(stream) == events[1]
    with pytest.raises(Conflict, match=r"bus\.config"):
        client.resend(after=0, build_id=build_id)

    retry_id = client.retry(build_id=build_id, idempotency_key=f"{project}-retry")["id"]
    assert client.cancel(build_id=retry_id)["id"] == client.wait(retry_id)["id"]
    page = client.builds(project=project, state="succeeded", before=retry_id, limit=1)
    assert [build["id"] for build in page["builds"]] == [build_id]
    assert [build["id"] for build in client.all_builds(project=project, state=None)] == [retry_id, build_id]
    assert client.delete(build_id=build_id)["state"] == "succeeded"
    assert client.act(method="DELETE", path=f"/builds/{retry_id}")["state"] == "succeeded"
    with pytest.raises(NotFound):
        client.call(method="GET", path=f"/builds/{retry_id}")


def test_documented_operator_methods(client):
    assert client.overview()["pools"]
    (builder,) = client.list_builders()
    assert client.disable_builder(host=builder["host"])[0]["disabled"]
    assert not client.enable_builder(host=builder["host"])[0]["disabled"]
    assert client.reload_config() == {"applied": [], "restart_required": []}
    assert all(row["project"] for row in client.list_usage(by="project"))
    entries = client.read_daemon_log(project=None, chroot=None, level="info", tail=2**20, follow=True)
    assert any(entry["message"].startswith("Reloaded") for entry in entries)
    assert client.create_token(name="documented", owners=["acme"])["secret"]
    assert "documented" in [token["name"] for token in client.tokens()]
    client.revoke_token(name="documented")
    assert "documented" not in [token["name"] for token in client.tokens()]

    name, key = f"documented-1-{CHROOT.rpartition('-')[2]}", (KEY_DIRECTORY / "fedora-43.asc").read_text()
    client.add_chroot(definition=ChrootDefinition(name, ["file:///nonexistent"], [key], ["bash"], {}))
    assert name in [chroot["name"] for chroot in client.list_chroots()]
    client.remove_chroot(name=name)
    assert name not in [chroot["name"] for chroot in client.list_chroots()]


def test_the_positional_parameters_of_a_released_build_request_keep_their_order():
    expected = (
        "project upload variants chroots package version submitter defines with_options without_options "
        "binary_only repos network devel tags timeout priority background after "
    )
    assert " ".join(BuildRequest.__match_args__).startswith(expected)
