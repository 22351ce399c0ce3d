"""Download results from one real sshd on loopback, compared with rsync with Copr's flags.

Both connections are already open, and neither side syncs.
"""

import getpass
import os
import shutil
import socket
from functools import partial
from pathlib import Path

from benchmarks.baseline import open_baseline_tools
from benchmarks.report import measure_interleaved, measure_seconds, print_speedup
from rpmsmith_backend.config.settings import Limits
from rpmsmith_worker.builders.keys import create_credentials
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.remote.ssh import SshConnection
from rpmsmith_worker.remote.transfer import download_directory
from tests.support.ssh_servers import CLIENT_KEY

CASES = {"300 MB in 13 files": 13 * [23_076_923], "1,000 small files": 1000 * [4000]}


def measure_download(download, source: Path, target: Path) -> float:
    target.mkdir()
    os.sync()
    duration = measure_seconds(lambda: download(source, target))
    assert all((target / path.name).read_bytes() == path.read_bytes() for path in source.iterdir())
    shutil.rmtree(target)
    return duration


def main() -> None:
    with open_baseline_tools() as baseline, baseline.share_connection():
        connection = socket.create_connection(("127.0.0.1", baseline.sshd.port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with SshConnection(
            connection,
            create_credentials(getpass.getuser(), CLIENT_KEY.private, baseline.sshd.key.public),
            CancellationToken(),
            30,
        ) as ssh_connection:

            def download_over_connection(source: Path, target: Path) -> None:
                download_directory(ssh_connection, str(source), target, Limits())

            for name, sizes in CASES.items():
                (source := baseline.work_directory / str(len(sizes))).mkdir()
                for number, size in enumerate(sizes):
                    (source / f"{number}.rpm").write_bytes(os.urandom(size))
                measurements = (
                    partial(measure_download, download, source, baseline.work_directory / "copy")
                    for download in (download_over_connection, baseline.run_rsync)
                )
                actual_time, baseline_time = measure_interleaved(7, *measurements)
                print_speedup(f"download {name}", actual_time, "rsync", baseline_time, 1.3)


if __name__ == "__main__":
    main()
