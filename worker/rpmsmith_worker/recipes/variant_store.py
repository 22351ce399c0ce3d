"""The results of a task's variants that have ended. They outlive its slots and its builders."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from rpmsmith_osutil.files import copy_tree, sync_path, sync_tree
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.recipes.download import download_files
from rpmsmith_worker.remote import transfer
from rpmsmith_worker.remote.ssh import SshConnection

VARIANTS_DIRECTORY = "store/variants"  # in a task's lasting staging directory


class VariantStore:
    """Has a directory for each variant, which is added and removed by a rename. Parts share it."""

    def __init__(self, context: TaskContext, names: Collection[str]) -> None:
        self._context, self._names = context, names
        self.directory = context.get_lasting_staging_dir(context.task.record.get("parent_task_id"))
        self.variants_dir = self.directory / VARIANTS_DIRECTORY
        self._sizes: dict[str, tuple[int, int]] = {}  # by variant, its number of files and their size
        self._file_count = self._total_size = 0

    def list_names(self) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(name for name in os.listdir(self.variants_dir) if name in self._names)
        return []

    def download_directory(self, connection: SshConnection, source: str, *, has_failed: bool = False) -> Path:
        """Return a temporary copy of the builder's directory, which the next call replaces."""
        target = self.create_temporary_directory()
        space = download_files(self._context, connection, source, target, has_failed=has_failed)
        if not has_failed:
            space.require_all_files()
        return target

    def create_temporary_directory(self) -> Path:
        target = self._context.own_staging_dir / ".variant"
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        return target

    def add_variant(self, name: str, directory: Path) -> None:
        """Move `directory` into the store."""
        self._context.cancellation.run(lambda: sync_tree(directory))
        self._context.claim.verify()
        self.variants_dir.mkdir(parents=True, exist_ok=True)
        self.delete_variant(name)
        directory.rename(self.variants_dir / name)
        sync_path(self.variants_dir)
        self._check_limits(name)

    def delete_variant(self, name: str) -> None:
        file_count, size = self._sizes.pop(name, (0, 0))
        self._file_count, self._total_size = self._file_count - file_count, self._total_size - size
        if (self.variants_dir / name).exists():
            with TemporaryDirectory(dir=self.directory) as trash:
                (self.variants_dir / name).rename(Path(trash, name))

    def link_variants(self, target: Path) -> None:
        for name in self.list_names():
            shutil.rmtree(target / name, ignore_errors=True)
            copy_tree(self.variants_dir / name, target / name, os.link)

    def _check_limits(self, added_name: str) -> None:
        """The store is listed only if an earlier slot or another builder may have added variants."""
        is_shared = self._context.task.record.keys() & {"part_ids", "parent_task_id"}
        for name in self.list_names() if is_shared or not self._sizes else [added_name]:
            if name not in self._sizes:
                sizes = [path.stat().st_size for path in (self.variants_dir / name).rglob("*")]
                self._sizes[name] = len(sizes), sum(sizes)
                self._file_count += len(sizes)
                self._total_size += sum(sizes)
        # A variant's own files, such as its log, do not count, or they would limit the number of variants.
        file_count = self._file_count - 5 * len(self._sizes)
        transfer.check_limits(file_count, self._total_size, self._context.services.installation.config.limits)
