"""Signing, compared with two parallel `rpmsign --addsign` that use the same RSA-2048 key.

Each round signs new copies that are already on disk. rpmsmith's times include syncing the signatures; rpmsign
does not sync.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.report import measure_interleaved, measure_seconds, print_speedup, print_upper_bound
from rpmsmith_signer.signer import open_signer

RPMSMITH = Path(sys.executable).with_name("rpmsmith")
PROJECT = "o/p"
BASELINE_NAME = "two rpmsign"
MB = 1_000_000

SignFunction = Callable[[list[Path]], object]


def run_program(*command: str | Path) -> bytes:
    return subprocess.run(command, check=True, capture_output=True).stdout


def build_rpms(
    top_directory: Path, sizes: list[int], source: str = "/dev/urandom", name: str = "bench"
) -> list[Path]:
    """Build one RPM for each of `sizes`, with an uncompressed payload."""
    spec = [
        f"Name: {name}\nVersion: 1\nRelease: 1\nSummary: s\nLicense: MIT\nBuildArch: noarch\n%description"
    ]
    spec += [f"%package {n}\nSummary: s\n%description {n}\n%files {n}\n/{n}" for n in range(len(sizes))]
    spec += ["%install", *(f"head -c {size} {source} >%{{buildroot}}/{n}" for n, size in enumerate(sizes))]
    top_directory.mkdir()
    (top_directory / "bench.spec").write_text("\n".join(spec) + "\n")
    macros = [
        f"_topdir {top_directory}",
        f"_dbpath {top_directory}/db",
        "_binary_payload w.ufdio",
        "__os_install_post %{nil}",
    ]
    run_program("rpmbuild", *(f"--define={macro}" for macro in macros), "-bb", top_directory / "bench.spec")
    return sorted(top_directory.glob("RPMS/*/*.rpm"))


class SigningBenchmark:
    def __init__(self, work_directory: Path, gnupg: Path) -> None:
        self.work_directory, self.gnupg = work_directory, gnupg
        gpg = ("gpg", "--homedir", gnupg, "--batch", "--passphrase=")
        run_program(*gpg, "--quick-gen-key", "bench", "rsa2048", "sign")
        run_program(*gpg, "--armor", "--output", work_directory / "secret", "--export-secret-keys")
        run_program(*gpg, "--armor", "--output", work_directory / "public", "--export")
        run_program("rpmkeys", "--dbpath", work_directory / "db", "--import", work_directory / "public")
        self.rpmsmith = (RPMSMITH, "--state-dir", work_directory / "state")
        run_program(*self.rpmsmith, "key", "import", "-p", PROJECT, work_directory / "secret")

    def run_rpmsign(self, paths: list[Path], process_count: int = 2) -> None:
        macros = [f"_gpg_path {self.gnupg}", "_gpg_name bench", f"__gpg {shutil.which('gpg')}"]
        command = ["rpmsign", *(f"--define={macro}" for macro in macros), "--addsign"]
        devnull = subprocess.DEVNULL
        partitions = (paths[n::process_count] for n in range(process_count))
        for process in [
            subprocess.Popen([*command, *partition], stdout=devnull, stderr=devnull)
            for partition in partitions
        ]:
            process.wait()

    def run_sign_command(self, paths: list[Path], *wrapper: str | Path) -> None:
        run_program(*wrapper, *self.rpmsmith, "sign", "-p", PROJECT, *paths)

    def compare_with_rpmsign(
        self, case: str, rpms: list[Path], sign: SignFunction, round_count: int, target: float
    ) -> None:
        times = measure_interleaved(
            round_count,
            lambda: self.measure_signing(sign, rpms),
            lambda: self.measure_signing(self.run_rpmsign, rpms),
        )
        print_speedup(case, times[0], BASELINE_NAME, times[1], target)

    def measure_signing(self, sign: SignFunction, rpms: list[Path]) -> float:
        with tempfile.TemporaryDirectory(dir=self.work_directory) as directory:
            copies = [Path(shutil.copy(rpm, f"{directory}/{n}.rpm")) for n, rpm in enumerate(rpms)]
            for copy in copies:
                with copy.open("rb") as file:
                    os.fsync(file.fileno())
            duration = measure_seconds(lambda: sign(copies))
            self.verify_signatures(copies)
        return duration

    def verify_signatures(self, paths: list[Path]) -> None:
        if run_program("rpmkeys", "--dbpath", self.work_directory / "db", "-K", *paths).count(
            b"signatures OK"
        ) != len(paths):
            raise RuntimeError("a file was left unsigned")

    def measure_peak_megabytes(self, rpm: Path) -> float:
        # A child's peak RSS starts at its parent's RSS, so a small parent process measures it.
        measuring_script = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[2:], check=True);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=open(sys.argv[1], 'w'))"
        )
        self.run_sign_command(
            [rpm], sys.executable, "-S", "-c", measuring_script, self.work_directory / "peak"
        )
        self.verify_signatures([rpm])
        return int((self.work_directory / "peak").read_text()) * 1024 / MB


@contextmanager
def open_benchmark() -> Iterator[SigningBenchmark]:
    with tempfile.TemporaryDirectory() as work_directory, tempfile.TemporaryDirectory(dir="/tmp") as gnupg:
        try:
            yield SigningBenchmark(Path(work_directory), Path(gnupg))
        finally:
            run_program("gpgconf", "--homedir", gnupg, "--kill", "all")


def main() -> None:
    with open_benchmark() as benchmark, closing(open_signer(benchmark.work_directory / "keys")) as signer:
        signer.sign_detached(
            signer.import_key(PROJECT, (benchmark.work_directory / "secret").read_bytes()), b"warm"
        )

        def sign_in_process(paths: list[Path]) -> None:
            signer.sign_rpms(signer.key(PROJECT), paths, check=False)

        large = build_rpms(benchmark.work_directory / "large", [15 * MB, 8 * MB, 4 * MB] + [300_000] * 10)
        small = build_rpms(benchmark.work_directory / "small", [10_000] * 31)
        benchmark.compare_with_rpmsign("sign 13 RPMs (30 MB), in the daemon", large, sign_in_process, 7, 4)
        benchmark.compare_with_rpmsign("sign 31 RPMs, in the daemon", small, sign_in_process, 7, 4)
        benchmark.compare_with_rpmsign(
            "`rpmsmith sign` on 1,000 small RPMs, whole process",
            (small * 33)[:1000],
            benchmark.run_sign_command,
            3,
            3,
        )
        (huge,) = build_rpms(benchmark.work_directory / "huge", [2 << 30], "/dev/zero")
        print_upper_bound(
            "peak memory of signing a 2 GiB RPM", benchmark.measure_peak_megabytes(huge), 100, "MB"
        )


if __name__ == "__main__":
    main()
