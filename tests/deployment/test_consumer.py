"""The example consumer, fed by a daemon that has the example fedora-messaging configuration."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w

from tests.support.daemon import CHROOT, ROOT
from tests.support.polling import wait_until
from tests.support.specs import render_spec


def copy_with_broker_url(broker, example, directory, **consumer_config):
    settings = tomllib.loads((ROOT / example).read_text())
    assert settings["amqp_url"] == "amqp://rpmsmith:PASSWORD@localhost:5672/%2F"
    assert consumer_config.keys() <= settings.setdefault("consumer_config", {}).keys()
    settings["consumer_config"] |= consumer_config
    (path := directory / Path(example).name).write_text(tomli_w.dumps(settings | {"amqp_url": broker.url}))
    return str(path)


@pytest.mark.slow
def test_the_consumer_deploys_only_releases_and_follows_a_deletion(broker, create_daemon, tmp_path):
    bus = {"config": copy_with_broker_url(broker, "conf/fedora-messaging.toml", tmp_path)}
    daemon, output = create_daemon(bus=bus | {"private_projects": True}), tmp_path / "out"
    root, chroot_dir = tmp_path / "root", daemon.state / "private/acme/tools" / CHROOT
    dnf = [*["unshare", "--map-root-user"] * bool(os.geteuid()), "dnf", "-y", "--noplugins"]
    dnf += [f"--installroot={root}", "--releasever=1", f"--setopt=reposdir={chroot_dir}"]
    argv = [Path(sys.executable).with_name("fedora-messaging"), "--conf"]
    argv += [copy_with_broker_url(broker, "examples/consumer.toml", tmp_path, chroot=CHROOT, dnf=dnf)]
    argv += ["consume", "--callback-file", f"{ROOT}/examples/consumer.py:on_message"]

    def build_version(version, project="acme/tools", **options):
        build_id = daemon.submit(render_spec(version=version, content=version), project, **options)
        assert daemon.wait(build_id)["state"] == "succeeded"
        return build_id

    def read_deployment(text):
        """Return the installed version and the number of deployments, once the consumer prints `text`."""
        wait_until(lambda: text in output.read_text())
        return (root / "opt/hello/content").read_text().strip(), output.read_text().count("Deployed hello")

    with output.open("w") as file, subprocess.Popen(argv, cwd=tmp_path, stdout=file, stderr=file) as consumer:
        try:
            daemon.start().client.set_visibility("acme/tools", private=True)
            wait_until(lambda: "Successfully registered" in output.read_text())
            first = build_version("1", labels={"commit": "abc"})
            assert read_deployment(f"Build {first} succeeded, with the labels {{'commit': 'abc'}}") == (
                "1",
                1,
            )
            build_version("8", "acme/tools:pr:7")
            assert read_deployment(f"Build {build_version('9', devel=True)} succeeded") == ("1", 1)
            second = build_version("2")
            assert read_deployment(f"Build {second} succeeded") == ("2", 2)
            daemon.client.delete(second)
            assert read_deployment("hello after: delete: 0 added, 2 removed") == ("1", 3)
        finally:
            consumer.kill()
            for keyring in root.glob("var/cache/dnf/*/pubring"):  # dnf leaves an agent running for each
                subprocess.run(["gpgconf", "--homedir", keyring, "--kill", "all"])


def test_a_message_that_is_sent_again_keeps_its_id(broker, create_daemon, tmp_path):
    daemon = create_daemon(
        bus={"config": copy_with_broker_url(broker, "conf/fedora-messaging.toml", tmp_path)}
    )
    broker.bind_queue("org.example.prod")
    broker.drain_queue("org.example.prod")
    daemon.start().wait(build_id := daemon.submit(render_spec(), "acme/bus"))
    wait_until(lambda: not daemon.client.overview()["unsent_messages"])
    sent = broker.drain_queue("org.example.prod")
    assert daemon.run_json("events", "--resend", "--build", build_id) == {"count": 5}
    wait_until(lambda: not daemon.client.overview()["unsent_messages"])
    assert broker.drain_queue("org.example.prod") == sent
    assert sent[-1][1] == "org.example.prod.rpmsmith.build.finished"
    (check_result,) = (each for each in daemon.run_json("doctor") if each["check"] == "broker")
    assert "has the exchange amq.topic" in check_result["detail"]


def test_resending_needs_a_broker(daemon):
    assert "set bus.config" in daemon.run_cli("events", "--resend", status=2).stderr
