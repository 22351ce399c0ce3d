"""The part of a release that makes a later commit's package an upgrade of an earlier commit's."""

import re
import time

from rpmsmith_cli.sources.git import History

RELEASE_TAG = re.compile(r"(?i)(\ufeff?\s*Release\s*:\s*)(.*?)((?:%\{\??dist\}|%dist)?\s*)")
SECTION = re.compile(
    r"(?i)\s*%(package|description|prep|generate_buildrequires|conf|build|install|check|clean|files|changelog"
    r"|pre(un|trans)?|post(un|trans)?|(file|transfile)?trigger\w*|verifyscript)(\s|$)"
)
RELEASE_MACRO = re.compile(r"(?i)%\{?release\b")


def format_snapshot(history: History, commit: str, *, is_dirty: bool) -> str:
    """Return TIME.COUNT.gCOMMIT.

    The time orders commits in a shallow clone and after a rebase, and the count those of one second.
    Uncommitted changes have the current time, and sort after their commit and before the next one.
    """
    seconds = max(history.latest_time, time.time()) if is_dirty else history.latest_time
    timestamp = time.strftime("%Y%m%d%H%M%S", time.gmtime(seconds))
    return f"{timestamp}.{history.commit_count}{'.1.dirty' * is_dirty}.g{commit[:7]}"


def append_to_release(spec_text: str, snapshot: str) -> str:
    """Insert `snapshot` into each Release tag, before %dist. The number of lines does not change."""
    lines, section = spec_text.split("\n"), None
    for index, line in enumerate(lines):
        if match := SECTION.match(line):
            section = match[1].lower()
        elif section in (None, "package") and (tag := RELEASE_TAG.fullmatch(line)):
            is_inherited = section and RELEASE_MACRO.search(tag[2])
            if tag[2] and not is_inherited:
                lines[index] = f"{tag[1]}{tag[2]}.{snapshot}{tag[3]}"
    return "\n".join(lines)
