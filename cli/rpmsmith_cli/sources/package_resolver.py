"""Turn an argument of `build` (a file, a directory or a URL) into a spec and the locator of its sources."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.request import SNAPSHOT_MACRO, Revision
from rpmsmith_cli.display import format_names, print_notice
from rpmsmith_cli.sources.locator import URL_PATTERN, SourceLocator
from rpmsmith_cli.sources.manifest import REMOTE_PATTERN
from rpmsmith_cli.sources.spec import MAX_SIZE
from rpmsmith_cli.sources.workspace import Workspace
from rpmsmith_osutil.urls import describe_url

if TYPE_CHECKING:
    from rpmsmith_cli.sources.autospec import Evaluate
    from rpmsmith_cli.sources.git import Checkout

PACKAGE_FILE_URL = re.compile(r"(?i)[^?#]*\.(spec|rpm|srpm)([?#]|$)")


@dataclass
class PackageResolver:
    """`spec_path`, `archive_mode` and `keeps_release` are --spec, --archive and --keep-release."""

    workspace: Workspace
    spec_path: str | None = None
    archive_mode: str = "auto"
    keeps_release: bool = False

    def __post_init__(self) -> None:
        self._clones: dict[tuple[str, str], Path] = {}

    def resolve(self, location: str, evaluate: Evaluate) -> SourceLocator:
        """`evaluate` asks rpm on a builder about the earlier revisions of a spec that uses %autorelease."""
        if os.path.isfile(f"{location}/HEAD") and os.path.isdir(f"{location}/objects"):  # a bare repository
            return self._resolve_git_url(location, evaluate)
        if os.path.isdir(location):
            return self._resolve_directory(Path(location).resolve(), location, evaluate)
        if not os.path.lexists(location):
            if URL_PATTERN.match(location) and PACKAGE_FILE_URL.match(location):
                from rpmsmith_cli.sources.remote_locator import RemoteLocator

                return RemoteLocator(location, self.workspace)
            if REMOTE_PATTERN.match(location) or (
                "#" in location and os.path.isdir(location.partition("#")[0])
            ):
                return self._resolve_git_url(location, evaluate)
        return self._resolve_file(Path(location), evaluate)

    def _resolve_file(self, path: Path, evaluate: Evaluate) -> SourceLocator:
        """git is consulted only for the sake of rpmautospec."""
        locator = SourceLocator(path, self.workspace)
        directory = path.parent.resolve()
        if (directory / ".git").exists() and _uses_rpmautospec(path):
            checkout = self.workspace.find_checkout(directory)
            if checkout and checkout.commit:
                locator.revision = _describe_revision(locator, checkout, directory)
                self._process_with_rpmautospec(locator, checkout, evaluate)
        return locator

    def _resolve_git_url(self, location: str, evaluate: Evaluate) -> SourceLocator:
        from rpmsmith_cli.sources.clone import clone_repository

        url, _, fragment = location.removeprefix("git+").partition("#")
        ref, _, subdirectory = fragment.partition(":")
        if not REMOTE_PATTERN.match(url):
            url = os.path.abspath(url)
        elif "@" in fragment and re.match(r"[^/]*//[^/]*:[^/]*$", url):
            raise BadRequest(f"{describe_url(location)}: a # in a password must be written as %23")
        if (url, ref) not in self._clones:
            root = self._clones[url, ref] = self.workspace.create_directory() / _get_repository_name(url)
            clone_repository(url, ref or None, root)
        root, label = self._clones[url, ref], describe_url(url) + f"#{fragment}" * bool(fragment)
        directory = (root / subdirectory).resolve()
        if (
            not (directory.is_relative_to(root) and directory.is_dir())
            or ".git" in directory.relative_to(root).parts
        ):
            raise BadRequest(f"{label}: the repository has no directory {subdirectory!r}")
        return self._resolve_directory(directory, label, evaluate, ref or None)

    def _resolve_directory(
        self, directory: Path, label: str, evaluate: Evaluate, ref: str | None = None
    ) -> SourceLocator:
        from rpmsmith_cli.sources.checkout_locator import CheckoutLocator

        checkout = self.workspace.find_checkout(directory)
        if checkout and not (
            checkout.list_tracked_files(directory) or checkout.list_untracked_files(directory)
        ):
            checkout = None  # the repository ignores the whole directory
        spec = self._find_spec(directory, checkout, label)
        spec_label = (
            f"{spec.relative_to(directory)} of {label}"
            if "#" in label or ":" in label
            else os.path.normpath(os.path.join(label, spec.relative_to(directory)))
        )
        if not checkout:
            if self.archive_mode == "always":
                raise BadRequest(f"--archive always: {label} is not a git checkout")
            return SourceLocator(spec, self.workspace, spec_label)
        if not checkout.commit:
            raise BadRequest(f"{label} is a git checkout without a commit: commit its files first")
        locator = CheckoutLocator(spec, self.workspace, spec_label, checkout, directory, self.archive_mode)
        locator.revision = _describe_revision(locator, checkout, locator.project_root, ref)
        self._set_release(locator, checkout, locator.revision, evaluate)
        return locator

    def _find_spec(self, directory: Path, checkout: Checkout | None, label: str) -> Path:
        from rpmsmith_cli.sources.project_layout import find_spec

        if not self.spec_path:
            return find_spec(directory, checkout, label)
        spec = directory / self.spec_path
        spec = spec.parent.resolve() / spec.name
        if not (spec.is_relative_to(directory) and spec.is_file()):
            raise BadRequest(f"--spec: {label} has no file {self.spec_path}")
        return spec

    def _set_release(
        self, locator: SourceLocator, checkout: Checkout, revision: Revision, evaluate: Evaluate
    ) -> None:
        """Make the package of a later commit an upgrade."""
        from rpmautospec_core import specfile_uses_rpmautospec

        from rpmsmith_cli.sources.snapshot import append_to_release, format_snapshot

        uses_autorelease = specfile_uses_rpmautospec(locator.spec, check_autochangelog=False)
        if locator.spec.parent == checkout.root and _uses_rpmautospec(locator.spec):
            self._process_with_rpmautospec(locator, checkout, evaluate)
            if uses_autorelease:
                return
        if self.keeps_release:
            return
        snapshot = format_snapshot(checkout.history, revision.commit, is_dirty=revision.dirty)
        if uses_autorelease:
            locator.defines[SNAPSHOT_MACRO] = snapshot
            return
        text = locator.spec.read_bytes().decode(errors="surrogateescape")
        if (changed_text := append_to_release(text, snapshot)) != text:
            locator.spec = self.workspace.create_file(
                locator.spec.name, changed_text.encode(errors="surrogateescape")
            )
        elif "\0" not in text:
            print_notice(
                f"Warning: {locator.label} has no Release tag, so a later commit may not be an upgrade"
            )

    def _process_with_rpmautospec(
        self, locator: SourceLocator, checkout: Checkout, evaluate: Evaluate
    ) -> None:
        from rpmsmith_cli.sources.autospec import process_spec

        locator.spec = process_spec(locator, checkout, self.workspace, evaluate)


def _uses_rpmautospec(path: Path) -> bool:
    """rpmautospec accepts only a name that ends in ".spec"."""
    if path.suffix != ".spec" or not path.is_file() or path.stat().st_size > MAX_SIZE:
        return False
    from rpmautospec_core import specfile_uses_rpmautospec

    return bool(specfile_uses_rpmautospec(path))


def _describe_revision(
    locator: SourceLocator, checkout: Checkout, directory: Path, ref: str | None = None
) -> Revision:
    spec = locator.spec.parent.resolve() / locator.spec.name
    changed_files = checkout.list_modified_files(directory) + [spec] * (not checkout.is_tracked(spec))
    if changed_files:
        print_notice(
            f"Building {locator.label} with uncommitted changes in {format_names(changed_files, directory)}"
        )
    urls = [describe_url(url) for url in checkout.remote_urls if REMOTE_PATTERN.match(url)]
    return Revision(
        commit=str(checkout.commit),
        url=next(iter(urls), None),
        ref=ref,
        spec=re.sub(r"[\x00-\x1f\x7f\udc80-\udcff]", "_", str(spec.relative_to(checkout.root))),
        dirty=bool(changed_files),
    )


def _get_repository_name(url: str) -> str:
    """It selects the spec, in a repository that has several."""
    name = PurePosixPath(describe_url(url).rpartition(":")[2].removesuffix("/.git")).name.removesuffix(".git")
    return name if re.fullmatch(r"\w[\w.+-]{0,99}", name) else "repository"
