"""Messages through a real broker."""

import json
import subprocess

import pytest
from fedora_messaging.message import dumps

from rpmsmith_backend.brokers.amqp import create_message
from rpmsmith_backend.store.tables import Message
from rpmsmith_backend.tasks.outbox import BUILD_END
from tests.support.daemon import CHROOT, ROOT
from tests.support.polling import wait_until
from tests.support.specs import render_spec

pytestmark = pytest.mark.xdist_group("broker")

CONSUMER = """
import json, pathlib
from tests.support.clients import run_dnf

def consume(message):
    record = {"id": message.id, "topic": message.topic, "class": type(message).__name__, "body": message.body}
    if message.topic.endswith("build.end"):
        record["summary"] = message.summary
        repo = pathlib.Path("state/results/acme/tools", message.body["chroot"], "acme-tools.repo")
        root = pathlib.Path("root").absolute()
        record["dnf"] = run_dnf(repo, root, "install", message.body["pkg"]).returncode
    print(json.dumps(record), flush=True)
"""


def test_a_consumer_can_install_the_package_when_it_receives_build_end(create_daemon, broker, tmp_path):
    daemon = create_daemon(bus={"config": broker.write_config(tmp_path / "bus.toml", "installs")}).start()
    (tmp_path / "installer.py").write_text(CONSUMER)
    callback = f"{tmp_path}/installer.py:consume"
    with broker.start_consumer(
        tmp_path, "installs", callback, cwd=daemon.dir, env=daemon.env, stdout=subprocess.PIPE
    ) as consumer:
        try:
            daemon.run_cli("build", "-p", "acme/tools", "--nowait", ROOT / "examples/greeting/greeting.spec")
            daemon.submit(render_spec("second"), after=1)
            lines = (line for line in consumer.stdout if line.startswith(b"{"))
            received = [json.loads(next(lines)) for _ in range(10)]
        finally:
            consumer.kill()
    assert [
        (message["topic"], message["class"], message["body"].get("status"), message.get("dnf"))
        for message in received
    ] == 2 * [
        ("installs.copr.build.start", "BuildChrootStartedV1", 3, None),
        ("installs.copr.chroot.start", "BuildChrootStartedV1DontUse", 3, None),
        ("installs.rpmsmith.repository.changed", "RepositoryChangedV1", None, None),
        ("installs.copr.build.end", "BuildChrootEndedV1", 1, 0),
        ("installs.rpmsmith.build.finished", "BuildFinishedV1", None, None),
    ]
    expected_body = {
        "build": 1,
        "chroot": CHROOT,
        "owner": "acme",
        "copr": "tools",
        "pkg": "greeting",
        "ip": "localhost",
    }
    assert received[3]["body"].items() >= expected_body.items()
    assert received[3]["body"]["version"].startswith("1.0-1")
    assert (daemon.dir / "root/opt/second/content").exists()
    recorded = [(event["id"], event["body"]) for event in daemon.run_json("events")]
    assert recorded == [(message["id"], message["body"]) for message in received]
    assert "Sending fedora-messaging bus message in build.end" in daemon.run_cli("logs", 1).stdout


@pytest.mark.slow
def test_messages_survive_a_broker_outage_and_a_daemon_crash(create_daemon, broker, tmp_path):
    daemon = create_daemon(bus={"config": broker.write_config(tmp_path / "bus.toml", "late")}).start()
    broker.bind_queue("late")
    broker.stop()
    try:
        builds = [daemon.submit(render_spec(name), submitter=name * 1000) for name in ("a", "b")]
        assert [daemon.wait(build)["state"] for build in builds] == ["succeeded", "succeeded"]
        recorded = daemon.run_json("events")
        assert {event["delivery"] for event in recorded} == {"waiting"}
        assert "Unsent messages: 10" in daemon.run_cli("status").stdout
        daemon.kill()
        daemon.start()
    finally:
        broker.start()
    wait_until(lambda: not daemon.client.overview()["unsent_messages"])
    assert list(dict.fromkeys(id for id, _, _ in broker.drain_queue("late"))) == [
        event["id"] for event in recorded
    ]


def test_a_missing_bus_file_is_an_error_and_not_localhost(create_daemon):
    assert (
        "bus.config: cannot read"
        in create_daemon(bus={"config": "missing.toml"}).run_cli("serve", status=2).stderr
    )


def test_fedora_messaging_sends_the_private_headers_attribute():
    body = {"status": 1, "chroot": CHROOT, "build": 1, "owner": "acme", "copr": "tools", "user": "u" * 200}
    body |= {"pkg": "a", "version": "1", "what": "", "ip": "", "who": "", "pid": 1}
    message = create_message(Message(topic=BUILD_END, body=body, uuid="stable-id", created_at=86_400.5))
    serialized = json.loads(dumps(message))
    assert (serialized["id"], serialized["headers"]["sent-at"]) == ("stable-id", "1970-01-02T00:00:00+00:00")
    assert "fedora_messaging_schema" in serialized["headers"]
    assert max(map(len, serialized["headers"])) <= 128
    assert message._properties.headers == serialized["headers"]  # what goes to the broker
