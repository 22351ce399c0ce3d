"""Expand %autorelease and %autochangelog with rpmautospec, without evaluating a spec on this host.

rpmautospec needs the version that each commit's spec has, and asks rpm for it, which runs `%(...)`.
Here a version is read from the text if it is literal, and otherwise comes from rpm on a builder.
"""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from itertools import islice
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

import pygit2

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.display import print_notice
from rpmsmith_cli.sources.git import Checkout
from rpmsmith_cli.sources.locator import SourceLocator
from rpmsmith_cli.sources.spec import Spec, read_literal_tags
from rpmsmith_cli.sources.workspace import Workspace

# With an empty module, rpmautospec neither needs librpm nor can call it.
sys.modules.setdefault("rpm", ModuleType("rpm"))
pkg_history, specparser, process_distgit = (
    import_module(f"rpmautospec.{name}")
    for name in ("pkg_history", "specparser", "subcommands.process_distgit")
)

type Evaluate = Callable[[Sequence[SourceLocator]], list[Spec]]
type Version = tuple[str, str]  # [EPOCH:]VERSION, and the release as AUTORELEASE_DEFINITION expands it

BATCH_SIZE = 50
DEFAULT_OPTIONS = "E_S_P0_B"  # what AUTORELEASE_DEFINITION gives without options
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
PROLOGUE = (
    f"%define {specparser.AUTORELEASE_MACRO} {specparser.AUTORELEASE_DEFINITION}\n"
    "%define _invalid_encoding_terminates_build 0\n"
)
READS_FILES = re.compile(r"%\(|%\{?(lua|include|load)\b")


def process_spec(
    locator: SourceLocator, checkout: Checkout, workspace: Workspace, evaluate: Evaluate
) -> Path:
    """Return a processed copy of `locator.spec`, which is at the root of `checkout`."""
    if checkout.is_shallow:
        raise BadRequest(
            f"{locator.label} uses %autorelease or %autochangelog, which need the whole history, "
            "but the clone is shallow: run `git fetch --unshallow`"
        )
    spec, target = checkout.root / locator.spec.name, workspace.create_directory() / locator.spec.name
    processor = _Processor(spec, _VersionReader(locator, workspace, evaluate))
    if not processor.repo:
        raise BadRequest(
            f"rpmautospec cannot read the repository of {locator.label}: libgit2 does not open it"
        )
    vars(process_distgit)["PkgHistoryProcessor"] = lambda _: processor  # it has no parameter for this
    process_distgit.do_process_distgit(spec, target, error_on_unparseable_spec=False)
    content = target.read_bytes().replace(b"\n" + BYTE_ORDER_MARK, b"\n", 1)
    return workspace.create_file(spec.name, content)


class _Processor(pkg_history.PkgHistoryProcessor):  # type: ignore[misc,name-defined]
    def __init__(self, spec: Path, reader: _VersionReader) -> None:
        vars(pkg_history)["AutoSpecParser"] = lambda: self
        super().__init__(spec)
        self._reader = reader
        self._commit: pygit2.Commit | None = None  # None is the working tree

    def query(self, _directory: Path, _file: str) -> Version:
        """The interface of rpmautospec's spec parser."""
        if version := self._reader.read_version(self.repo, self._commit):
            return version
        raise specparser.SpecParserError

    def _get_rpmverflags_for_commit(self, commit: pygit2.Commit) -> Any:
        """Unlike the base class, it checks out no files."""
        if commit not in self._rpmverflags_for_commits:
            self._commit = commit
            self._rpmverflags_for_commits[commit] = self._get_rpmverflags(self.path, self.name)
            self._commit = None
        return self._rpmverflags_for_commits[commit]


class _VersionReader:
    def __init__(self, locator: SourceLocator, workspace: Workspace, evaluate: Evaluate) -> None:
        self._locator, self._workspace, self._evaluate = locator, workspace, evaluate
        self._versions: dict[object, Version | None] = {}

    def read_version(self, repository: pygit2.Repository, commit: pygit2.Commit | None) -> Version | None:
        """Return None if the spec is missing or invalid. One evaluation also serves the earlier commits."""
        key, _ = self._read_preamble(commit)
        if key not in self._versions:
            pending = dict(islice(self._iter_unknown_revisions(repository, commit), BATCH_SIZE))
            if pending:
                self._versions |= zip(
                    pending, map(_get_version, self._evaluate([*pending.values()])), strict=True
                )
            if not self._versions[key] and (not commit or commit.id == repository.head.target):
                print_notice(
                    f"Warning: rpm cannot parse {self._locator.label}, so its release counts all commits"
                )
        return self._versions[key]

    def _iter_unknown_revisions(
        self, repository: pygit2.Repository, first: pygit2.Commit | None
    ) -> Iterator[tuple[object, SourceLocator]]:
        """Yield nothing if the version of `first` needs no evaluation."""
        for commit in repository.walk(first.id) if first else [None]:
            key, text = self._read_preamble(commit)
            if key in self._versions:
                continue
            self._versions[key] = _read_literal_version(text)
            if text and not self._versions[key]:
                content = (PROLOGUE + text).encode(errors="surrogateescape")
                spec = self._workspace.create_file(self._locator.spec.name, content)
                yield key, _RevisionLocator(spec, self._workspace, self._locator, commit)
            elif not first or commit == first:
                return

    def _read_preamble(self, commit: pygit2.Commit | None) -> tuple[object, str]:
        """Return a key that is equal for revisions with the same version, and the text before %prep."""
        name = self._locator.spec.name
        content = (_read_blob(commit, name) or b"") if commit else self._locator.spec.read_bytes()
        text = re.split(r"(?m)^\s*%prep\s*$", content.decode("utf-8-sig", "surrogateescape"), maxsplit=1)[0]
        return (text, commit.tree_id if commit and READS_FILES.search(text) else None), text


class _RevisionLocator(SourceLocator):
    """Supplies the files that a spec includes, as they are in `commit`."""

    def __init__(
        self, spec: Path, workspace: Workspace, current: SourceLocator, commit: pygit2.Commit | None
    ) -> None:
        super().__init__(
            spec, workspace, f"{current.label} at {commit.short_id}" if commit else current.label
        )
        self._current, self._commit = current, commit

    def find_local_file(self, relative_path: str) -> Path | None:
        if not self._commit:
            return self._current.find_local_file(relative_path)
        content = _read_blob(self._commit, relative_path)
        return (
            None
            if content is None
            else self._workspace.create_file(PurePosixPath(relative_path).name, content)
        )


def _read_blob(commit: pygit2.Commit, path: str) -> bytes | None:
    blob = commit.tree[path] if path in commit.tree else None
    return blob.data if isinstance(blob, pygit2.Blob) else None


def _get_version(spec: Spec) -> Version | None:
    epoch = "" if spec.epoch is None else f"{spec.epoch}:"
    return (f"{epoch}{spec.version}", spec.release or "") if spec.version else None


def _read_literal_version(text: str) -> Version | None:
    """Return None unless Epoch and Version have no macros, and %autorelease has no options."""
    epochs, versions, releases = (
        re.findall(rf"(?im)^\s*{tag}\s*:[ \t]*(.*\S)", text) for tag in ("epoch", "version", "release")
    )
    spec = read_literal_tags(text)
    if len(versions) != 1 or len(releases) != 1 or len(epochs) != (spec.epoch is not None):
        return None
    if "autorelease" not in text:
        return _get_version(spec)
    has_no_options = re.fullmatch(r"%autorelease|%\{\??autorelease\}", releases[0])
    return _get_version(replace(spec, release=DEFAULT_OPTIONS)) if has_no_options else None
