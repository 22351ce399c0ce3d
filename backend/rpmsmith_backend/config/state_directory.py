"""The paths by which a client finds the daemon. They need no settings, which are slow to import."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


@dataclass(frozen=True)
class StateDirectory:
    state_dir: Path

    @cached_property
    def run_dir(self) -> Path:
        return create_private_directory(self.state_dir / "run")

    @property
    def api_socket(self) -> Path:
        return self.run_dir / "api.sock"

    @property
    def daemon_lock(self) -> Path:
        return self.run_dir / "daemon.lock"

    @property
    def last_config_link(self) -> Path:
        """A link to the configuration that `serve` last ran with, for commands that are given none."""
        return self.state_dir / "served-with.toml"


def create_private_directory(directory: Path) -> Path:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
