"""Finds the mistakes in a scriptlet that make the shell fail. The script is parsed, and never run."""

import re
from itertools import islice

from rpmsmith_osutil.subprocesses import CommandError, run_command

MACRO = rb"%(?:\{[^\s}]{1,100}\}?|[A-Za-z_]\w{0,100})"
MACRO_COMMAND = re.compile(rb"""(?:(?:exec|env|nohup) +)?["']?(%b)""" % MACRO)
MACRO_LINE = re.compile(rb"(?m)^[ \t]*(%b)" % MACRO)
MAX_PROBE_COUNT = 100
PARSE_TIMEOUT = 60


def find_syntax_error(script: bytes) -> str | None:
    try:
        run_command(["bash", "-n", "-O", "extglob"], stdin=[script], timeout=PARSE_TIMEOUT, env={})
    except CommandError as error:
        if match := re.search(r"line \d+: (?:syntax error|unexpected EOF).{0,200}", error.stderr):
            return match[0]
    return None


def find_macro_command(script: bytes) -> str | None:
    """Return the first unexpanded macro that the shell script `script` would run as a command."""
    if not re.search(MACRO, script):
        return None
    import tree_sitter_bash  # few packages get this far
    from tree_sitter import Language, Parser, Query, QueryCursor

    language = Language(tree_sitter_bash.language())
    root = Parser(language).parse(script).root_node
    if root.has_error:  # the tree may be wrong, and an unusual script must not be rejected
        return _probe_macro_lines(script)
    names = QueryCursor(Query(language, "(command_name) @name")).captures(root).get("name", [])
    matches = (MACRO_COMMAND.match(script, start) for start in sorted(node.start_byte for node in names))
    return next((match[1].decode(errors="replace") for match in matches if match), None)


def _probe_macro_lines(script: bytes) -> str | None:
    """Ask bash which line starts with a command: only there is the word `in` a syntax error."""
    for match in () if find_syntax_error(script) else islice(MACRO_LINE.finditer(script), MAX_PROBE_COUNT):
        error = find_syntax_error(script[: match.start(1)] + b"in " + script[match.end(1) :])
        if error and error.endswith("`in'"):
            return match[1].decode(errors="replace")
    return None
