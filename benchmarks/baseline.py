"""The baseline: the standard tools, run as Copr runs them."""

import getpass
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import signing
from benchmarks.repodata import COPR_FLAGS, CREATEREPO_C, run_program
from tests.support.ssh_servers import SshServers


class BaselineTools:
    def __init__(self, signer: signing.SigningBenchmark, servers: SshServers) -> None:
        self.work_directory, self._gnupg, self.servers = signer.work_directory, signer.gnupg, servers
        self.sshd = servers.add_server("builder", f"User {getpass.getuser()}")
        self.ssh = ["ssh", "-F", str(servers.config)]

    def get_rpmbuild_command(self, top_directory: Path, spec: Path, mode: str, *defines: str) -> list[str]:
        return [
            "rpmbuild",
            mode,
            "--quiet",
            "--noclean",
            "--nodeps",
            *(f"-D{each}" for each in (f"_topdir {top_directory}", *defines)),
            str(spec),
        ]

    def run_rsync(self, source: Path, target: Path) -> None:
        run_program(
            "rsync",
            "-rltDvH",
            "--chmod=D755,F644",
            "-e",
            " ".join(self.ssh),
            f"builder:{source}/",
            f"{target}/",
        )

    def run_rpmsign(self, *rpms: Path) -> None:
        macros = [f"_gpg_path {self._gnupg}", "_gpg_name bench", f"__gpg {shutil.which('gpg')}"]
        command = ["rpmsign", *(f"-D{macro}" for macro in macros), "--addsign", *rpms]
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL)

    def run_createrepo(self, repo: Path, build_directory: Path) -> None:
        package_list = self.work_directory / "pkglist"
        package_list.write_text(
            "".join(f"{rpm.relative_to(repo)}\n" for rpm in build_directory.rglob("*.rpm"))
        )
        update = ["--update", "--skip-stat", "--recycle-pkglist"] if (repo / "repodata").exists() else []
        run_program(
            CREATEREPO_C,
            repo,
            *COPR_FLAGS,
            "--cachedir",
            self.work_directory / "checksums",
            *update,
            "--pkglist",
            package_list,
        )

    @contextmanager
    def share_connection(self) -> Iterator[None]:
        """Open one SSH connection, and multiplex every command of the block over it."""
        unshared_command = self.ssh
        self.ssh = [*unshared_command, "-S", str(self._gnupg / "ssh")]
        subprocess.run([*self.ssh, "-MNf", "builder"], check=True)
        try:
            yield
        finally:
            subprocess.run([*self.ssh, "-O", "exit", "builder"], capture_output=True)
            self.ssh = unshared_command


@contextmanager
def open_baseline_tools() -> Iterator[BaselineTools]:
    with signing.open_benchmark() as signer, ExitStack() as stack:
        yield BaselineTools(signer, SshServers(signer.work_directory / "ssh-servers", stack))
