"""The command and automatic publishing, with a real daemon and a real S3 server."""

import gzip
import random
import subprocess
from pathlib import Path

import pytest

from tests.support.clients import install_packages, read_log
from tests.support.daemon import CHROOT, RPMSMITH, DaemonHarness
from tests.support.destinations import download_packages, download_repo_file, download_with_zypper
from tests.support.polling import find_free_port, wait_until
from tests.support.seaweedfs import ACCESS_KEY, SECRET_KEY
from tests.support.specs import render_spec, render_subpackages


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A daemon that has no credentials, and a project of 42 RPMs."""
    with DaemonHarness(tmp_path_factory.mktemp("built")) as daemon:
        environment = daemon.env
        daemon.env = {name: value for name, value in environment.items() if "ACCESS_KEY" not in name}
        daemon.start().env = environment
        assert daemon.build(render_spec(extra=render_subpackages(40)))["state"] == "succeeded"
        yield daemon


def assert_no_credentials(directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert ACCESS_KEY.encode() not in content and SECRET_KEY.encode() not in content, path


def test_the_command_uses_its_own_credentials(built, target, tmp_path):
    arguments = ("publish", "-p", "acme/tools", target.location, "--public-url", f"{target.url}/")
    assert built.run_json(*arguments)["destinations"][0]["chroots"][0]["uploaded_packages"] == 42
    assert "up to date" in built.run_cli(*arguments).stdout
    repo_file = download_repo_file(target.url, tmp_path)
    assert (install_packages(repo_file, tmp_path / "dnf", "hello") / "opt/hello/content").exists()
    assert download_with_zypper(repo_file, tmp_path / "suse", "hello") == {"hello-1-1.noarch.rpm"}
    assert_no_credentials(built.dir)


@pytest.mark.parametrize(
    ("bucket", "variables", "status", "message"),
    [
        ("missing", {}, 2, "the bucket does not exist"),
        ("repos", {"AWS_SECRET_ACCESS_KEY": "hunter2"}, 2, "the credentials are wrong"),
        ("repos", {"AWS_ACCESS_KEY_ID": "hunter2"}, 2, "the credentials are wrong"),
        ("repos", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, 2, "there are no credentials"),
        ("repos", {"AWS_PROFILE": "absent"}, 2, "profile (absent) could not be found"),
        ("repos", {"AWS_ENDPOINT_URL_S3": "http://u:hunter2@127.0.0.1:{port}"}, 1, "Connection refused"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(
    built, server, target, bucket, variables, status, message
):
    env = built.env | {name: value.format(port=find_free_port()) for name, value in variables.items()}
    result = built.run_cli(
        "publish", "-p", "acme/tools", f"s3://{bucket}/{target.prefix}", status=status, env=env
    )
    assert message in result.stderr and not target.list_keys()
    assert not any(secret in result.stderr for secret in ("hunter2", ACCESS_KEY, SECRET_KEY))
    assert [each["Name"] for each in server.client.list_buckets()["Buckets"]] == ["repos"]


def test_killed_and_concurrent_commands_leave_a_valid_repository(built, target):
    generator, command = random.Random(1), [RPMSMITH, "publish", "-p", "acme/tools", target.location]
    built.run_cli(*command[1:])
    for _ in range(4):
        built.run_cli("key", "rotate", "-p", "acme/tools")  # so that every RPM is sent again
        key_count = len(target.list_keys()) + generator.randrange(1, 45)
        killed, survivor = (
            subprocess.Popen(command, env=built.env, stdout=subprocess.DEVNULL) for _ in range(2)
        )
        wait_until(lambda: len(target.list_keys()) >= key_count)  # noqa: B023
        killed.kill()
        while survivor.poll() is None:
            assert len(download_packages(target.url)) == 42
        assert killed.wait() in (0, -9) and survivor.returncode == 0
    built.run_cli(*command[1:], "--grace-period", 0)
    assert len(download_packages(target.url)) == sum(key.endswith(".rpm") for key in target.list_keys()) == 42


def test_success_waits_for_the_bucket(create_daemon, server, target, tmp_path):
    daemon = create_daemon(publish=[{"project": "acme/tools", "destination": target.location}]).start()
    first_id = daemon.submit(render_spec("first", build="env"))
    assert "PATH=" in read_log(daemon.assert_published_once(first_id), "builder-live.log")
    assert len(download_packages(target.url)) == 2
    server.stop()
    try:
        build_id = daemon.submit(render_spec())
        deletion = daemon.client.call("DELETE", f"/builds/{first_id}")
        wait_until(lambda: "is unreachable" in (daemon.get_task(build_id)["waiting"] or ""))
        wait_until(lambda: daemon.client.call("GET", f"/actions/{deletion['id']}")["waiting"])
        assert "build.end" not in daemon.list_topics(build_id)
    finally:
        server.start()
    daemon.assert_published_once(build_id)
    assert "hello-1-1.noarch.rpm" in download_packages(target.url)
    assert daemon.client.act("GET", f"/actions/{deletion['id']}")["state"] == "succeeded"
    assert download_packages(target.url).keys() == {"hello-1-1.noarch.rpm", "hello-1-1.src.rpm"}
    install_packages(download_repo_file(target.url, tmp_path), tmp_path / "dnf", "hello")
    daemon.stop()
    assert_no_credentials(daemon.dir)


def test_a_missing_bucket_fails_the_build_and_the_doctor(create_daemon):
    daemon = create_daemon(publish=[{"project": "acme/tools", "destination": "s3://missing/a"}]).start()
    task = daemon.assert_nothing_published(daemon.submit(render_spec()), "publish_failed")
    assert "the bucket does not exist" in task["reason"]["message"] and task["chroot"] == CHROOT
    (fault,) = [each for each in daemon.run_json("doctor", status=1) if each["verdict"] == "fault"]
    assert "the bucket does not exist" in fault["detail"]
