"""Read the tags that a spec states literally. Whatever needs rpm is left to an evaluation on a builder."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import format_evr

MAX_SIZE = 16 * 2**20
TAG = re.compile(r"(?i)\s*(name|epoch|version|release|url|source|patch)[0-9]*\s*:\s*(.*\S)\s*")
TAG_MACRO = re.compile(r"%\{(name|version|url)\}|%(name|version|url)\b")
PREAMBLE_END = re.compile(r"(?im)^%(package|description|prep|build|install|files)\b")
FILE_TAG = re.compile(r"(?im)^\s*((source|patch)[0-9]*\s*:|%(source|patch)list)")
# Syntax that runs code or reads a file, and a definition that would change TAG_MACRO's value.
DYNAMIC_SYNTAX = re.compile(
    r"%\(|%\{?(lua|include|load|expand|exists)\b|%(define|global|undefine)\s+(name|version|url)\b"
)
# A line of the preamble that is a whole statement, and cannot expand to a tag.
DIRECTIVE = re.compile(
    r"\s*%(?:(?P<if>if\w*)|(?P<endif>endif)|el(?:se|if\w*)|define|global|undefine|bcond\w*)\b"
)


@dataclass
class Spec:
    name: str | None = None
    epoch: int | None = None
    version: str | None = None
    release: str | None = None
    sources: list[str] = field(default_factory=list)  # the values of the tags
    patches: list[str] = field(default_factory=list)
    prep: str | None = None
    is_excluded: bool = False  # by its ExclusiveArch or ExcludeArch, unless a BuildRequires changes that
    lists_all_files: bool = True

    @property
    def evr(self) -> str | None:
        return format_evr(self.epoch, self.version, self.release) if self.version and self.release else None


def read_spec(path: Path) -> Spec:
    if path.stat().st_size > MAX_SIZE:
        raise BadRequest(f"{path} is not a spec: it is larger than {MAX_SIZE >> 20} MiB")
    text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if "\0" in text:
        raise BadRequest(f"{path} is not a spec: it is binary or UTF-16 text (save it as UTF-8)")
    if not re.search(r"(?im)^[ \t]*(name[ \t]*:|%)", text):
        raise BadRequest(f"{path} is not a spec: it has no Name tag")
    return read_literal_tags(text)


def read_literal_tags(text: str) -> Spec:
    text = re.split(r"(?m)^%changelog\b", text)[0]
    preamble = PREAMBLE_END.split(text, maxsplit=1)[0]
    spec = _read_preamble(preamble)
    if DYNAMIC_SYNTAX.search(text) or FILE_TAG.search(text, len(preamble)):
        spec.lists_all_files = False
    return spec


def _read_preamble(preamble: str) -> Spec:
    spec, values, depth = Spec(), dict[str, str | None](), 0
    for line in preamble.split("\n"):
        if line.rstrip().endswith("\\") or line.count("{") != line.count("}"):  # the next line belongs to it
            spec.lists_all_files = False
            break
        if directive := DIRECTIVE.match(line):
            depth += bool(directive["if"]) - bool(directive["endif"])
        elif re.match(r"\s*(#.*)?%", line.replace("%%", "")):  # rpm expands macros in comments too
            spec.lists_all_files = False
        elif match := TAG.fullmatch(line):
            tag = match[1].lower()
            text = TAG_MACRO.sub(lambda macro: values.get(macro[1] or macro[2]) or "%", match[2])
            text = text.replace("%{?dist}", "") if tag == "release" else text
            value = values[tag] = None if depth or re.search(r"[%\s]", text) else text
            if tag in ("source", "patch"):
                (spec.sources if tag == "source" else spec.patches).append(value or "")
                spec.lists_all_files &= value is not None
    spec.name, spec.version, spec.release = (
        value if (value := values.get(tag)) and re.fullmatch("[!-~]{1,300}", value) else None
        for tag in ("name", "version", "release")
    )
    if re.fullmatch("[0-9]{1,10}", epoch := values.get("epoch") or ""):
        spec.epoch = int(epoch)
    return spec
