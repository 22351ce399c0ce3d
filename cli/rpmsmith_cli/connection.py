"""Resolve the global options to an installation or a client, and start a daemon on demand."""

import os
import signal
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rpmsmith_backend.config.state_directory import StateDirectory
from rpmsmith_backend.errors import BadRequest, Unavailable
from rpmsmith_backend.system.daemon_lock import get_lock_holder, has_loaded_config
from rpmsmith_osutil.locks import is_locked
from rpmsmith_osutil.urls import remove_credentials

if TYPE_CHECKING:
    from rpmsmith_backend.config.installation import Installation
    from rpmsmith_cli.client import Client

RESTART_GRACE = 5  # seconds to wait for a service manager to restart a daemon that has exited


def get_state_dir(options: Namespace) -> Path:
    default = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "rpmsmith"
    return Path(os.path.abspath(options.state_dir or os.environ.get("RPMSMITH_STATE_DIR") or default))


def ensure_state_dir(options: Namespace) -> Path:
    """Return the state directory. Only a command that adds something to it creates a missing one."""
    state_dir = get_state_dir(options)
    try:
        if options.creates_state and not getattr(options, "dry_run", False):
            state_dir.mkdir(parents=True, exist_ok=True)
        os.close(os.open(state_dir, os.O_PATH | os.O_DIRECTORY))
    except FileNotFoundError:
        raise BadRequest(
            f"there is no state directory at {state_dir}: name the daemon with --state-dir or --url, "
            "or create one with `rpmsmith build` or `rpmsmith serve`"
        ) from None
    except OSError as error:
        raise BadRequest(f"cannot use {state_dir} as the state directory: {error.strerror}") from None
    return state_dir


@contextmanager
def substitute_missing_state_dir(options: Namespace) -> Iterator[bool]:
    """For a command that is useful before the first build. Yield whether `options` has a temporary one."""
    state_dir = get_state_dir(options)
    if get_daemon_url(options) or os.path.lexists(state_dir):
        yield False
        return
    import tempfile

    # On the filesystem that the state directory would be on, if this user can create it.
    parent = next(filter(os.path.isdir, state_dir.parents))
    location = parent if os.access(parent, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".rpmsmith-", dir=location) as options.state_dir:
        print(f"rpmsmith: there is no state directory at {state_dir}; using a temporary one", file=sys.stderr)
        yield True


def get_config_file(options: Namespace) -> Path | None:
    name = options.config or os.environ.get("RPMSMITH_CONFIG")
    return Path(name).absolute() if name else None


def get_effective_config_file(options: Namespace) -> Path | None:
    last_config_link = StateDirectory(get_state_dir(options)).last_config_link
    return get_config_file(options) or (last_config_link.readlink() if last_config_link.exists() else None)


def list_private_paths(options: Namespace) -> list[Path]:
    """Return the files and directories of this host's installation that a build must not be given."""
    state_dir, config_file = get_state_dir(options), None
    installation = _create_installation(state_dir, None)
    with suppress(BadRequest, OSError):  # a client may be unable to read the daemon's configuration
        config_file = get_effective_config_file(options)
        installation = _create_installation(state_dir, config_file)
    return [*installation.list_private_paths(), *filter(None, [config_file])]


def require_own_state_dir(options: Namespace) -> Path:
    """Return the state directory for writing.

    Files created by another user would be unusable to its owner.
    """
    state_dir = ensure_state_dir(options)
    for directory in (state_dir / "run", state_dir / "keys"):
        if directory.exists() and (owner_uid := directory.stat().st_uid) != os.geteuid():
            raise BadRequest(
                f"{state_dir} belongs to another user: run this as `sudo -u '#{owner_uid}' rpmsmith ...`"
            )
    return state_dir


def load_installation(options: Namespace, *, serving: bool = False) -> Installation:
    """Load the installation for a command that accesses the state directory directly."""
    if not serving and (url := get_daemon_url(options)):
        raise BadRequest(
            f"this command must run on the daemon's own host, not through {remove_credentials(url)}"
        )
    return _create_installation(require_own_state_dir(options), get_effective_config_file(options))


def _create_installation(state_dir: Path, config_file: Path | None) -> Installation:
    from rpmsmith_backend.config.installation import Installation  # slow to import
    from rpmsmith_backend.config.settings import load_config

    return Installation(state_dir, load_config(config_file))


def get_daemon_url(options: Namespace) -> str | None:
    return options.url or os.environ.get("RPMSMITH_URL")


def create_client(options: Namespace, *, starts_daemon: bool = True) -> Client:
    from rpmsmith_cli.client import Client

    if url := get_daemon_url(options):
        return Client(url, os.environ.get("RPMSMITH_TOKEN", "").strip())
    if not starts_daemon:
        installation = StateDirectory(require_own_state_dir(options))
        if not is_locked(installation.daemon_lock):
            raise Unavailable(f"no daemon is using {installation.state_dir}")
        return Client(installation.api_socket)
    launcher = _DaemonLauncher(options)
    return Client(launcher.installation.api_socket, on_connect_error=launcher.ensure_running)


class _DaemonLauncher:
    def __init__(self, options: Namespace) -> None:
        # Only the daemon loads the configuration file, so that a client starts quickly.
        self.installation = StateDirectory(ensure_state_dir(options))
        self._options, self._config_file = options, get_config_file(options)
        if not (self.installation.state_dir / "run/daemon.lock").exists():
            require_own_state_dir(options)
        self._daemon: subprocess.Popen[bytes] | None = None
        self._is_daemon_expected = is_locked(self.installation.daemon_lock)
        self._missing_since: float | None = None
        if (
            self._is_daemon_expected
            and self._config_file
            and not has_loaded_config(self.installation, self._config_file)
        ):
            self._handle_changed_config()

    def _handle_changed_config(self) -> None:
        # An invalid file is reported in either case.
        _create_installation(self.installation.state_dir, self._config_file)
        pid, on_demand = get_lock_holder(self.installation)
        if not on_demand:
            warning = f"the daemon has not loaded the current {self._config_file}"
            print(f"rpmsmith: {warning}: run `rpmsmith reload`, or restart it", file=sys.stderr)
            return
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGTERM)  # its builds keep running, and the next daemon resumes them
        while is_locked(self.installation.daemon_lock) and get_lock_holder(self.installation)[0] == pid:
            time.sleep(0.02)
        self._is_daemon_expected = False

    def ensure_running(self) -> None:
        if (self._daemon and self._daemon.poll() is None) or is_locked(self.installation.daemon_lock):
            self._missing_since = None
            return
        if self._daemon and self._daemon.returncode > 0:
            text = self._output_path.read_text(errors="replace").strip().removeprefix("rpmsmith: ")
            error_class = BadRequest if self._daemon.returncode == 2 else Unavailable
            raise error_class(text or "the daemon did not start")
        # A service manager may be restarting the daemon, and an on-demand one would conflict with it.
        self._missing_since = self._missing_since or time.monotonic()
        if self._is_daemon_expected and time.monotonic() - self._missing_since < RESTART_GRACE:
            return
        require_own_state_dir(self._options)
        argv = [
            sys.executable,
            "-Pm",
            "rpmsmith_cli.main",
            "serve",
            "--on-demand",
            f"--state-dir={self.installation.state_dir}",
        ]
        argv += [f"--config={self._config_file}"] if self._config_file else []
        with self._output_path.open("wb") as output:
            self._daemon = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd="/", start_new_session=True
            )

    @property
    def _output_path(self) -> Path:
        return self.installation.run_dir / "daemon.out"
