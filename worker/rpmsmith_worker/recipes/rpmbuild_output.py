"""Parses rpmbuild's output for its phases, written packages, warnings and errors."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from rpmsmith_backend.system.ansi import strip_controls

BLOCK = 4 * 2**20
MAX_LINE_LENGTH = 400
MAX_ITEMS, MAX_WARNINGS = 20_000, 100
ERROR_SEARCH_SIZE = 256 * 2**10

# It begins with the newline, which lets the search skip ahead. rpm 4.20's %mkbuilddir is no phase.
EVENT = re.compile(
    rb"\n(?:Executing\(%(?!mkbuilddir)(?P<phase>[a-z_]{1,30})\): |(?P<files>Processing files: )"
    rb"|(?P<cut>\[rpmsmith: the log was cut)"
    # rpm's own scripts continue without a program, and leave a package incomplete.
    rb"|/usr/(?:lib/rpm/[\w./-]{1,99}|bin/find-debuginfo): (?:line )?\d+: (?P<program>[\w.+-]{1,99}): "
    rb"(?:command )?not found"
    # A %(...) that fails expands to nothing, and rpm continues.
    rb"|sh: (?:line )?\d+: (?P<expansion>[^\n]{1,400})(?=\n)"
    rb"|Wrote: (?P<wrote>[^\n]{1,4000}\.rpm)(?=\n)|warning: (?P<warning>[^\n]{1,4000})(?=\n))"
)
NOISE = re.compile(
    r"\s*$|Executing\(|==> resolving |\+ (umask |cd |RPM_EC=|exit 0|export |unset |[A-Z_]+=)"
    r"|\+\+ jobs -p|Building (target|for) "
)
# These two sections only repeat earlier lines. Only the notes of spec_checks.sh follow them.
SUMMARY_SECTIONS = re.compile(
    rb"\n\nRPM build (?:errors|warnings):\n(?: .*\n|\n|RPM build errors:\n)*+(?=(?:\tunexpanded .*\n)*\Z)"
)
ERROR = re.compile(
    r"(?i)(?<![\w-])(error|fatal)(:|\[| [0-9])|\*\*\* |undefined reference|not found|No such file"
)


@dataclass
class RpmbuildOutput:
    phases: list[str] = field(default_factory=list)  # in order, and the last is where it stopped
    written: list[str] = field(default_factory=list)  # paths on the builder
    warnings: list[str] = field(default_factory=list)
    packaged_from: int = 0  # no script of the spec ran after written[packaged_from:] began
    packaging_cut: bool = False  # so `packaged` may lack some

    @property
    def packaged(self) -> list[str]:
        """The packages of rpmbuild's last step, without those that a script reported earlier."""
        return self.written[self.packaged_from :]

    def enter_phase(self, phase: str) -> None:
        if phase in self.phases:
            self.phases.remove(phase)
        self.phases = [*self.phases[-20:], phase]


def read_output(log: Path, start: int = 0) -> RpmbuildOutput:
    output = RpmbuildOutput()
    for event in _iter_events(log, start):
        text = _decode_line(event[event.lastgroup or 0])
        if event["phase"]:
            output.enter_phase("files" if text in ("doc", "license") else text)
        elif event["files"]:
            output.enter_phase("files")
            output.packaged_from, output.packaging_cut = len(output.written), False
        elif event["cut"]:
            output.packaging_cut = True
        elif event["wrote"]:
            if len(output.written) >= MAX_ITEMS:  # no build has so many packages, so a script printed these
                output.written, output.packaged_from, output.packaging_cut = [], 0, True
            output.written.append(text)
        elif len(output.warnings) < MAX_WARNINGS and not (event["expansion"] and output.phases):
            if event["expansion"]:
                text = f"A %(...) of the spec failed, so its value may be empty: {text}"
            if event["program"]:
                text = f"The builder has no {text}, which rpm's scripts need, so a package may be incomplete"
            # The build root's name differs between packages that have the same fault.
            warning = re.sub(r"/\S*/BUILDROOT(/[^/\s]+-[^/\s]+)?(?=/)", "", text)[:MAX_LINE_LENGTH]
            if warning not in output.warnings:
                output.warnings.append(warning)
    return output


def extract_error_lines(log: Path, start: int = 0) -> list[str]:
    """Return the last lines before the failure, preceded by the first few earlier lines that match ERROR."""
    with log.open("rb") as file:
        file.seek(max(start, file.seek(0, os.SEEK_END) - ERROR_SEARCH_SIZE))
        text = file.read(ERROR_SEARCH_SIZE)
    text = SUMMARY_SECTIONS.sub(b"\n", text, count=1)
    section_start = max(0, text.rfind(b"\nExecuting("))
    # The scripts of %doc and %license run after an error in %files, and their traces would hide it.
    is_in_files = text.startswith((b"\nExecuting(%doc)", b"\nExecuting(%license)"), section_start)
    if is_in_files:
        section_start = max(0, text.rfind(b"\nProcessing files: "))
    lines = [_decode_line(line) for line in text[section_start:].split(b"\n")]
    lines = [line for line in lines if not NOISE.match(line) and not (is_in_files and line.startswith("+"))]
    earlier = [line for line in lines[:-12] if ERROR.search(line)][:6]
    return [*map(_shorten_line, earlier), *(["..."] if earlier else []), *map(_shorten_line, lines[-12:])]


def _shorten_line(line: str) -> str:
    """Keep the start, which names the file. A first match of ERROR that is far from it is kept too."""
    if len(line) <= MAX_LINE_LENGTH:
        return line
    half_length = MAX_LINE_LENGTH // 2
    if (error := ERROR.search(line)) and error.start() > MAX_LINE_LENGTH - half_length // 2:
        line = f"{line[:half_length]} ... {line[error.start() :]}"
    return line if len(line) <= MAX_LINE_LENGTH else f"{line[: MAX_LINE_LENGTH - 3]}..."


def _iter_events(log: Path, start: int) -> Iterator[re.Match[bytes]]:
    with log.open("rb") as file:
        file.seek(start)
        rest = b"\n"
        while block := file.read(BLOCK):
            block = rest + block
            end = block.rfind(b"\n")
            yield from EVENT.finditer(block, 0, end + 1)
            rest = block[end:] if len(block) - end < 8192 and end >= 0 else b""


def _decode_line(data: bytes) -> str:
    return strip_controls(data.decode(errors="replace"))
