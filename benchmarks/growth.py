"""Whole commands against a running daemon, at a usual size and at ten times that. Each runs once."""

import base64
import random
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import tomli_w

from benchmarks.report import measure_seconds, print_row
from benchmarks.signing import build_rpms
from tests.support.daemon import DaemonHarness
from tests.support.git_repository import GitRepository, write_files
from tests.support.specs import render_spec

FACTOR, MAX_GROWTH = 10, 12

# Yields the name and the arguments of each command to time. `scale` is 1 or FACTOR.
type Scenario = Callable[[DaemonHarness, Path, int], Iterator[tuple[str, list[object]]]]


def get_last_build_id(daemon: DaemonHarness) -> int:
    return daemon.client.builds(limit=1)["builds"][0]["id"]


def run_release(daemon: DaemonHarness, directory: Path, scale: int) -> Iterator[tuple[str, list[object]]]:
    testing, stable, fork = (f"acme/{name}{scale}" for name in ("testing", "stable", "fork"))
    rpms = [
        rpm
        for n in range(2 * scale)
        for rpm in build_rpms(directory / f"top{n}", [20_000] * 100, name=f"p{n}")
    ]
    yield "`add` 200 RPMs", ["add", "-p", testing, *rpms]
    build_id = get_last_build_id(daemon)
    yield "`status` of that build", ["status", build_id]
    yield "`download`", ["download", build_id, "-o", directory / "downloaded"]
    yield "`provenance`", ["provenance", build_id]
    yield "`project packages`", ["project", "packages", testing]
    yield "`project check`", ["project", "check", testing]
    yield "`events`", ["events", "--build", build_id]
    yield "`promote`", ["promote", build_id, "--to", stable]
    yield "`project fork`", ["project", "fork", testing, fork]
    yield "`publish` to a directory", ["publish", "-p", stable, directory / "mirror"]
    yield "the same, unchanged", ["publish", "-p", stable, directory / "mirror"]
    yield "`key rotate`", ["key", "rotate", "-p", fork]
    yield "`project set --private`", ["project", "set", testing, "--private"]
    yield "`prune`", ["prune", "-p", stable, "--days", 0]
    yield "`delete`", ["delete", build_id]
    yield "`project delete`", ["project", "delete", fork]


def run_checkout(daemon: DaemonHarness, directory: Path, scale: int) -> Iterator[tuple[str, list[object]]]:
    generator = random.Random(scale)
    spec = render_spec(
        tags="Source0: %{name}-%{version}.tar.gz", extra="%prep\n%setup -q\n%changelog\n%autochangelog"
    )
    files = {
        f"src/{n % 50}/{n}.c": base64.encodebytes(generator.randbytes(6000)) for n in range(1000 * scale)
    }
    repository = GitRepository(
        directory / "hello", files | {"hello.spec": spec.replace("e: 1\nS", "e: %autorelease\nS")}
    )
    for number in range(20 * scale):
        repository.commit({"NEWS": str(number)}, f"Change {number}")
    project = f"acme/checkout{scale}"
    yield (
        "`build` a checkout: 1,000 files, 20 commits, `%autochangelog`",
        ["build", "-p", project, repository.path],
    )
    yield "the same, from a git URL", ["build", "-p", project, f"git+file://{repository.path}"]


def run_variants(daemon: DaemonHarness, directory: Path, scale: int) -> Iterator[tuple[str, list[object]]]:
    variants = [
        {"spec": "part.spec", "name": f"v{n}", "defines": {"number": str(n)}} for n in range(10 * scale)
    ]
    manifest = tomli_w.dumps({"binary_only": True, "variants": variants})
    write_files(directory, {"part.spec": render_spec("part%{number}"), "parts.toml": manifest})
    yield "`build` 10 trivial variants", ["build", "-p", f"acme/variants{scale}", directory / "parts.toml"]


def run_shell(daemon: DaemonHarness, directory: Path, scale: int) -> Iterator[tuple[str, list[object]]]:
    write_files(directory, {"hello.spec": render_spec(build="false")})
    daemon.run_cli("build", "-p", "acme/shell", "--keep", "--json", directory / "hello.spec", status=1)
    build_id = get_last_build_id(daemon)
    yield "`shell`, printing 7 MB", ["shell", build_id, "seq", 1_000_000 * scale]
    yield "`release`", ["release", build_id]


SCENARIOS: dict[str, Scenario] = {
    "release": run_release,
    "checkout": run_checkout,
    "variants": run_variants,
    "shell": run_shell,
}


def measure_scenario(daemon: DaemonHarness, scenario: Scenario, scale: int) -> dict[str, float]:
    directory = Path(tempfile.mkdtemp(dir=daemon.dir))
    return {
        name: measure_seconds(lambda: daemon.run_cli(*arguments))  # noqa: B023 (called at once)
        for name, arguments in scenario(daemon, directory, scale)
    }


def print_growth(usual: dict[str, float], large: dict[str, float]) -> None:
    for name in usual:
        growth = large[name] / usual[name]
        measured = f"{usual[name]:.2f} s; at {FACTOR} times the size {large[name]:.2f} s: {growth:.1f}x"
        print_row(name, measured, f"at most {MAX_GROWTH}x", growth <= MAX_GROWTH)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, DaemonHarness(directory) as daemon:
        daemon.start().build(render_spec())
        for scenario in (SCENARIOS[name] for name in sys.argv[1:] or SCENARIOS):
            print_growth(*(measure_scenario(daemon, scenario, scale) for scale in (1, FACTOR)))


if __name__ == "__main__":
    main()
