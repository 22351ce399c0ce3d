"""Two network namespaces that are joined by a veth pair, and by nothing else. They need root."""

import subprocess
from contextlib import contextmanager
from typing import NamedTuple

SERVER_ADDRESS, CLIENT_ADDRESS = "192.0.2.1", "192.0.2.2"


class Namespace(NamedTuple):
    pid: int

    @property
    def prefix(self):
        """Runs a command in the network namespace."""
        return ["nsenter", f"--target={self.pid}", "--net"]

    def run_script(self, script, **variables):
        """Run `script` in the network namespace, and in a mount namespace that all these scripts share."""
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **variables}
        argv = [*self.prefix, "--mount", "bash", "-ec", script]
        result = subprocess.run(argv, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


@contextmanager
def open_namespace():
    argv = ["unshare", "--net", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "network namespaces need root"
        try:
            yield Namespace(holder.pid)
        finally:
            holder.kill()


@contextmanager
def open_linked_namespaces():
    """Yield the server's and the client's namespace."""
    with open_namespace() as server, open_namespace() as client:
        server.run_script(f"ip link add veth0 type veth peer name veth0 netns {client.pid}")
        for namespace, address in ((server, SERVER_ADDRESS), (client, CLIENT_ADDRESS)):
            namespace.run_script(
                f"ip address add {address}/24 dev veth0; ip link set veth0 up; ip link set lo up"
            )
        yield server, client
