"""A fake Copr builder: a sandbox with the host's network, a root login and copr-rpmbuild.

A task's tags select its builders' faults: `old`, `unready` or `mute`. With `-once`, only with
the first.
"""

import json
import shutil
import socket
from dataclasses import replace
from pathlib import Path

from rpmsmith_osutil.files import shorten_socket_path
from rpmsmith_worker.builders import bubblewrap, keys
from rpmsmith_worker.builders.base import Host
from rpmsmith_worker.remote.ssh import SshConnection
from tests.support.fault_injection import FaultyPool

POOL = {
    "name": "copr",
    "driver": "tests.backend.copr.builder:CoprBuilders",
    "recipe": "copr-rpmbuild",
    "chroots": ["*"],
    "tags": ["*"],
    "capacity": 8,
}
MOUNTS = {"/var/lib/copr-rpmbuild": "state", "/run": "run", "/root": "root", "/opt/copr": "programs"}
PROGRAMS = ("rpm", "copr-builder-ready", "copr-rpmbuild", "copr-rpmbuild-log", "copr-rpmbuild-cancel")
# The previous build's files. PID 1 never exits, so following this log would never end.
STALE = {
    "logger_pid": "1\n",
    "main.log": "an earlier build\n",
    "results/success": "done",
    "results/old.rpm": "",
}


class CoprBuilders(FaultyPool):
    def acquire(self, lease, requirements, cancellation):
        tags = self._list_faults(lease, requirements)
        super().acquire(lease, replace(requirements, mounts=MOUNTS, tags=tags), cancellation)
        return Host(f"Fake, arch={requirements.arch}, sandbox={requirements.sandbox}", "192.0.2.17")

    def connect_as_root(self, lease, cancellation):
        sandbox_dir, connection = self._get_directory(lease), socket.socket(socket.AF_UNIX)
        with shorten_socket_path(sandbox_dir / "ssh") as address:
            connection.connect(address)
        login = keys.create_credentials("root", *json.loads((sandbox_dir / "keys").read_text()))
        return SshConnection(connection, login, cancellation, self.idle_timeout)

    def _list_faults(self, lease, requirements):
        marker_file = self.installation.builders / f"served-{lease.task_id}"
        faults = [tag if marker_file.exists() else tag.removesuffix("-once") for tag in requirements.tags]
        marker_file.touch()
        return faults

    def _build_command(self, sandbox_dir, requirements, info_fd):
        argv = super()._build_command(sandbox_dir, requirements, info_fd)
        argv.insert(argv.index("--unshare-all") + 1, "--share-net")
        return argv

    def _create_files(self, sandbox_dir, requirements):
        super()._create_files(sandbox_dir, requirements)
        box = sandbox_dir / "box"
        programs, state = box / "work/programs", box / "work/state"
        shutil.copy(Path(__file__).with_name("builder_programs.py"), programs / "all")
        (programs / "all").chmod(0o755)
        (programs / "faults").write_text(" ".join(requirements.tags))
        for name in PROGRAMS:
            (programs / name).symlink_to("all")
        (state / "results").mkdir()
        for name, text in STALE.items():
            (state / name).write_text(text)
        # The sandbox has one uid, so root is its second name.
        passwd = "builder:*:1000:1000::/build/home:/bin/bash\nroot:*:1000:1000::/root:/bin/bash\n"
        (box / "etc/passwd").write_text(passwd)
        sshd_config = box / "etc/ssh/sshd_config"
        sshd_config.write_text(sshd_config.read_text().replace("PATH=", "PATH=/opt/copr:"))
        if uid := bubblewrap.get_substitute_uid():
            for path in (*programs.iterdir(), *state.rglob("*")):
                shutil.chown(path, uid, uid)
