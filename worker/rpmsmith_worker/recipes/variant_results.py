"""The result of each variant, and the reason of a task that has several."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import cast

from rpmsmith_backend.request import Variant
from rpmsmith_backend.responses import RevisionInfo, VariantSummary
from rpmsmith_backend.states import Code, Reason, State

type VariantResult = tuple[VariantSummary, Reason | None]

# The messages of rpmbuild, dnf 4, dnf5 and libsolv, which both dnfs quote.
MISSING_DEPENDENCY = re.compile(
    r"error: Failed build dependencies|No matching package to install|Not all dependencies satisfied"
    r"|Failed to resolve the transaction|No match for argument|nothing provides"
    r"|none of the providers can be installed|--skip-(broken|unavailable)'? to skip"
)
DISK_FULL_MESSAGE = "No space left on device"
MAX_LISTED_VARIANT_COUNT = 10
SOURCE_RPM_SUFFIXES = (".src.rpm", ".nosrc.rpm")


def create_summary(variant: Variant, state: State) -> VariantSummary:
    summary = VariantSummary(
        name=str(variant.name), state=state, phases=[], rpms=[], warnings=[], failed_in=None, explanation=[]
    )
    if variant.revision:
        summary["revision"] = cast(RevisionInfo, asdict(variant.revision))
    return summary


def has_succeeded(directory: Path) -> bool:
    """Whether the variant's script has exited with status 0."""
    status = directory / "status"
    return status.is_file() and status.stat().st_size == 2 and status.read_bytes() == b"0\n"


def list_binary_rpms(directory: Path) -> list[str]:
    """Return the packages that a spec without a %files section has made itself, as that of CPack does."""
    names = (path.name for path in directory.glob("*.rpm"))
    return [name for name in names if name.isprintable() and not name.endswith(SOURCE_RPM_SUFFIXES)]


def check_packages(subject: str, rpms: list[str], directory: Path) -> Reason | None:
    if all(rpm.endswith(SOURCE_RPM_SUFFIXES) for rpm in rpms):
        return Reason(
            Code.NO_PACKAGES, f"{subject} wrote no binary RPM. Does the spec have a %files section?"
        )
    if missing_rpms := [rpm for rpm in rpms if len(rpm.encode()) > 255 or not (directory / rpm).is_file()]:
        return Reason(
            Code.BAD_PACKAGE,
            f"{subject} wrote {missing_rpms[0]}, which is not a plain file among its results",
        )
    return None


def classify_failure(subject: str, phase: str, lines: list[str]) -> Reason:
    text = "".join(f"\n    {line}" for line in lines)
    if phase == "parse" and re.search(
        r"error: Architecture is (not included|excluded)|No compatible architectures", text
    ):
        return Reason(Code.EXCLUDED_ARCH, f"{subject} is not meant for this architecture:{text}")
    if phase not in ("build", "install", "check") and MISSING_DEPENDENCY.search(text):
        return Reason(Code.MISSING_DEPENDENCY, f"{subject} lacks BuildRequires:{text}")
    if DISK_FULL_MESSAGE in text and phase != "check":  # tests write to /dev/full
        return Reason(Code.DISK_FULL, f"{subject} found the builder's disk full:{text}")
    location = "before its first phase" if phase == "parse" else f"in %{phase}"
    return Reason(Code.BUILD_FAILED, f"{subject} failed {location}:{text}")


def combine_reasons(reasons: list[Reason], summary: list[VariantSummary], notes: list[str]) -> Reason | None:
    """A variant for another architecture is ignored, unless all variants are."""
    failures = [reason for reason in reasons if reason.code.state is State.FAILED]
    failures.sort(key=lambda reason: reason.code is Code.MISSING_DEPENDENCY)  # it may follow from another
    if not failures:
        return reasons[0] if len(reasons) == len(summary) else None
    failed = [variant["name"] for variant in summary if variant["state"] is State.FAILED]
    others = (
        f"\n{len(failed)} variants failed: {', '.join(failed[:MAX_LISTED_VARIANT_COUNT])}"
        if len(failed) > 1
        else ""
    )
    return Reason(failures[0].code, "\n".join([failures[0].message + others, *notes]))
