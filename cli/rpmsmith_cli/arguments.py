"""Parsers for option values that several commands take."""

import os
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.responses import BuildInfo, TaskInfo


def parse_define(text: str) -> tuple[str, str]:
    words = text.strip().removeprefix("%").split(maxsplit=1)
    if len(words) < 2:
        raise BadRequest(f"--define {text!r}: expected 'NAME VALUE'")
    return words[0], words[1]


def parse_repository(text: str) -> str:
    """Return a URL unchanged, and a directory as a file URL."""
    if "://" in text:
        return text
    if not Path(text, "repodata").is_dir():
        raise BadRequest(f"--repo {text!r} is neither a URL nor a directory that has repodata/")
    return Path(text).resolve().as_uri()


def parse_environment(arguments: list[str]) -> dict[str, str]:
    """Parse NAME=VALUE, and NAME for this process's value. No error message contains a value."""
    environment = {}
    for name, separator, value in (argument.partition("=") for argument in arguments):
        if not (name.isascii() and name.isidentifier()):
            raise BadRequest("--env: expected NAME or NAME=VALUE, with a NAME of letters, digits and _")
        if not separator and name not in os.environ:
            raise BadRequest(f"--env {name}: the variable is not set; set it, or pass --env {name}=VALUE")
        environment[name] = value if separator else os.environ[name]
        if any("\ud800" <= character <= "\udfff" for character in environment[name]):
            raise BadRequest(f"--env {name}: the value is not UTF-8 text")
    return environment


def select_tasks(build: BuildInfo, chroot: str | None) -> list[TaskInfo]:
    """Return the task that -r names, or else all tasks."""
    if tasks := [task for task in build["tasks"] if chroot in (None, task["chroot"])]:
        return tasks
    chroots = ", ".join(task["chroot"] for task in build["tasks"])
    raise BadRequest(f"build {build['id']} has no task for {chroot}, only for {chroots}")


def parse_labels(arguments: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, separator, value in (argument.partition("=") for argument in arguments):
        if not separator:
            raise BadRequest(f"--label {key!r}: expected KEY=VALUE")
        if labels.setdefault(key, value) != value:
            raise BadRequest(f"--label {key!r} is given with two different values")
    return labels
