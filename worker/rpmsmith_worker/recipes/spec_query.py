"""Parses what query.sh has collected from rpmspec. It is untrusted, as the spec is."""

import posixpath
import re
from pathlib import Path

from rpmsmith_backend.names import get_source_file_name
from rpmsmith_backend.responses import SpecInfo
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_buildroot.dependency_names import OPERATORS, list_words
from rpmsmith_worker.recipes.autorelease import UNKNOWN_BUILD_ID
from rpmsmith_worker.recipes.chain_planner import Member

QUERY_DIRECTORY = "top/.query"  # on the builder. No variant's name starts with a dot.
OUTPUT_DIRECTORY = f"{QUERY_DIRECTORY}/.output"  # has one file for each variant
MAX_OUTPUT_SIZE = 16 * 2**20
MAX_SOURCE_COUNT, MAX_PREP_LENGTH, MAX_ERROR_LENGTH, MAX_MISSING_FILE_COUNT = 10_000, 20_000, 4000, 100

# The messages of rpm, Lua, bash, coreutils, sed, grep and awk.
READ_ERROR = re.compile(r"No such file|Unable to open|failed to load macro file|can(?:no|')t (?:open|read)")
PATH_PATTERNS = (
    r"Unable to open (?:icon )?(.+?): No such file",
    r"failed to load macro file (.+)",
    r"can(?:no|')t (?:open|read|access|stat) (?:file )?['\"`]?(.+?)['\"]?"
    r"(?:: No such| for reading| \(No such|$)",
    r"(?:^|: )['\"]?([^:'\"]+)['\"]?: No such file",
)
SECTION = re.compile(r"(?im)^%(prep|generate_buildrequires|conf|build|install|check|files|changelog)\b.*")


def read_query_output(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(errors="replace", newline="") as file:
        return file.read(MAX_OUTPUT_SIZE)


def parse_spec_info(output: str) -> SpecInfo:
    source_directory, status, tags, expanded_spec, stderr = (output.split("\0", 4) + [""] * 4)[:5]
    values = dict(re.findall(r"(?m)^(name|epoch|version|release) (.{1,300})$", tags))
    sources, patches = (_list_tag_values(tag, tags, expanded_spec) for tag in ("source", "patch"))
    error = (
        escape_control_characters(stderr[-MAX_ERROR_LENGTH:].strip()) or "rpmspec failed without a message"
    )
    is_parsed = status in ("parsed", "excluded")
    if is_parsed and len(sources) + len(patches) > MAX_SOURCE_COUNT:
        is_parsed, error = False, f"it has more than {MAX_SOURCE_COUNT} sources and patches"
    sections = SECTION.split(expanded_spec)
    prep = next(
        (text for name, text in zip(sections[1::2], sections[2::2], strict=True) if name == "prep"), ""
    )
    return SpecInfo(
        name=values.get("name"),
        epoch=int(epoch) if re.fullmatch("[0-9]{1,10}", epoch := values.get("epoch", "")) else None,
        version=values.get("version"),
        release=None if UNKNOWN_BUILD_ID in values.get("release", "") else values.get("release"),
        sources=sources * is_parsed,
        patches=patches * is_parsed,
        prep=prep[:MAX_PREP_LENGTH],
        missing_files=_list_missing_files(stderr, source_directory),
        is_excluded=status == "excluded",
        error=None if is_parsed else error,
    )


def parse_member(output: str) -> Member:
    """`output` has the lines of an expanded spec that name packages and capabilities."""
    name = next(iter(re.findall(r"(?im)^\s*Name\s*:\s*(\S+)", output)), "")
    subpackages = re.findall(r"(?im)^\s*%package\s+(-n\s*)?(\S+)", output)
    names = {suffix if is_full_name else f"{name}-{suffix}" for is_full_name, suffix in subpackages}
    return Member(
        _list_capabilities("BuildRequires", output), {name, *names, *_list_capabilities("Provides", output)}
    )


def list_capability_names(text: str) -> set[str]:
    """Return the words of a list of simple and rich dependencies, except versions and operators."""
    return set(list_words(re.sub(r"\s[<>=]+\s+[^\s,]+|,", " ", text))) - OPERATORS


def _list_capabilities(tag: str, output: str) -> set[str]:
    return list_capability_names(" ".join(re.findall(rf"(?im)^\s*{tag}\s*:(.*)", output)))


def _list_tag_values(tag: str, tags: str, expanded_spec: str) -> list[str]:
    """The header has the file names, in an order that depends on rpm's version.

    Only the text has their order and their URLs, also in a %sourcelist.
    """
    names = set(re.findall(rf"(?m)^{tag} (.{{1,4000}})$", tags))
    numbered_values = re.findall(rf"(?im)^[ \t]*{tag}([0-9]*)[ \t]*:[ \t]*(.*\S)", expanded_spec)
    values = [value for _, value in numbered_values] + re.findall(
        r"(?m)^[ \t]*(\w+://\S+)[ \t]*$", expanded_spec
    )
    values_by_name = {get_source_file_name(value): value for value in reversed(values)}
    first_name = next(
        (get_source_file_name(value) for number, value in numbered_values if number == "0"), None
    )
    list_entries = re.findall(r"(?m)^[ \t]*(\S+)[ \t]*$", expanded_spec)
    declared_names = map(get_source_file_name, [value for _, value in numbered_values] + list_entries)
    ordered_names = dict.fromkeys([first_name or "", *declared_names, *sorted(names)])
    return [values_by_name.get(name, name) for name in ordered_names if name in names]


def _list_missing_files(stderr: str, source_directory: str) -> list[str]:
    paths = dict[str, None]()
    for line in filter(READ_ERROR.search, (line[:1000] for line in stderr.splitlines()[:1000])):
        if match := next(filter(None, (re.search(pattern, line) for pattern in PATH_PATTERNS)), None):
            path = posixpath.normpath(posixpath.join(source_directory, match[1].strip()))
            paths[path.removeprefix(f"{source_directory}/")] = None
    return [path for path in paths if path.isprintable()][:MAX_MISSING_FILE_COUNT]
