"""Real SSH servers on loopback, which act as build hosts."""

import getpass
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from rpmsmith_worker.builders.keys import generate_key_pair
from tests.support.daemon import CHROOT, is_alive
from tests.support.polling import is_listening
from tests.support.services import Service

CLIENT_KEY = generate_key_pair()


class Sshd(Service):
    """An sshd that accepts the current user. `bin` is first in the PATH of its sessions."""

    def __init__(self):
        super().__init__()
        self.bin = self.dir / "bin"
        self.bin.mkdir()
        self.extra_settings, self.prefix = [], []  # for the next start
        (self.dir / "authorized_keys").write_text(CLIENT_KEY.public)
        self.change_key()

    def change_key(self):
        self.key = generate_key_pair()
        write_secret(self.dir / "host_key", self.key.private)

    def start(self):
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        settings = [
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {self.dir}/host_key",
            f"AuthorizedKeysFile {self.dir}/authorized_keys",
            f"SetEnv PATH={self.bin}:/usr/bin:/bin HOME={self.dir} MACHINE={self.port}",
            "PermitOpen 127.0.0.1:*",
            *self.extra_settings,
            *("AuthenticationMethods publickey", "PidFile none", "StrictModes no", "UsePAM no"),
        ]
        (self.dir / "sshd_config").write_text("\n".join(settings))
        sshd = shutil.which("sshd", path="/usr/sbin:/usr/bin")
        self.process = self.start_process([*self.prefix, sshd, "-D", "-e", "-f", self.dir / "sshd_config"])
        self.wait_until_ready(lambda: is_listening(self.port))

    def stop(self, signal_number=None):
        """Kill the server and its connections. Detached processes keep running."""
        if self.process:
            self.signal_all(signal.SIGKILL)
            self.process.wait()
            self.process = None

    def signal_all(self, signal_number):
        listener = psutil.Process(self.process.pid)
        listener.suspend()
        for process in (*listener.children(recursive=True), listener):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def count_logins(self):
        return (self.dir / "output").read_text().count("Accepted publickey")

    @property
    def known_hosts_line(self):
        return f"[127.0.0.1]:{self.port} {self.key.public}\n"


class SshServers:
    """Servers by name, and an ssh_config with an entry for each."""

    def __init__(self, directory, stack):
        self.dir, self._stack, self.servers = directory, stack, {}
        self.work, self.config, self.known_hosts = (
            directory / name for name in ("work", "config", "known_hosts")
        )
        self.work.mkdir(parents=True)
        write_secret(directory / "identity", CLIENT_KEY.private)
        self.known_hosts.touch()
        self.config.write_text(
            f"Include {directory}/*.conf\n"
            f"HostName 127.0.0.1\nIdentityFile {directory}/identity\nIdentitiesOnly yes\n"
            f"UserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile /dev/null\n"
        )
        stack.callback(self._kill_remaining_processes)

    def _kill_remaining_processes(self):
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def add_server(self, name, *settings, known=True):
        server = self.servers[name] = self._stack.enter_context(Sshd())
        self.write_host_config(name, f"Port {server.port}", *settings)
        if known:
            self.known_hosts.write_text(self.known_hosts.read_text() + server.known_hosts_line)
        return server

    def write_host_config(self, name, *settings):
        (self.dir / f"{name}.conf").write_text("\n".join([f"Host {name}", *settings, ""]))

    def configure_pool(self, driver="ssh", **keys):
        common_keys = {"name": "remote", "driver": driver, "chroots": [CHROOT], "user": getpass.getuser()}
        hosts = {"hosts": list(self.servers)} if driver == "ssh" else {}
        return {**common_keys, "ssh_config": str(self.config), "work_dir": str(self.work), **hosts, **keys}

    def list_processes(self):
        """Return the processes that run in a work directory."""
        processes = psutil.process_iter(["cwd"])
        return [
            process
            for process in processes
            if (process.info["cwd"] or "").startswith(str(self.work)) and is_alive(process)
        ]

    def is_clean(self):
        return not self.list_processes() and not any(self.work.iterdir())

    @property
    def gated_script(self):
        """A %build script that prints its server's port, and waits for `open_gate`."""
        return f"echo on machine $MACHINE; echo at the gate; until [ -e {self.dir}/gate ]; do sleep 0.1; done"

    def open_gate(self):
        (self.dir / "gate").touch()


def write_secret(path, text):
    path.touch(mode=0o600)
    path.write_text(text)
