"""A private mount namespace, in which a daemon runs on small filesystems that a test can fill or remount."""

import os
import subprocess
from pathlib import Path


class MountNamespace:
    def __enter__(self):
        is_root = os.geteuid() == 0
        argv = ["unshare", "--mount", *([] if is_root else ["--map-root-user"]), "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline()
        self._enter_command = ["nsenter", f"--target={self._holder.pid}", "--mount"]
        self.prefix = self._enter_command
        """Runs a command in the namespace, as the current user."""
        if not is_root:
            self._enter_command += ["--user", "--preserve-credentials"]
            mapping = [f"--map-user={os.geteuid()}", f"--map-group={os.getegid()}"]
            self.prefix = [*self._enter_command, "unshare", *mapping]
        return self

    def __exit__(self, *_):
        self._holder.kill()
        self._holder.communicate()

    def mount_tmpfs(self, path, options):
        path.mkdir(parents=True, exist_ok=True)
        argv = ["mount", "-t", "tmpfs", "-o", f"mode=755,{options}", "tmpfs", path]
        subprocess.run([*self._enter_command, *argv], check=True)

    def remount(self, path, options):
        """Return False if the filesystem is busy."""
        argv = ["mount", "--options-mode=ignore", "-o", f"remount,{options}", "tmpfs", path]
        return subprocess.run([*self._enter_command, *argv], capture_output=True).returncode == 0

    def resolve(self, path):
        """Return the path through which other processes reach the namespace's `path`."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def fill_disk(self, path, free_size=0):
        """Create the file `path`, so large that `free_size` bytes stay free. Return its resolved path."""
        path = self.resolve(path)
        with path.open("wb") as file:
            status = os.statvfs(path)
            os.posix_fallocate(file.fileno(), 0, status.f_bavail * status.f_frsize - free_size)
        return path
