"""The script through which a native recipe runs rpmbuild and rpmspec: see run_rpm.sh."""

import re
import shlex

from rpmsmith_backend.request import BuildRequest
from rpmsmith_worker.recipes.base import read_script

MIN_REDACTED_LENGTH = 8  # a shorter value, such as a release number, also occurs by chance


def render_launcher_files(request: BuildRequest) -> dict[str, str]:
    """Return the job's files. Clean roots and mock mount their directory."""
    assignments = [f"{name}={value}" for name, value in request.environment.items()]
    settings = f"environment=({shlex.join(assignments)}) rpmbuild_options=({'--nocheck' * request.nocheck})"
    return {
        "job/in-root/run_rpm.sh": f"{settings}\n{read_script('run_rpm.sh')}",
        "job/in-root/spec_checks.sh": read_script("spec_checks.sh"),
        "job/in-root/redactions.sed": render_redactions(request.environment),
    }


def render_redactions(environment: dict[str, str]) -> str:
    """Return a sed script that replaces each long line of a value by ${NAME}, or "" if there is none."""
    names_by_text = {
        line: name
        for name, value in environment.items()
        for line in map(str.strip, value.split("\n"))
        if len(line) >= MIN_REDACTED_LENGTH
    }
    commands = [
        rf"s/{re.sub(r'[][\\/.*^$]', r'\\\g<0>', text)}/${{{names_by_text[text]}}}/g"
        for text in sorted(names_by_text, key=len, reverse=True)
    ]
    # The recipes find the packages by these lines, and a package's name is public.
    return "\n".join([r"/^Wrote: .*\.rpm$/b", *commands]) if commands else ""
