"""The sources of a spec in a git checkout: no ignored file, and the checkout itself as the first source."""

import dataclasses
import re
from functools import cached_property
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import get_source_file_name
from rpmsmith_cli.display import format_names, print_notice
from rpmsmith_cli.sources.checkout_archive import get_archive_suffix, write_archive
from rpmsmith_cli.sources.git import Checkout
from rpmsmith_cli.sources.locator import URL_PATTERN, SourceLocator
from rpmsmith_cli.sources.prep_section import find_archive_prefix
from rpmsmith_cli.sources.project_layout import find_project_root, has_project_files
from rpmsmith_cli.sources.spec import Spec, read_spec
from rpmsmith_cli.sources.workspace import Workspace

SIGNATURE_SUFFIXES = ("asc", "sig", "sign", "minisig")


class CheckoutLocator(SourceLocator):
    """`directory` is the one that the user named, and `archive_mode` the value of --archive."""

    def __init__(
        self,
        spec: Path,
        workspace: Workspace,
        label: str,
        checkout: Checkout,
        directory: Path,
        archive_mode: str,
    ) -> None:
        super().__init__(spec, workspace, label)
        self.project_root = find_project_root(directory, spec, checkout)
        self._checkout, self._archive_mode, self._original_spec = checkout, archive_mode, spec
        self._directories = list(dict.fromkeys([*self._directories, directory, self.project_root]))
        self._archives: dict[tuple[str, str], Path] = {}
        if objection := self._find_objection(spec):
            raise BadRequest(f"cannot build {label}, {objection}")

    @cached_property
    def requires_evaluation(self) -> bool:
        """It is false if the tags already show that no source is the checkout."""
        literal_spec = read_spec(self._original_spec)
        sources = literal_spec.sources
        return not literal_spec.lists_all_files or any(
            self._is_archive(each, literal_spec) for each in sources
        )

    def find_local_file(self, relative_path: str) -> Path | None:
        path = super().find_local_file(relative_path)
        return path and self._record_use(path)

    def locate_source(self, source: str, spec_info: Spec) -> Path:
        if spec_info.sources[:1] == [source] and self._is_archive(source, spec_info):
            return self._create_archive(get_source_file_name(source), spec_info)
        signed_name, _, suffix = get_source_file_name(source).rpartition(".")
        if suffix in SIGNATURE_SUFFIXES and any(
            signed_name in (name, name.rpartition(".")[0]) for name, _ in self._archives
        ):
            print_notice(
                f"Sending an empty {signed_name}.{suffix}, since the checkout's archive has no signature"
            )
            return self._workspace.create_file(f"{signed_name}.{suffix}", b"")
        return super().locate_source(source, spec_info)

    def _locate_unlisted_source(self, source: str, spec_info: Spec) -> Path:
        return self._record_use(super()._locate_unlisted_source(source, spec_info))

    def _find_objection(self, file: Path, *, follows_own_links: bool = True) -> str | None:
        if objection := super()._find_objection(file, follows_own_links=follows_own_links):
            return objection
        paths = (file.parent.resolve() / file.name, file.resolve())
        if any(
            path.is_relative_to(self._checkout.root) and self._checkout.is_ignored(path) for path in paths
        ):
            return "which git ignores: add it with `git add --force`, or pass the spec and not its directory"
        return None

    def _record_use(self, file: Path) -> Path:
        is_in_checkout = any(map(file.is_relative_to, self._directories))
        if is_in_checkout and self.revision and not self._checkout.is_tracked(file):
            print_notice(f"{self.label} uses {file.name}, which git does not track")
            self.revision = dataclasses.replace(self.revision, dirty=True)
        return file

    def _is_archive(self, source: str, spec_info: Spec) -> bool:
        """Whether `source`, if it is the first, stands for the checkout."""
        if self._archive_mode != "auto":
            return self._archive_mode == "always"
        name, files = get_source_file_name(source), list(self._iter_candidates(source))
        if (
            not get_archive_suffix(name)
            or name in self._checksums
            or any(map(self._checkout.is_tracked, files))
        ):
            return False
        if not files and not URL_PATTERN.match(source):
            return True
        return has_project_files(
            [
                str(path.relative_to(self.project_root))
                for path in self._checkout.list_tracked_files(self.project_root)
            ],
            {get_source_file_name(each) for each in (*spec_info.sources, *spec_info.patches)},
            self._original_spec.read_text(errors="surrogateescape"),
        )

    def _create_archive(self, name: str, spec_info: Spec) -> Path:
        stem, package, version = (
            name[: -len(get_archive_suffix(name) or "") or None],
            spec_info.name,
            spec_info.version,
        )
        names = [f"{package}-{version}", stem, f"{package}-{re.sub(r'^v(?=\d)', '', stem)}"]
        prefix = find_archive_prefix(spec_info.prep or "", name, names)
        if (name, prefix) not in self._archives:
            print_notice(f"Archiving the checkout as {name}, for {self.label}")
            if untracked_files := self._checkout.list_untracked_files(self.project_root):
                print_notice(
                    f"Untracked files are not archived: {format_names(untracked_files, self.project_root)}"
                )
            target = self._archives[name, prefix] = self._workspace.create_directory() / name
            write_archive(self._checkout, self.project_root, prefix, target)
        return self._archives[name, prefix]
