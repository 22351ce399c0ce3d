"""Reads what a log pane has not shown yet. An update has at most TAIL_SIZE bytes of the log."""

from pathlib import Path
from typing import NamedTuple

from rpmsmith_backend.system import logfiles
from rpmsmith_backend.system.ansi import Span, TerminalDecoder

TAIL_SIZE = 256 * 2**10
MAX_SEQUENCE_COUNT = 4000  # in an update, whose time they dominate


class LogUpdate(NamedTuple):
    start: int  # the offset of `lines`. If it is not the requested one, the pane is cleared.
    lines: list[Span]
    last_line: list[Span]  # unfinished, so the next update replaces it
    offset: int  # this and `style` are the arguments for the next update
    style: str
    size: int  # of the whole log


def read_update(path: Path, offset: int, style: str) -> LogUpdate:
    size, data = logfiles.get_log_size(path), b""
    start = max(offset if offset <= size else 0, size - TAIL_SIZE)  # a variant's log may start again
    if start < size and (file := logfiles.open_log_at(path, start)):
        with file:
            data = file.read(size - start)
    while data.count(b"\x1b") > MAX_SEQUENCE_COUNT:
        start, data = start + len(data) // 4, data[len(data) // 4 :]
    if start not in (0, offset) and (line_end := data.find(b"\n", 0, -1) + 1):
        start, data = start + line_end, data[line_end:]
    decoder, end = TerminalDecoder(style if start == offset else ""), data.rfind(b"\n") + 1
    lines = decoder.decode_text(data[:end].decode(errors="replace"))
    style = decoder.get_state()
    return LogUpdate(
        start, lines, decoder.decode_text(data[end:].decode(errors="replace")), start + end, style, size
    )
