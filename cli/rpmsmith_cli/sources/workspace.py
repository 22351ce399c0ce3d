"""What the locators of one command share. Nothing is created or imported until a source needs it."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rpmsmith_cli.sources.download_cache import DownloadCache
    from rpmsmith_cli.sources.git import Checkout


class Workspace(ExitStack):
    """Its temporary files are removed when the `with` block ends. `lookaside` is a URL template."""

    def __init__(self, lookaside: str | None = None) -> None:
        super().__init__()
        self.lookaside = lookaside
        self._checkouts: dict[Path, Checkout] = {}

    @cached_property
    def downloads(self) -> DownloadCache:
        from rpmsmith_cli.sources.download_cache import DownloadCache

        return DownloadCache(self.create_directory())

    def create_directory(self) -> Path:
        return Path(mkdtemp(dir=self._root))

    def create_file(self, name: str, content: bytes) -> Path:
        path = self.create_directory() / name
        path.write_bytes(content)
        return path

    def find_checkout(self, directory: Path) -> Checkout | None:
        """Return the innermost working tree that has the resolved path `directory`."""
        from rpmsmith_cli.sources.git import Checkout, find_checkout_root

        root = find_checkout_root(directory)
        return self._checkouts.setdefault(root, Checkout(root)) if root else None

    @cached_property
    def _root(self) -> Path:
        return Path(self.enter_context(TemporaryDirectory(prefix="rpmsmith-"))).resolve()
