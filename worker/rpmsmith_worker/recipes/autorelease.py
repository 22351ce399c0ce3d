"""%autorelease and %autochangelog for a spec that rpmautospec has not processed, having no git history."""

import shlex
import time

from rpmsmith_backend.request import SNAPSHOT_MACRO

UNKNOWN_BUILD_ID = "BUILD_ID"
# The options are rpmautospec's: -p for a prerelease, -b for the first number, -e and -s for suffixes.
RELEASE = (
    "autorelease(e:s:pb:n) %{{-p:0.}}%{{-b*}}%{{!-b:1}}.%{{?{snapshot}}}%{{!?{snapshot}:{build_id}}}"
    "%{{-e:.%{{-e*}}}}%{{-s:.%{{-s*}}}}%{{!-n:%{{?dist}}}}"
)
# A definition on the command line cannot hold a newline.
CHANGELOG = 'autochangelog %{{lua:print("* {date} rpmsmith" .. string.char(10) .. "- Build {build_id}")}}'


def create_autorelease_options(build_id: int, submitted_at: float) -> list[str]:
    """Return shell words for rpmbuild or mock. The release has `build_id`, so a rebuild is an upgrade."""
    number = build_id if build_id > 0 else UNKNOWN_BUILD_ID  # an evaluation's id is negative
    date = time.strftime("%a %b %d %Y", time.gmtime(submitted_at))
    definitions = (
        RELEASE.format(snapshot=SNAPSHOT_MACRO, build_id=number),
        CHANGELOG.format(date=date, build_id=number),
    )
    return [f"--define {shlex.quote(definition)}" for definition in definitions]
