"""One installation: its configuration, and its paths."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, urljoin

from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.config.state_directory import StateDirectory, create_private_directory
from rpmsmith_backend.errors import ConfigError
from rpmsmith_backend.layout import ResultsLayout
from rpmsmith_osutil.urls import format_file_url

PRIVATE_NAMES = "api-token build-roots builders cache db keys log revoked-tokens run staging uploads"


@dataclass(frozen=True)
class Installation(StateDirectory):
    config: Config

    def __post_init__(self) -> None:
        results = self.config.results_dir
        if results and self.state_dir.resolve().is_relative_to(results.resolve()):
            raise ConfigError(
                f"results_dir is public, so it cannot hold the state directory {self.state_dir}"
            )
        if private := self.config.private_results_dir:
            private, public = private.resolve(), (results or self.shared_dir / "results").resolve()
            if private.is_relative_to(public) or any(
                path.resolve().is_relative_to(private) for path in (public, self.state_dir, self.shared_dir)
            ):
                raise ConfigError("private_results_dir cannot be in the public results, or hold other files")

    def replace_config(self, config: Config) -> None:
        """For a reload. `config` must come from `merge_configs`, so that no cached path changes."""
        object.__setattr__(self, "config", config)

    @property
    def shared_dir(self) -> Path:
        return self.config.shared_dir or self.state_dir

    @cached_property
    def results(self) -> Path:
        results = self.config.results_dir or self.shared_dir / "results"
        results.mkdir(parents=True, exist_ok=True)
        return results

    @cached_property
    def private_results(self) -> Path:
        directory = create_private_directory(self._private_results_path)
        if directory.stat().st_mode & 0o007:  # a mount point, or a restored copy
            directory.chmod(0o700)
        return directory

    @property
    def _private_results_path(self) -> Path:
        return self.config.private_results_dir or self.shared_dir / "private"

    @cached_property
    def layout(self) -> ResultsLayout:
        return ResultsLayout(self.results, self.private_results)

    @cached_property
    def staging(self) -> Path:
        # Publishing is a rename, so staging has to be on the mount that holds the results.
        is_separate_mount = self.config.results_dir or self.results.is_mount() or self.results.is_symlink()
        return create_private_directory(
            self.results / ".staging" if is_separate_mount else self.shared_dir / "staging"
        )

    @cached_property
    def private_staging(self) -> Path:
        return create_private_directory(self.private_results / ".staging")

    def get_staging(self, is_private: bool) -> Path:
        return self.private_staging if is_private else self.staging

    def list_staged_directories(self, pattern: str) -> list[Path]:
        return [*self.staging.glob(pattern), *self.private_staging.glob(pattern)]

    @cached_property
    def uploads(self) -> Path:
        return create_private_directory(self.shared_dir / "uploads")

    @cached_property
    def keys(self) -> Path:
        return create_private_directory(self.shared_dir / "keys")

    @cached_property
    def cache(self) -> Path:
        return create_private_directory(self.shared_dir / "cache")

    @cached_property
    def builders(self) -> Path:
        return create_private_directory(self.state_dir / "builders")

    @property
    def build_roots(self) -> Path:
        """The cache of clean roots. Each host has its own, since overlayfs needs a local filesystem."""
        return self.state_dir / "build-roots"

    @cached_property
    def log_file(self) -> Path:
        return create_private_directory(self.state_dir / "log") / "rpmsmith.log"

    @cached_property
    def database_file(self) -> Path:
        return create_private_directory(self.state_dir / "db") / "rpmsmith.sqlite"

    @property
    def corruption_marker(self) -> Path:
        """Exists once a process of this host has found the database corrupt."""
        return self.state_dir / "db/corrupt"

    @property
    def revocation_log(self) -> Path:
        """The digests of revoked tokens, which outlast the loss of the database."""
        return self.state_dir / "revoked-tokens"

    def list_private_paths(self) -> list[Path]:
        """Return what must not reach a build, without creating it: all the state except the results tree."""
        paths = [
            directory / name
            for directory in (self.state_dir, self.shared_dir)
            for name in PRIVATE_NAMES.split()
        ]
        results = self.config.results_dir or self.shared_dir / "results"
        paths += [results / ".staging", self._private_results_path]
        for broker in self.config.bus.brokers:
            paths += [path for key, path in broker.list_files().items() if key != "ca_file"]
        return [*paths, self.last_config_link]

    def get_worker_lock(self, worker_id: str) -> Path:
        return self.run_dir / f"worker-{worker_id}.lock"

    def get_url(self, path: Path) -> str:
        """Return the URL at which clients find `path` of either results tree."""
        base_url = self.config.results_url and self.config.results_url.rstrip("/")
        if self.layout.is_private_path(path):
            base_url = self.config.private_results_url or (base_url and urljoin(base_url, "private"))
        if not base_url:
            return format_file_url(path)
        return f"{base_url.rstrip('/')}/{quote(str(self.layout.get_relative_path(path)), safe='/@:+')}"


def format_gpgkey_url(url: str) -> str:
    """Return `url` for the gpgkey option of a .repo file.

    dnf5 opens a `file:` URL without decoding its %XX escapes. With the scheme in upper case it uses its
    downloader, which decodes them, as dnf 4 and zypper do with either case.
    """
    return "FILE:" + url.removeprefix("file:") if url.startswith("file:") and "%" in url else url
