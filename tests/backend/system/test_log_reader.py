"""Reading the daemon's log from a cursor."""

import gzip
import json
import subprocess

import pytest

from rpmsmith_backend.names import Project
from rpmsmith_backend.system import log_reader
from rpmsmith_backend.system.daemon_log import format_text, parse_line
from rpmsmith_backend.system.log_reader import LogFilter
from tests.support.daemon import RPMSMITH
from tests.support.polling import wait_until


def create_entry(message, **values):
    entry = {"time": "2027-01-08T17:00:00.123Z", "level": "info", "pid": 1, "message": message}
    return entry | dict.fromkeys(("project", "task", "stage")) | values


def append_entries(path, *messages):
    with path.open("a") as file:
        file.writelines(f"{format_text(create_entry(message))}\n" for message in messages)


def read_messages(path, cursor):
    messages = []
    while True:
        page = log_reader.read_page(path, cursor, LogFilter())
        messages, cursor = messages + [entry["message"] for entry in page["entries"]], page["next_after"]
        if not page["has_more"]:
            return messages, cursor


@pytest.mark.parametrize(("older", "newer"), [(".10", ".9"), ("-20270101", "-20270108")])
def test_a_cursor_outlasts_rotation_compression_and_deletion(tmp_path, monkeypatch, older, newer):
    monkeypatch.setattr(log_reader, "PAGE_SIZE", 1)
    path = tmp_path / "rpmsmith.log"
    append_entries(path, "skipped", "a")
    messages, cursor = read_messages(path, log_reader.find_tail_cursor(path, path.stat().st_size - 1))
    assert messages == ["a"]
    append_entries(path, "b")
    (compressed := tmp_path / f"{path.name}{older}.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.write_text("")
    append_entries(tmp_path / f"{path.name}{newer}", "c", "d")
    messages, last_cursor = read_messages(path, cursor)
    assert messages == ["b", "c", "d"]

    line = json.dumps(create_entry("e"))
    path.write_text(line)
    assert read_messages(path, last_cursor) == ([], last_cursor)  # the line is incomplete
    path.write_text(f"{line}\n")
    assert read_messages(path, last_cursor)[0] == ["e"]
    compressed.unlink()
    assert read_messages(path, cursor)[0] == ["c", "d", "e"]


def test_a_message_cannot_imitate_a_label_or_an_entry():
    forged = format_text(create_entry("forged", task="1-a-1-x", project="victim/p"))
    lines = format_text(create_entry(f"[victim/p] text\n{forged}")).encode().splitlines()
    assert [parse_line(line) for line in lines] == [create_entry("[victim/p] text"), create_entry(forged)]


@pytest.mark.parametrize(
    ("selected", "project", "task", "expected"),
    [
        ("a/p", "a/p:pr:7", "1-a-1-x", True),
        ("a/p", "a/p2", "1-a-1-x", False),
        ("a/p", None, None, False),
        ("a/p:pr:7", "a/p", "1-a-1-x", False),
        ("a/p:pr:7", "a/p", "action-1", True),
    ],
)
def test_the_project_filter(selected, project, task, expected):
    log_filter = LogFilter(project=Project.parse(selected))
    assert log_filter.matches(create_entry("", project=project, task=task)) is expected


def test_following_loses_and_repeats_no_line_over_a_restart(create_daemon, tmp_path):
    daemon, output = create_daemon(workers={"slots": 0}).start(), tmp_path / "output"
    with (
        output.open("wb") as file,
        subprocess.Popen([RPMSMITH, "logs", "-f"], env=daemon.env, stdout=file) as follower,
    ):
        try:
            wait_until(lambda: "only recorded" in output.read_text())
            daemon.stop()
            append_entries(daemon.state / "log/rpmsmith.log", *map(str, range(5000)))
            daemon.start()
            wait_until(lambda: output.read_text() == daemon.read_daemon_log())
        finally:
            follower.terminate()
    assert "Stopping" in output.read_text()
