"""The packages of a variant's build root. They are read from its logs, which a reused variant keeps."""

import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from rpmsmith_backend.system.daemon_log import escape_control_characters

ROOT_LOG = "root.log"  # of a clean root: the worker writes its start, and the build cannot reach it
INSTALLED_LOG = "installed_pkgs.log"  # from the builder's rpm database: each line starts with a NEVRA
MAX_PACKAGE_COUNT, MAX_LINE_LENGTH = 20_000, 2000
ROOT_LOG_HEADER = re.compile(r"Installed ([0-9]{1,9}) packages:\n")
ROOT_LOG_LINE = re.compile(r"(\S+) +(.+?) +(\w+):([0-9a-f]+)\n")
INSTALLED_LOG_LINE = re.compile(r"(?!gpg-pubkey-)([!-~]+-[!-~]+-[!-~]+)\s")


class RootPackage(NamedTuple):
    nevra: str
    repository: str | None = None
    algorithm: str | None = None
    checksum: str | None = None


def format_root_log(packages: list[RootPackage]) -> str:
    nevra_width = max((len(each.nevra) for each in packages), default=0)
    width = max((len(str(each.repository)) for each in packages), default=0)
    lines = (
        f"{each.nevra:<{nevra_width}}  {each.repository:<{width}}  {each.algorithm}:{each.checksum}"
        for each in packages
    )
    escaped = (escape_control_characters(line).replace("\n", r"\n") for line in lines)
    return f"Installed {len(packages)} packages:\n" + "".join(f"{line}\n" for line in escaped)


def read_root_packages(log_dir: Path, *, has_clean_root: bool) -> list[RootPackage]:
    """Return nothing if the log is missing."""
    if not (path := log_dir / (ROOT_LOG if has_clean_root else INSTALLED_LOG)).is_file():
        return []
    with path.open(errors="replace", newline="\n") as file:
        if not has_clean_root:
            lines = iter(lambda: file.readline(MAX_LINE_LENGTH), "")
            return sorted(
                {
                    RootPackage(match[1])
                    for match in _match_lines(INSTALLED_LOG_LINE, lines, MAX_PACKAGE_COUNT)
                }
            )
        # The output of the packages' scripts may follow the list.
        count = int(header[1]) if (header := ROOT_LOG_HEADER.fullmatch(file.readline())) else 0
        return [RootPackage(*match.groups()) for match in _match_lines(ROOT_LOG_LINE, file, count)]


def _match_lines(pattern: re.Pattern[str], lines: Iterable[str], count: int) -> Iterable[re.Match[str]]:
    return filter(None, map(pattern.match, islice(lines, count)))
