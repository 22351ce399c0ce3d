"""The time from submit to final state, minus rpmbuild's own time, compared with the standard tools.

rpmbuild's own time is that of the same spec run directly, in the same rounds. The baseline's steps are timed
without rpmbuild, and they create no builder, sign no repodata and sync nothing.
"""

import itertools
import shutil
import statistics
from collections import defaultdict
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from benchmarks.baseline import BaselineTools, open_baseline_tools
from benchmarks.floor import MinimalPipeline
from benchmarks.repodata import run_program
from benchmarks.report import measure_interleaved, measure_seconds, print_row, print_speedup
from tests.support.daemon import DaemonHarness
from tests.support.specs import render_spec, render_subpackages

ROUND_COUNT = 15
SIZES = [15_000_000, 8_000_000, 4_000_000] + [330_000] * 9  # and the source RPM makes 13


def render_large_spec(version: int) -> str:
    parts = "".join(
        f"%package {n}\nSummary: s\n%description {n}\n%files {n}\n/{n}\n" for n in range(len(SIZES))
    )
    install = "".join(f"head -c {size} /dev/urandom >%{{buildroot}}/{n}\n" for n, size in enumerate(SIZES))
    head = render_spec("large", version=version, tags="%define _binary_payload w.ufdio").split("%install")[0]
    return f"{head}\n{parts}%install\n{install}"


def main() -> None:
    with (
        open_baseline_tools() as baseline,
        DaemonHarness(baseline.work_directory / "daemon") as daemon,
        DaemonHarness(
            baseline.work_directory / "remote", pools=[baseline.servers.configure_pool()]
        ) as remote,
        closing(MinimalPipeline(baseline.work_directory / "floor")) as pipeline,
    ):
        repo, top_directory, file = (
            baseline.work_directory / "repo",
            baseline.work_directory / "top",
            baseline.work_directory / "large.spec",
        )
        for each in (remote, daemon):
            base = each.start().build(render_spec("base", extra=render_subpackages(98)))
        baseline.run_createrepo(repo, Path(shutil.copytree(base["result_dir"], repo / "base")))
        versions, stage_times = itertools.count(1), defaultdict(list)

        def measure_rpmbuild() -> float:
            shutil.rmtree(top_directory, ignore_errors=True)
            file.write_text(render_large_spec(next(versions)))
            duration = measure_seconds(
                lambda: run_program(*baseline.get_rpmbuild_command(top_directory, file, "-ba"))
            )
            (top_directory / "results").mkdir()
            for rpm in list(top_directory.glob("*RPMS/**/*.rpm")):
                rpm.rename(top_directory / "results" / rpm.name)
            return duration

        def measure_daemon(daemon: DaemonHarness) -> float:
            builds = []
            duration = measure_seconds(
                lambda: builds.append(daemon.client.wait(daemon.submit(render_large_spec(next(versions)))))
            )
            assert len(builds[0]["tasks"][0]["packages"]) == 13
            stage_times[daemon].append(builds[0]["tasks"][0]["stages"])
            daemon.client.delete(builds[0]["id"])
            daemon.wait_for_cleanup()
            return duration

        def measure_floor() -> float:
            spec = render_large_spec(next(versions))
            with pipeline.open_sandbox() as connection:
                return measure_seconds(lambda: pipeline.publish_rpms(pipeline.build_rpms(connection, spec)))

        def measure_baseline(shared: bool) -> float:
            shutil.copytree(repo, copy := baseline.work_directory / "copy")
            duration = measure_seconds(
                lambda: _run_baseline_steps(baseline, top_directory / "results", copy, shared)
            )
            shutil.rmtree(copy)
            return duration

        rpmbuild_time, total_time, remote_time, floor_time, *baseline_times = measure_interleaved(
            ROUND_COUNT,
            measure_rpmbuild,
            partial(measure_daemon, daemon),
            partial(measure_daemon, remote),
            measure_floor,
            partial(measure_baseline, False),
            partial(measure_baseline, True),
        )
        for name, baseline_time in zip(
            ("standard tools", "standard tools on one shared connection"), baseline_times, strict=True
        ):
            case = "overhead of 13 RPMs (30 MB) into 100 packages"
            print_speedup(case, total_time - rpmbuild_time, name, baseline_time, 3)
        for case, seconds in {
            "the same, on an ssh pool of the baseline's sshd": remote_time - rpmbuild_time,
            "the floor: only the necessary steps, without a daemon": floor_time - rpmbuild_time,
        }.items():
            print_row(
                case,
                f"{seconds * 1000:.0f} ms; the shared connection: {baseline_times[1] / seconds:.1f}x",
                "",
                None,
            )
        for name, times in zip(("a sandbox", "an ssh pool"), stage_times.values(), strict=True):
            medians = {stage: statistics.median(each[stage] for each in times) for stage in times[0]}
            measured = ", ".join(f"{stage} {seconds * 1000:.0f} ms" for stage, seconds in medians.items())
            print_row(f"the stages on {name}", measured, "", None)


def _run_baseline_steps(baseline: BaselineTools, results: Path, repo: Path, shared: bool) -> None:
    with baseline.share_connection() if shared else nullcontext():
        for command in ("rpmbuild --version", "setsid -f true", "cat /dev/null"):  # check, start, log
            run_program(*baseline.ssh, "builder", command)
        baseline.run_rsync(results, repo / "new")
    for rpm in (repo / "new").iterdir():
        baseline.run_rpmsign(rpm)
    baseline.run_createrepo(repo, repo / "new")


if __name__ == "__main__":
    main()
