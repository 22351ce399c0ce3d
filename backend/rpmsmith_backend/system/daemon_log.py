"""The daemon's own log, which all its processes append to. Each entry names its task and its project."""

import json
import logging
import logging.handlers
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import NamedTuple, cast

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.responses import LogEntry, LogLevel

PREFIX = "[%(asctime)s][%(levelname)6s][PID:%(process)d]"
TEXT_LINE = re.compile(
    r"\[(?P<time>[^]]+)\]\[ *(?P<level>INFO|WARNING|ERROR|CRITICAL)\]\[PID:(?P<pid>[0-9]+)\]"
    r"\[(?P<task>[^]]+)\](?:\[(?P<project>[^]]+)\])? (?P<message>.*)"
)
SILENCED_LOGGERS = ("alembic", "fedora_messaging", "paramiko", "pika", "rq", "twisted", "gnupg")


def escape_control_characters(text: str) -> str:
    """Escape the control characters and surrogates in untrusted `text`, except tab and newline."""
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text
    )


class LogLabels(NamedTuple):
    project: str | None = None
    task: str | None = None
    stage: str | None = None


_label_source = ContextVar[Callable[[], LogLabels]]("label_source", default=LogLabels)


def set_log_labels(get_labels: Callable[[], LogLabels]) -> None:
    """Label every later record of the current context. `get_labels` is called for each one."""
    _label_source.set(get_labels)


def format_text(entry: LogEntry) -> str:
    """Return one line for each line of the message, so that no message can imitate an entry."""
    local_time = datetime.fromisoformat(entry["time"]).astimezone()
    fields = {
        "asctime": f"{local_time:%Y-%m-%d %H:%M:%S},{local_time.microsecond // 1000:03}",
        "levelname": entry["level"].upper(),
        "process": entry["pid"],
    }
    labels = "".join(f"[{label}]" for label in (entry["task"] or "daemon", entry["project"]) if label)
    return "\n".join(f"{PREFIX % fields}{labels} {line}" for line in entry["message"].split("\n"))


def parse_line(line: bytes) -> LogEntry | None:
    """Parse a line in either format. Return None for one that a full disk has truncated."""
    with suppress(ValueError):
        if line.startswith(b"{"):
            entry: LogEntry = json.loads(line)
            return entry if entry.keys() == LogEntry.__required_keys__ else None
        if match := TEXT_LINE.fullmatch(line.decode(errors="replace")):
            return LogEntry(
                time=_format_utc_time(datetime.fromisoformat(match["time"])),
                level=cast("LogLevel", match["level"].lower()),
                pid=int(match["pid"]),
                project=match["project"],
                task=None if match["task"] == "daemon" else match["task"],
                stage=None,
                message=match["message"],
            )
    return None


def _format_utc_time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _EntryFormatter(logging.Formatter):
    def __init__(self, installation: Installation) -> None:
        super().__init__()
        self._installation = installation

    def format(self, record: logging.LogRecord) -> str:
        labels = _label_source.get()()
        entry = LogEntry(
            time=_format_utc_time(datetime.fromtimestamp(record.created, UTC)),
            level=cast("LogLevel", record.levelname.lower()),
            pid=record.process or 0,
            project=labels.project,
            task=getattr(record, "task", labels.task),
            stage=labels.stage,
            message=escape_control_characters(super().format(record)),
        )
        is_json = self._installation.config.log.format == "json"
        return json.dumps(entry, ensure_ascii=False) if is_json else format_text(entry)


def configure_logging(installation: Installation, *, echo: bool) -> None:
    handlers: list[logging.Handler] = [
        logging.handlers.WatchedFileHandler(installation.log_file, encoding="utf-8")
    ]
    if echo:
        handlers.append(logging.StreamHandler(sys.stderr))
    for handler in handlers:
        handler.setFormatter(_EntryFormatter(installation))
    logging.basicConfig(level=logging.INFO, handlers=handlers, force=True)
    logging.raiseExceptions = False  # a failed write, as on a full disk, is dropped
    for name in SILENCED_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
