"""31 variants in one `rpmsmith build`, compared with sequential rpmbuild, rpmsign and createrepo_c.

Each variant packages 8 MB of Python's standard library, with rpm's default compression.
"""

import itertools
import sysconfig
import time
from pathlib import Path

import tomli_w

from benchmarks.baseline import open_baseline_tools
from benchmarks.repodata import run_program
from benchmarks.report import measure_interleaved, measure_seconds, print_speedup
from tests.support.daemon import DaemonHarness

VARIANT_COUNT, PAYLOAD_SIZE = 31, 8_000_000
FAILURE_DURATION = 4
SPEC = """\
Name: gpu%{number}
Version: 10.1.0~20260830
Release: %{run}
Summary: Prebuilt kernels
License: MIT
%description
%install
mkdir -p %{buildroot}/opt/%{name}
cp -R %{stage}/. %{buildroot}/opt/%{name}
%check
test %{number} != 0 -o $(date +%%s) -ge 0%{?fixed_at}
%files
/opt/%{name}
"""


def main() -> None:
    with open_baseline_tools() as baseline, DaemonHarness(baseline.work_directory / "daemon") as daemon:
        work_directory, releases = baseline.work_directory, itertools.count(1)
        (work_directory / "stage").mkdir()
        text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
        (work_directory / "stage/kernels.dat").write_bytes(
            (text * (PAYLOAD_SIZE // len(text) + 1))[:PAYLOAD_SIZE]
        )
        (work_directory / "gpu.spec").write_text(SPEC)
        variants = [
            {"spec": "gpu.spec", "defines": {"number": str(number)}} for number in range(VARIANT_COUNT)
        ]
        manifest = {
            "binary_only": True,
            "inputs": [{"path": "stage", "macro": "stage"}],
            "variants": variants,
        }
        (work_directory / "gpus.toml").write_text(tomli_w.dumps(manifest))
        daemon.start().run_cli(
            "build",
            "-p",
            "a/b",
            "-Drun 0",
            "-Dnumber 0",
            f"--input=stage={work_directory}/stage",
            work_directory / "gpu.spec",
        )

        def build_in_daemon() -> None:
            build = daemon.run_json(
                "build", "-p", "a/b", f"-Drun {next(releases)}", work_directory / "gpus.toml"
            )
            assert len(build["tasks"][0]["packages"]) == VARIANT_COUNT

        def build_sequentially() -> None:
            top_directory = work_directory / str(release := next(releases))
            for number in range(VARIANT_COUNT):
                defines = f"number {number}", f"run {release}", f"stage {work_directory}/stage"
                run_program(
                    *baseline.get_rpmbuild_command(
                        top_directory, work_directory / "gpu.spec", "-bb", *defines
                    )
                )
            baseline.run_rpmsign(*top_directory.glob("RPMS/*/*.rpm"))
            baseline.run_createrepo(top_directory, top_directory / "RPMS")

        actual_time, baseline_time = measure_interleaved(
            3, lambda: measure_seconds(build_in_daemon), lambda: measure_seconds(build_sequentially)
        )
        print_speedup(
            f"{VARIANT_COUNT} variants, from submit to installable",
            actual_time,
            "sequential",
            baseline_time,
            1.7,
        )

        def measure_retry() -> float:
            """The first variant fails for FAILURE_DURATION seconds."""
            fixed_at = int(time.time()) + FAILURE_DURATION
            options = f"-Drun {next(releases)}", f"-Dfixed_at {fixed_at}"
            build = daemon.run_json("build", "-p", "a/b", *options, work_directory / "gpus.toml", status=1)
            time.sleep(max(0, fixed_at - time.time()))
            return measure_seconds(lambda: daemon.run_cli("retry", "--failed", "--quiet", build["id"]))

        retry_time, whole_time = measure_interleaved(
            3, measure_retry, lambda: measure_seconds(build_in_daemon)
        )
        label = f"one failed variant of {VARIANT_COUNT}, with `retry --failed`"
        print_speedup(label, retry_time, "the whole build", whole_time, 8)


if __name__ == "__main__":
    main()
