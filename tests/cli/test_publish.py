"""`rpmsmith publish`, its route, and automatic publishing to a directory."""

import hashlib
import json
from pathlib import Path

import pytest

from rpmsmith_backend.errors import BadRequest, Forbidden
from rpmsmith_backend.message_schemas import RepositoryPublishedV1
from rpmsmith_backend.tasks.outbox import BUILD_FINISHED, REPOSITORY_PUBLISHED
from tests.support.daemon import CHROOT
from tests.support.destinations import DirectoryTarget, download_packages, read_mirrorlist
from tests.support.fault_injection import configure_faulty_pool, inject_fault
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.provenance import select_dependencies, verify_provenance
from tests.support.replay import select_bodies
from tests.support.results_trees import build_rpms
from tests.support.specs import render_spec

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def publishing_daemon(tmp_path_factory):
    directory = tmp_path_factory.mktemp("publishing")
    tables = [
        {"project": "acme/tools", "destination": "automatic"},
        {"project": "acme/tools", "destination": "manual", "automatic": False},
        {"project": "acme/covert", "destination": "covert"},
        {"project": "acme/broken", "destination": "working"},
        {"project": "acme/broken", "destination": "daemon.out/broken"},
        {"project": "acme/stable", "destination": "stable"},
        {"project": "acme/killed", "destination": "killed"},
    ]
    with HttpDaemonHarness(directory, publish=tables, pools=[configure_faulty_pool()]) as daemon:
        yield daemon.start()


def test_a_build_and_a_deletion_end_once_they_are_published(publishing_daemon, tmp_path):
    daemon, url = publishing_daemon, (publishing_daemon.dir / "automatic").as_uri()
    daemon.assert_published_once(build_id := daemon.submit(render_spec()))
    assert len(download_packages(url)) == 2 and not (daemon.dir / "manual").exists()
    events = [each for each in daemon.client.events() if each["body"].get("project") == "acme/tools"]
    assert [event["topic"] for event in events][-2:] == [REPOSITORY_PUBLISHED, BUILD_FINISHED]
    RepositoryPublishedV1(body=events[-2]["body"]).validate()
    assert events[-2]["body"]["repository_url"] == read_mirrorlist(url)

    output = daemon.run_cli("publish", "-p", "acme/tools", "once", cwd=tmp_path).stdout
    assert "sent 2 RPMs" in output and " KiB in all" in output
    assert f"{tmp_path.as_uri()}/once/{CHROOT}/acme-tools.repo" in output
    assert select_bodies(daemon.client.events(), REPOSITORY_PUBLISHED)[-1]["repo_file_url"] in output
    owner = daemon.create_client(daemon.client.create_token("owner", ["acme"])["secret"])
    assert [each["chroots"][0]["changed"] for each in owner.publish_project("acme/tools")] == [False, True]
    for client in (owner, daemon.create_client(daemon.token)):
        with pytest.raises(Forbidden, match="only to a destination that"):
            client.publish_project("acme/tools", tmp_path / "chosen")
    with pytest.raises(Forbidden, match="public_url"):
        owner.publish_project("acme/tools", daemon.dir / "manual", public_url="https://example.org")
    with pytest.raises(BadRequest, match="credentials belong"):
        owner.publish_project("acme/tools", "s3://key:hunter2@bucket")
    daemon.client.publish_project("acme/tools", tmp_path / "socket")
    assert len(download_packages((tmp_path / "socket").as_uri())) == 2
    entries = [each for each in daemon.client.list_audit_entries() if each["operation"] == "publish"][::-1]
    assert [each["outcome"] for each in entries] == [*["succeeded"] * 2, *["rejected"] * 4, "succeeded"]
    assert entries[0]["target"].endswith(f"to {tmp_path}/once") and "hunter2" not in str(entries)

    daemon.client.delete(build_id)
    assert download_packages(url) == {}
    daemon.client.act("DELETE", "/projects/acme/tools")
    assert not (daemon.dir / "automatic" / CHROOT / "mirrorlist").exists()


def test_a_private_project_is_published_only_with_permission(publishing_daemon, tmp_path):
    daemon = publishing_daemon
    daemon.client.set_visibility("acme/covert", private=True)
    assert daemon.build(render_spec(), "acme/covert")["state"] == "succeeded"
    for arguments in ((), (tmp_path,)):
        assert (
            "--allow-private" in daemon.run_cli("publish", "-p", "acme/covert", *arguments, status=2).stderr
        )
    assert not (daemon.dir / "covert").exists() and not any(tmp_path.iterdir())
    daemon.run_cli("publish", "-p", "acme/covert", tmp_path, "--allow-private")
    assert len(download_packages(tmp_path.as_uri())) == 2


def test_a_rejection_fails_the_build_in_every_destination(publishing_daemon):
    build_id = publishing_daemon.submit(render_spec(), "acme/broken")
    task = publishing_daemon.assert_nothing_published(build_id, "publish_failed")
    assert "Not a directory" in task["reason"]["message"]
    assert download_packages((publishing_daemon.dir / "working").as_uri()) == {}


def test_added_rpms_are_promoted_and_published_with_their_provenance(publishing_daemon, tmp_path):
    daemon, (name, content) = publishing_daemon, min(build_rpms("hello").items())
    (tmp_path / name).write_bytes(content)
    added = daemon.run_json("add", "-p", "acme/testing", tmp_path / name)
    original = verify_provenance(added["tasks"][0]["result_dir"])
    (source,) = select_dependencies(original, "rpm").values()
    assert source["digest"] == {"sha256": hashlib.sha256(content).hexdigest()}
    assert "Not a directory" in daemon.run_cli("promote", added["id"], "--to", "acme/broken", status=1).stderr
    assert not list(daemon.client.list_packages("acme/broken"))
    (copy,) = daemon.run_json("promote", added["id"], "--to", "acme/stable")["builds"]
    promoted = verify_provenance(daemon.get_task(copy["id"])["result_dir"])
    assert promoted["predicate"] == original["predicate"] and promoted["subject"] != original["subject"]
    (published,) = (daemon.dir / "stable" / CHROOT).glob("packages/*/provenance.json")
    (rpm,) = download_packages((daemon.dir / "stable").as_uri()).values()
    assert json.loads(published.read_text()) == promoted
    assert promoted["subject"][0]["digest"]["sha256"] == hashlib.sha256(rpm).hexdigest()


def test_a_killed_worker_and_other_programs_changes_are_published(publishing_daemon):
    daemon, target = publishing_daemon, DirectoryTarget(publishing_daemon.dir / "killed")
    fault = inject_fault(daemon, "kill before destination")
    task = daemon.assert_published_once(daemon.submit(render_spec(), "acme/killed"))
    assert len(download_packages(target.url)) == 2 and not fault.exists()
    daemon.run_cli("repo", task["repo_dir"], "--delete", Path(task["result_dir"]).name)
    wait_until(lambda: download_packages(target.url) == {})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out"], "has no public repository"),
        ([], "there is no project"),
        (["ftp://host/x"], "must be a directory, or s3://"),
        (["s3://key:hunter2@bucket"], "credentials belong"),
    ],
)
def test_an_invalid_request_changes_nothing(publishing_daemon, tmp_path, arguments, message):
    result = publishing_daemon.run_cli("publish", "-p", "acme/none", *arguments, status=2, cwd=tmp_path)
    assert message in result.stderr and "hunter2" not in result.stderr and not any(tmp_path.iterdir())
