"""Logs and events, from an offset and across a restart."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

from rpmsmith_backend.errors import NotFound
from tests.support.clients import read_log
from tests.support.daemon import CHROOT
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import GATED, render_spec


def test_a_finished_log_is_read_from_any_offset(http_daemon, finished_build):
    full_log = read_log(finished_build["tasks"][0], "builder-live.log").encode()
    assert len(full_log) > 100_000
    for offset in (0, 1, 70_000, len(full_log), 2**62):
        chunks = http_daemon.create_client().log(
            finished_build["id"], CHROOT, "builder", offset=offset, follow=offset % 2 == 0
        )
        assert b"".join(chunks) == full_log[offset:]
    tail = http_daemon.get(f"/api/v1/builds/{finished_build['id']}/tasks/{CHROOT}/logs/builder?tail=100")
    assert (tail.body, int(tail.headers["Log-Offset"])) == (full_log[-100:], len(full_log) - 100)
    assert http_daemon.run_cli("logs", finished_build["id"], "--builder", text=False).stdout == full_log
    with pytest.raises(NotFound, match="no task for"):
        list(http_daemon.client.log(finished_build["id"], "another-1-chroot"))


def test_following_the_log_of_a_task_that_never_starts_ends_with_it(workerless_daemon, project):
    build_id = workerless_daemon.submit(render_spec(), project)
    connection = workerless_daemon.connect()
    connection.request("GET", f"/api/v1/builds/{build_id}/tasks/{CHROOT}/logs/builder?follow=true")
    response = connection.getresponse()
    workerless_daemon.client.cancel(build_id)
    assert (response.status, response.read()) == (200, b"")
    connection.close()


@pytest.mark.slow
def test_a_follower_and_a_waiter_see_an_end_that_has_no_notification(workerless_daemon, project):
    client, build_id = workerless_daemon.client, workerless_daemon.submit(render_spec(), project)
    (result_dir := Path(workerless_daemon.get_task(build_id)["result_dir"])).mkdir(parents=True)
    chunks = []
    with ThreadPoolExecutor() as executor:
        waiter = executor.submit(client.build, build_id, wait=60)
        follower = executor.submit(chunks.extend, client.log(build_id, CHROOT, "builder", follow=True))
        for expected in (b"one\n", b"one\ntwo\n"):
            with (result_dir / "builder-live.log").open("ab") as log:
                log.write(expected[-4:])
            wait_until(lambda expected=expected: b"".join(chunks) == expected)
        for table, column in (("builds", "id"), ("tasks", "build_id")):
            workerless_daemon.execute_sql(
                f"UPDATE {table} SET state = 'canceled' WHERE {column} = {build_id}"
            )
        assert waiter.result(30)["state"] == "canceled"
        follower.result(30)


def test_followers_miss_and_repeat_nothing_across_a_crash(tmp_path):
    with ThreadPoolExecutor() as executor, HttpDaemonHarness(tmp_path) as http_daemon:
        client, chunks, events = http_daemon.start().create_client(), [], []
        build_id = http_daemon.submit(render_spec(build=GATED))
        followers = [
            executor.submit(chunks.extend, client.log(build_id, CHROOT, "builder", follow=True)),
            executor.submit(events.extend, islice(client.follow_events(), 5)),
        ]
        wait_until(lambda: b"\nat the gate\n" in b"".join(chunks) and len(events) == 2)
        http_daemon.kill()
        http_daemon.start().open_gate()
        for follower in followers:
            follower.result(60)
        assert b"".join(chunks).decode() == read_log(http_daemon.wait(build_id), "builder-live.log")
        assert events == list(client.events())


def test_the_event_stream_resumes_after_the_last_event_id(http_daemon, finished_build):
    first, *rest = http_daemon.client.events(build_id=finished_build["id"])
    connection = http_daemon.connect()
    headers = {"Last-Event-ID": str(first["sequence"])}
    connection.request("GET", f"/api/v1/events/stream?build={finished_build['id']}", headers=headers)
    response = connection.getresponse()
    assert response.headers.get_content_type() == "text/event-stream"
    fields = (line.decode().rstrip().partition(": ")[::2] for line in response if line[:1] in b"id")
    received = [(name, json.loads(value)) for name, value in islice(fields, 2 * len(rest))]
    connection.close()
    assert received == [field for event in rest for field in (("data", event), ("id", event["sequence"]))]
    assert (
        http_daemon.run_json("events", "--build", finished_build["id"], "--after", first["sequence"]) == rest
    )
    assert http_daemon.run_json("events", "--build", 10**9) == []


def test_the_daemons_log_is_filtered(http_daemon, finished_build):
    http_daemon.build(render_spec(build="false"), "api/failing")
    lines = http_daemon.run_cli("logs", "-p", "@api/built").stdout.splitlines()
    assert lines
    assert all(f"[{finished_build['id']}-{CHROOT}]" in line for line in lines)
    action_id = http_daemon.client.act("POST", "/projects/api/failing/regenerate", {})["id"]
    entries = map(json.loads, http_daemon.run_cli("logs", "-p", "api/failing", "--json").stdout.splitlines())
    assert (f"action-{action_id}", "Starting regenerate on api/failing") in [
        (entry["task"], entry["message"]) for entry in entries
    ]
    assert not list(http_daemon.client.read_daemon_log(project="@api/built", chroot="other-1-x86_64"))
    errors = http_daemon.run_cli("logs", "--level", "error").stdout.splitlines()
    assert errors
    assert all("[ ERROR]" in line for line in errors)
