"""Decodes a build's terminal output. Colours and emphasis are kept, and every other control is dropped."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby

from rich.ansi import AnsiDecoder
from rich.color import ColorSystem
from rich.style import Style

from rpmsmith_backend.system.daemon_log import escape_control_characters

type Span = tuple[str, str]  # its text, and its CSS classes

SGR_PATTERN = r"\x1b\[[0-9;:]{0,64}m"
# rich leaves parts of these as text. The last of them may be cut off by the end of the line.
OTHER_CONTROLS = re.compile(
    rf"(?!{SGR_PATTERN})\x1b(?:\[[0-?]*[ -/]*[@-~]?|[]PX^_][^\x07\x1b]*|[ -/]*[0-~]?)|[\x07\x08\x0e\x0f]"
)
COLON_PARAMETERS = re.compile(r"(?<=[\[;])([0-9]*):([0-9:]*)")
EMPHASES = ("bold", "dim", "italic", "underline")


class TerminalDecoder:
    """A style lasts across lines. `state` is an earlier decoder's `get_state()`."""

    def __init__(self, state: str = "") -> None:
        self._decoder = AnsiDecoder()
        self.decode_line(state)

    def get_state(self) -> str:
        """Return the escape sequence that selects the current style."""
        return self._decoder.style.render(" ", color_system=ColorSystem.STANDARD).partition(" ")[0]

    def decode_line(self, line: str) -> list[Span]:
        """Only the text after the last carriage return of `line` is kept."""
        overwritten, _, line = _normalize_controls(line).rstrip("\r").rpartition("\r")
        if "\x1b" in overwritten:
            self._decoder.decode_line("".join(re.findall(SGR_PATTERN, overwritten)[-8:]))
        if "\x1b" not in line:
            return [(escape_control_characters(line), _list_classes(self._decoder.style))]
        text, spans, position = self._decoder.decode_line(line), [], 0
        plain = text.plain
        for start, end, style in text.spans:
            spans += [(plain[position:start], ""), (plain[start:end], _list_classes(style))]
            position = end
        spans.append((plain[position:], ""))
        return [(escape_control_characters(part), classes) for part, classes in spans if part]

    def decode_text(self, text: str) -> list[Span]:
        """Adjacent spans of one style are joined."""
        runs: list[tuple[list[str], str]] = []
        for index, line in enumerate(_split_lines(text)):
            newline = [("\n", runs[-1][1] if runs else "")] if index else []
            for part, classes in (*newline, *self.decode_line(line)):
                if runs and runs[-1][1] == classes:
                    runs[-1][0].append(part)
                elif part:
                    runs.append(([part], classes))
        return [("".join(parts), classes) for parts, classes in runs]


def strip_controls(line: str) -> str:
    """Return the text that a terminal would show of `line`, without its styles."""
    return "".join(text for text, _ in TerminalDecoder().decode_line(line))


def _split_lines(text: str) -> Iterator[str]:
    """Adjacent lines without an escape or a carriage return stay together, which is much faster."""
    for has_controls, lines in groupby(text.split("\n"), lambda line: "\x1b" in line or "\r" in line):
        group = list(lines)
        yield from group if has_controls else ["\n".join(group)]


def _normalize_controls(line: str) -> str:
    """Leave only the sequences that rich understands: SGR, with semicolons between the parameters."""

    def replace_colons(match: re.Match[str]) -> str:
        code, arguments = match[1], match[2].split(":")
        if code == "4":  # a kind of underline
            return "24" if arguments == ["0"] else "4"
        if code not in ("38", "48"):
            return "999"  # ignored, whereas an empty parameter is a reset
        return ";".join([code, arguments[0], *arguments[1:][-3:]])  # without the colour space

    line = OTHER_CONTROLS.sub("", line)
    if "\x1b" not in line or ":" not in line:
        return line
    return re.sub(
        r"\x1b\[[0-9;]*:[0-9;:]*m", lambda match: COLON_PARAMETERS.sub(replace_colons, match[0]), line
    )


@lru_cache(maxsize=1024)
def _list_classes(style: Style | str) -> str:
    """Colours are reduced to the eight standard ones, since a page may have no style attribute."""
    assert isinstance(style, Style)
    classes = [name for name in EMPHASES if getattr(style, name)]
    for prefix, color in (("fg", style.color), ("bg", style.bgcolor)):
        if color and not color.is_default:
            classes.append(f"{prefix}{(color.downgrade(ColorSystem.STANDARD).number or 0) % 8}")
    return " ".join(classes)
