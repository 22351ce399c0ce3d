"""Applies a changed configuration file to the running processes of one host."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rpmsmith_backend.config.changes import merge_configs
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.errors import BadRequest, ConfigError, Conflict
from rpmsmith_backend.responses import ReloadResult
from rpmsmith_backend.system.daemon_lock import hash_config_file
from rpmsmith_backend.system.supervisor import Child, Supervisor
from rpmsmith_osutil.threads import start_thread

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConfigSource:
    file: Path | None
    load: Callable[[], Config]  # reads `file`, and applies the command line's overrides


@dataclass
class ConfigReloader:
    installation: Installation
    source: ConfigSource
    supervisor: Supervisor
    define_children: Callable[[Installation], list[Child]]
    on_file_applied: Callable[[str], None] = lambda _: None  # gets its hash, if no key needs a restart
    on_signal_handled: Callable[[bool], None] = lambda _: None  # gets whether the file was applied

    def __post_init__(self) -> None:
        self.has_failed, self._lock = False, threading.Lock()

    def reload(self) -> ReloadResult:
        """Apply the file in every process or, if it raises, in none."""
        with self._lock:
            try:
                result = self._apply_file()
            except Exception as error:
                self.has_failed = self.source.file is not None
                message = "The reload failed, so the previous configuration stays in use: %s"
                log.error(message, error, exc_info=not isinstance(error, BadRequest))
                raise
            self.has_failed = False
        log.info("Reloaded %s. Applied: %s", self.source.file, ", ".join(result["applied"]) or "no change")
        if result["restart_required"]:
            log.warning("These changes need a restart: %s", ", ".join(result["restart_required"]))
        return result

    def start_signal_thread(self, event: threading.Event) -> None:
        def reload_on_signal() -> None:
            while event.wait():
                event.clear()
                log.info("Received SIGHUP")
                is_applied = False
                with suppress(Exception):  # `reload` has logged it
                    is_applied = bool(self.reload())
                self.on_signal_handled(is_applied)

        start_thread("reload", reload_on_signal)

    def _apply_file(self) -> ReloadResult:
        if not self.source.file:
            raise Conflict("the daemon was started without --config, so there is no file to reload")
        try:
            file_hash = hash_config_file(self.source.file)
        except OSError as error:
            raise ConfigError(f"{self.source.file}: {error.strerror}") from None
        config, result = merge_configs(self.installation.config, self.source.load())
        updated = Installation(self.installation.state_dir, config)
        if error_message := self.supervisor.update_children(updated, self.define_children(updated)):
            self.supervisor.update_children(self.installation, self.define_children(self.installation))
            raise ConfigError(f"{self.source.file}: {error_message}")
        self.installation.replace_config(config)
        if not result["restart_required"]:
            self.on_file_applied(file_hash)
        return result
