"""Git repositories that do not depend on the user's configuration."""

import os
import subprocess
from pathlib import Path

GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_AUTHOR_NAME": "Zoë Packager",
    "GIT_AUTHOR_EMAIL": "zoe@example.com",
    "GIT_COMMITTER_NAME": "Zoë Packager",
    "GIT_COMMITTER_EMAIL": "zoe@example.com",
}


def write_files(directory, files):
    """A value is a file's content, or a Path as the target of a symbolic link."""
    for name, content in files.items():
        path = Path(directory, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


class GitRepository:
    def __init__(self, path, files=None):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.run_git("init", "-q", "-b", "main")
        if files:
            self.commit(files, "Add the package")

    def run_git(self, *arguments, **variables):
        command = ["git", "-C", self.path, "-c", "protocol.file.allow=always", *arguments]
        environment = os.environ | GIT_ENVIRONMENT | variables
        return subprocess.run(
            command, env=environment, check=True, stdout=subprocess.PIPE, text=True
        ).stdout.strip()

    def commit(self, files=None, message="Change it", date=None):
        """Return the id of the new commit."""
        write_files(self.path, files or {})
        self.run_git("add", "-A")
        self.run_git(
            "commit", "-q", "--allow-empty", "-m", message, **({"GIT_COMMITTER_DATE": date} if date else {})
        )
        return self.run_git("rev-parse", "HEAD")

    def export(self, directory):
        """Create a bare copy, which a plain file server can serve."""
        self.run_git("clone", "-q", "--mirror", ".", directory)
        self.run_git("-C", directory, "update-server-info")
