"""Names the cause of a failure whose log shows only a symptom, such as "fg: no job control"."""

import re
from pathlib import Path

from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.system.daemon_log import escape_control_characters

MAX_SPEC_SIZE = 2**20
MAX_LISTED_MACRO_COUNT = 5
# A bare name has three characters or more, unlike the directives of printf and date.
MACRO = re.compile(r"%\{(?P<braced>[A-Za-z_]\w*)[}: ]|(?<![\w%])%(?P<bare>[A-Za-z_]\w{2,})")
# The words after a % that rpm does not expand. Its messages quote them.
KEYWORD = re.compile(
    r"(if|elif)(n?(arch|os))?|else|endif|include|define|global|undefine|setup|patch\d*|end|package|description"
    r"|prep|conf|build|install|check|clean|files|changelog|generate_buildrequires|(source|patch)list|sepolicy"
    r"|(pre|post)(un)?(trans)?|verifyscript|(trans)?(file)?trigger\w*|doc(dir)?|license|readme|(def)?(attr|verify)"
    r"|config|dir|ghost|exclude|lang|caps|dev|artifact|missingok|pubkey|mkbuilddir|rmbuild"
)
JOB_CONTROL = re.compile(r": [fb]g: no job control$")
MISSING_PROGRAM = re.compile(r": (?P<name>[\w.+/-]{1,99}): (command )?not found$")
NETWORK_ERROR = re.compile(
    r"Could not resolve host|Temporary failure in name resolution|Network is unreachable|EAI_AGAIN"
    r"|unable to resolve host address|dial tcp: lookup"
)
UNEXPANDED_TAG = re.compile(r"\tunexpanded (\w+)\s*:(.*)")  # see spec_checks.sh
REMEDY = "For an undefined macro, add its package to BuildRequires, or pass -D"


def add_cause(reason: Reason, lines: list[str], directory: Path, *, has_network: bool) -> Reason:
    """`lines` are the error lines of the variant's log, and `directory` has its spec."""
    heading, newline, details = reason.message.partition("\n")
    if reason.code is Code.EXCLUDED_ARCH and (cause := _diagnose_architecture(lines, directory)):
        heading = heading.replace("is not meant for this architecture", "failed before its first phase")
    elif reason.code is not Code.BUILD_FAILED or not (
        cause := _diagnose_failure(lines, directory, has_network)
    ):
        return reason
    return Reason(Code.BUILD_FAILED, f"{heading}\n{cause}{newline}{details}")


def remove_symptoms(lines: list[str]) -> list[str]:
    """Drop the lines that would mislead a reader once the cause is named."""
    return [line for line in lines if not JOB_CONTROL.search(line) and not UNEXPANDED_TAG.match(line)]


def _diagnose_failure(lines: list[str], directory: Path, has_network: bool) -> str | None:
    last_command = max((index for index, line in enumerate(lines) if line.startswith("+")), default=-1)
    messages = [
        line for line in lines[last_command + 1 :] if not line.startswith(("warning:", "error: Macro %"))
    ]
    # An argument may have a literal %, as for curl -w. It matters only if a message repeats it.
    program = lines[last_command].split()[1:2] if last_command >= 0 else []
    if macros := _list_macros([*program, *messages], directory):
        return _describe_macros(macros)
    if any(map(JOB_CONTROL.search, messages)):
        return f"A command starts with a macro that the builder does not define. {REMEDY}"
    if not has_network and any(map(NETWORK_ERROR.search, lines)):
        return "The build has no network. Add what it downloads to its sources, or pass --network"
    if match := next(filter(None, map(MISSING_PROGRAM.search, messages)), None):
        return f"The builder has no program {match['name']}. Add its package to BuildRequires"
    return None


def _diagnose_architecture(lines: list[str], directory: Path) -> str | None:
    """Return a sentence if rpm has excluded the architecture because a tag has an undefined macro."""
    for match in filter(None, map(UNEXPANDED_TAG.match, lines)):
        if macros := _list_macros([match[2]], directory):
            return _describe_macros(macros, f", which {match[1]} uses")
    return None


def _list_macros(lines: list[str], directory: Path) -> list[str]:
    """Return the unexpanded macros of `lines`, except those that the spec escapes on purpose."""
    spec_text = _read_spec(directory)
    macros = (
        f"%{{{name}}}" if match["braced"] else f"%{name}"
        for line in lines
        for match in MACRO.finditer(line)
        if not KEYWORD.fullmatch(name := match["braced"] or match["bare"])
        and not re.search(rf"%%\{{?{name}\b", spec_text)
        # A compiler's or a test's own message may have a % too.
        and (line.startswith("error: ") or not spec_text or re.search(rf"%\{{?{name}\b", spec_text))
    )
    return list(dict.fromkeys(macros))[:MAX_LISTED_MACRO_COUNT]


def _read_spec(directory: Path) -> str:
    for path in directory.glob("*.spec"):
        if path.is_file():
            with path.open(errors="replace") as file:
                return file.read(MAX_SPEC_SIZE)
    return ""


def _describe_macros(macros: list[str], location: str = "") -> str:
    names = escape_control_characters(", ".join(macros))
    return f"The builder does not define {names}{location}. {REMEDY}"
