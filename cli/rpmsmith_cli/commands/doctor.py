"""`rpmsmith doctor`: run every check, and print a remedy for each problem."""

import logging
import signal
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypedDict

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_cli.connection import (
    get_daemon_url,
    get_effective_config_file,
    load_installation,
    require_own_state_dir,
    substitute_missing_state_dir,
)
from rpmsmith_cli.display import print_json
from rpmsmith_cli.doctor import destinations, pools, repositories, services, signing
from rpmsmith_cli.doctor.check import Check
from rpmsmith_worker.builders.health import (
    CheckError,
    CheckWarning,
    suggest_remedy,
)

MAX_CONCURRENT_CHECKS = 16


class CheckResult(TypedDict):
    check: str
    verdict: Literal["ok", "warning", "fault"]
    detail: str
    remedy: str | None


def run_doctor(options: Namespace) -> int:
    with substitute_missing_state_dir(options):
        return _print_checks(options)


def _print_checks(options: Namespace) -> int:
    if not get_daemon_url(options):
        require_own_state_dir(options)
    logging.getLogger().handlers = [logging.NullHandler()]  # the libraries' logs would repeat the results
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that probe builders are released
    results = []
    for result in _run_checks(options):
        results.append(result)
        if not options.json:
            _print_result(result)
    fault_count = sum(result["verdict"] == "fault" for result in results)
    if options.json:
        print_json(results)
    elif fault_count:
        print(f"\n{fault_count} of {len(results)} checks failed")
    else:
        has_warning = any(result["verdict"] == "warning" for result in results)
        print("\nNo check failed, but there are warnings" if has_warning else "\nrpmsmith is ready to build")
    return 1 if fault_count else 0


def _run_checks(options: Namespace) -> Iterator[CheckResult]:
    try:
        installation = load_installation(options)
    except BadRequest as error:
        if get_daemon_url(options):
            raise
        remedy = "correct the file; share/rpmsmith/rpmsmith.toml explains every key"
        yield CheckResult(check="configuration", verdict="fault", detail=str(error), remedy=remedy)
        return
    file = get_effective_config_file(options)
    detail = f"{file} is valid" if file else "no file, so every key has its default"
    yield CheckResult(check="configuration", verdict="ok", detail=detail, remedy=None)
    with ThreadPoolExecutor(MAX_CONCURRENT_CHECKS) as executor:
        yield from executor.map(
            _run_check,
            [
                *services.list_checks(installation),
                *signing.list_checks(installation),
                *repositories.list_checks(installation),
                *destinations.list_checks(installation),
                *pools.list_checks(installation),
            ],
        )


def _run_check(check: Check) -> CheckResult:
    try:
        with suggest_remedy(check.remedy):
            return CheckResult(check=check.name, verdict="ok", detail=check.run(), remedy=None)
    except CheckError as error:
        verdict: Literal["warning", "fault"] = "warning" if isinstance(error, CheckWarning) else "fault"
        return CheckResult(check=check.name, verdict=verdict, detail=error.problem, remedy=error.remedy)


def _print_result(result: CheckResult) -> None:
    lines = escape_control_characters(f"{result['check']}: {result['detail']}").splitlines()
    lines += [f"To fix it: {result['remedy']}"] if result["remedy"] else []
    verdict = result["verdict"] if result["verdict"] == "ok" else result["verdict"].upper()
    print(f"{verdict:<8}" + "\n        ".join(lines), flush=True)
