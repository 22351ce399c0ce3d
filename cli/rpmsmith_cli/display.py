"""Format builds, tables and progress as text. Animated output is written only to a terminal."""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rpmsmith_backend.formatting import (
    format_duration,
    format_elapsed_time,
    format_nevra,
    format_revision,
    format_state_detail,
    format_uninstallable,
)
from rpmsmith_backend.responses import BuildInfo, TaskInfo
from rpmsmith_backend.states import State


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_notice(text: str) -> None:
    """Print one line on standard error. `text` may quote a stranger's file names."""
    print("".join(each if each.isprintable() else "?" for each in text), file=sys.stderr, flush=True)


def format_names(paths: Sequence[Path], directory: Path, limit: int = 5) -> str:
    names = ", ".join(str(path.relative_to(directory, walk_up=True)) for path in paths[:limit])
    return names + f" and {len(paths) - limit} more" * (len(paths) > limit)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def escape_log_text(text: str) -> bytes:
    """Return a builder's untrusted output in a form that cannot control a terminal."""
    from rpmsmith_backend.system.daemon_log import escape_control_characters

    return escape_control_characters(text.replace("\r", "")).encode()


def print_build(build: BuildInfo, *, as_json: bool) -> None:
    if as_json:
        print_json(build)
        return
    package = " ".join(filter(None, (build["package"], build["version"])))
    print(f"Build {build['id']} {build['state']}: {package} in {build['project']}")
    if build["state"] != State.SUCCEEDED and (published := build.get("published")):
        print(f"Its packages are published in: {', '.join(published)}")
    if is_scratch := build.get("scratch", False):
        hint = f"; `rpmsmith download {build['id']}` copies its RPMs" * (build["state"] == State.SUCCEEDED)
        print(f"It is a scratch build, and publishes nothing{hint}")
    if labels := build.get("labels"):
        print("Labels:", ", ".join(f"{key}={value}" for key, value in labels.items()))
    for task in build["tasks"]:
        fields = (task["state"], format_state_detail(task), format_elapsed_time(task))
        print(f"\n{task['chroot']}: {', '.join(filter(None, fields))}")
        for label, lines in _format_task_details(task, build["id"], is_scratch).items():
            for index, line in enumerate(lines):
                print(f"  {'' if index else label:<11} {line}")


def _format_task_details(task: TaskInfo, build_id: int, is_scratch: bool) -> dict[str, list[str]]:
    variants, succeeded = task["summary"], task["state"] == State.SUCCEEDED
    stages = ", ".join(f"{stage} {format_duration(seconds)}" for stage, seconds in task["stages"].items())
    reason = task["reason"]["message"] if task["reason"] else ""
    width = max((len(variant["name"]) for variant in variants), default=0)
    builder, idle_time = task.get("builder"), task.get("log_idle_seconds")  # an older daemon sends neither
    return {
        "reason": reason.splitlines(),
        "variants": [
            f"{variant['name']:<{width}}  {variant['state']}"
            + (f" in {phase}" if (phase := variant["failed_in"]) else "")
            + "".join(f": {line}" for line in variant["explanation"] if not phase)
            for variant in (variants if len(variants) > 1 else ())
        ],
        "also": [
            line
            for variant in variants
            if variant["state"] == State.FAILED
            and variant["failed_in"]
            and variant.get("reason", "") not in reason
            for line in variant["reason"].splitlines()
        ],
        "commits": [format_revision(variant) for variant in variants if "revision" in variant],
        "warnings": [
            *dict.fromkeys(warning for variant in variants for warning in variant["warnings"]),
            *map(format_uninstallable, task.get("uninstallable") or ()),
        ],
        "packages": [format_nevra(package) for package in task["packages"]],
        "builder": ["{host} in pool {pool}, at {address}".format_map(builder)] if builder else [],
        "kept": [
            f"until {time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(kept_until))}",
            f"`rpmsmith shell {build_id}` enters the builder, and `rpmsmith release {build_id}` frees it",
        ]
        if (kept_until := task.get("kept_until"))
        else [],
        "log": [] if idle_time is None else [f"idle for {format_duration(idle_time)}"],
        "stages": [stages] if stages else [],
        "results": [task["result_dir"]] if task["started_at"] or succeeded else [],
        "repository": [task["repo_dir"], task["repo_file"]] if succeeded and not is_scratch else [],
    }


def track_progress(chunks: Iterable[bytes], size: int | None, label: str) -> Iterator[bytes]:
    if not sys.stderr.isatty():
        yield from chunks
        return
    from tqdm import tqdm

    with tqdm(total=size, desc=label, unit="B", unit_scale=True, delay=0.3, leave=False) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk) if size is None else min(len(chunk), size - bar.n))


class StatusLine:
    """A terminal gets one line that is rewritten in place. A pipe gets a new line for each change."""

    def __init__(self) -> None:
        self._text, self._started_at = "", time.monotonic()

    def show(self, text: str) -> None:
        if sys.stderr.isatty():
            elapsed = format_duration(time.monotonic() - self._started_at)
            print(f"\r\033[K\033[?7l{text}  {elapsed}\033[?7h", end="", file=sys.stderr, flush=True)
        elif text != self._text:
            print(text, file=sys.stderr, flush=True)
        self._text = text

    def clear(self) -> None:
        if self._text and sys.stderr.isatty():
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        self._text = ""
