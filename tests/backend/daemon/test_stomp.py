"""STOMP, and several brokers at once, with RabbitMQ's plugin."""

import json
import socket
from contextlib import closing

import pytest
from copr_messaging.stomp import message_object_from_raw

from rpmsmith_backend.brokers import stomp
from rpmsmith_backend.config.brokers import StompBroker
from rpmsmith_backend.store.tables import Message
from rpmsmith_backend.tasks import outbox
from tests.support.daemon import CHROOT
from tests.support.polling import find_free_port, wait_until
from tests.support.specs import render_spec

pytestmark = pytest.mark.xdist_group("broker")

MESSAGE = Message(topic=outbox.KEY_CHANGED, uuid="stable-id", body={"what": "é\n:\0"})


def parse_copr_message(topic, body):
    """Parse it as Copr's own consumer does."""
    message = message_object_from_raw({"destination": "/topic/copr", "topic": topic}, body)
    message.validate()
    return message


def test_each_broker_gets_every_message_once_although_another_is_down(create_daemon, broker, tmp_path):
    dead_host = f"127.0.0.1:{find_free_port()}"
    legacy = broker.configure_stomp("legacy", topics="copr")
    legacy["hosts"].insert(0, dead_host)
    late = broker.configure_stomp("stomp-late")
    broker.bind_queue("second")
    bus = {"amqp": [{"name": "second", "config": broker.write_config(tmp_path / "bus.toml", "second")}]}
    daemon = create_daemon(bus={**bus, "stomp": [legacy, {**late, "hosts": [dead_host]}]}).start()
    daemon.build(render_spec(), submitter="ann")
    wait_until(lambda: all(event["waiting_for"] == ["stomp-late"] for event in daemon.client.events()))
    events = list(daemon.client.events())
    assert [event["delivery"] for event in events] == ["waiting"] * 5
    assert "broker stomp-late does not confirm" in wait_until(lambda: daemon.client.overview()["problems"])[0]

    daemon.stop()
    daemon.configure(bus={**bus, "stomp": [legacy, late]})
    daemon.start()
    wait_until(lambda: not daemon.client.overview()["unsent_messages"])
    assert not daemon.client.overview()["problems"]
    assert [each[0] for each in broker.drain_queue("second")] == [event["id"] for event in events]
    deliveries = broker.take_deliveries("stomp-late")
    assert [each[1].headers["rpmsmith-id"] for each in deliveries] == [event["id"] for event in events]
    assert {(each[1].content_type, each[1].delivery_mode) for each in deliveries} == {("application/json", 2)}
    assert (deliveries[2][1].headers["topic"], json.loads(deliveries[2][2])) == (
        events[2]["topic"],
        events[2]["body"],
    )
    start, chroot_start, end = (
        parse_copr_message(properties.headers["topic"], body)
        for _, properties, body in broker.take_deliveries("legacy")
    )
    assert (start.body["status"], chroot_start.body) == ("RUNNING", {"chroot": CHROOT})
    assert (end.status, end.build_id, end.package_name, end.body["submitter"]) == (
        "succeeded",
        1,
        "hello",
        "ann",
    )

    assert daemon.run_json("events", "--resend", "--broker", "legacy") == {"count": 3}
    wait_until(lambda: not daemon.client.overview()["unsent_messages"])
    assert (len(broker.take_deliveries("legacy")), broker.take_deliveries("stomp-late")) == (3, [])


@pytest.mark.parametrize(("status", "name"), [(0, "FAILURE"), (2, "CANCELED"), (5, "SKIPPED")])
def test_a_source_task_has_the_body_that_copr_sends(status, name):
    body = {"build": 1, "owner": "a", "copr": "b", "chroot": "srpm-builds", "status": status}
    body |= dict.fromkeys(("user", "pkg", "version", "ip"))
    topic, converted = stomp.convert_message(Message(topic=outbox.BUILD_END, body=body))
    assert (converted["status"], converted["package"], converted["builder"]) == (name, "None-None", "None")
    assert parse_copr_message(topic, json.dumps(converted)).package_name is None


def test_tls_verifies_the_certificate_and_the_host_name(broker):
    def publish(host, **keys):
        table = broker.configure_stomp("secure", hosts=[f"{host}:{broker.stomp_tls_port}"], **keys)
        stomp.StompPublisher(StompBroker(**table)).publish_message(MESSAGE)

    publish("127.0.0.1", ca_file=broker.dir / "cert.pem")
    assert [json.loads(each[2]) for each in broker.take_deliveries("secure")] == [MESSAGE.body]
    with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        publish("127.0.0.1", tls=True)
    with pytest.raises(ConnectionError, match="Hostname mismatch"):
        publish("localhost", ca_file=broker.dir / "cert.pem")


@pytest.mark.parametrize(
    ("keys", "error"),
    [({"password": "hunter2"}, "Access refused"), ({"destination": "/default"}, "destination")],
)
def test_a_message_without_a_receipt_is_not_sent(broker, keys, error):
    publisher = stomp.StompPublisher(StompBroker(**broker.configure_stomp("refused", **keys)))
    with pytest.raises(ConnectionError, match=error) as raised:
        publisher.publish_message(MESSAGE)
    assert "hunter2" not in str(raised.value)


@pytest.mark.slow
def test_a_silent_host_is_skipped_and_a_restarted_one_is_used_again(broker):
    with closing(socket.create_server(("127.0.0.1", 0))) as silent:
        table = broker.configure_stomp("failover")
        table["hosts"].insert(0, f"127.0.0.1:{silent.getsockname()[1]}")
        publisher = stomp.StompPublisher(StompBroker(**table))
        publisher.publish_message(MESSAGE)
        broker.stop()
        broker.start()
        publisher.publish_message(MESSAGE)
    assert len(broker.take_deliveries("failover")) == 2


@pytest.mark.slow
def test_doctor_logs_in_to_each_host(create_daemon, broker):
    dead_host = f"127.0.0.1:{find_free_port()}"
    good, partial, bad = (broker.configure_stomp(name) for name in ("good", "partial", "bad"))
    partial["hosts"].append(dead_host)
    daemon = create_daemon(bus={"stomp": [good, partial, {**bad, "password": "wrong"}]})
    checks = {check["check"]: str(check) for check in daemon.run_json("doctor", status=1)}
    assert "logged in" in checks["broker good"] and "Access refused" in checks["broker bad"]
    assert "Connection refused" in checks["broker partial"] and "warning" in checks["broker partial"]
