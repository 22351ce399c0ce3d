"""Where a directory keeps its spec, and whether it holds a project or only the packaging of one."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.sources.git import Checkout

MAX_DEPTH = 3  # of the search outside git
MAX_LISTED_COUNT = 10
SPEC_TAG = re.compile(rb"(?im)^(\xef\xbb\xbf)?[ \t]*(name[ \t]*:|%(description|include|package)\b)")
PACKAGING_DIRECTORY = re.compile(
    r"(?i)\..*|specs?|rpms?|rpmbuild|packag(e|es|ing)|pkg|dist|distro|contrib|build|fedora|redhat|(open)?suse"
)
FIXTURE_DIRECTORY = re.compile(
    r"(?i)tests?|test[-_]?data|fixtures|examples?|vendor|third[-_]?party|node_modules"
)
PACKAGING_FILE = re.compile(
    r"(?i)\..*|(sources|specs|tests?|plans|patches|licenses)/.*|(readme|licen[cs]e|copying|changelog)[^/]*"
    r"|(.*/)?(sources|_service|[^/]*\.(spec|patch|diff|changes|rpmlintrc|fmf|md|asc|sig|gpg|keyring))"
    r"|(gating|rpminspect|packit)\.ya?ml|(rpmlint|[a-z]+2rpm)\.toml"
)
# A maintainer's helper, unless the spec uses it.
HELPER_FILE = re.compile(r"(?i)[^/]*\.sh|(gnu)?makefile|justfile|(docker|container)file[^/]*")


def find_spec(directory: Path, checkout: Checkout | None, label: str) -> Path:
    """Return the spec that is nearest to `directory`. `label` names the directory in errors."""
    if checkout:
        files = list(checkout.list_tracked_files(directory))
        specs = _select_specs(files) or _select_specs(checkout.list_untracked_files(directory))
    else:
        specs = _select_specs(files := list(_iter_files(directory)))
    if not specs:
        templates = [path.relative_to(directory) for path in files if path.name.lower().endswith(".spec.in")]
        hint = f"; {templates[0]} is a template, so generate the spec from it first" if templates else ""
        raise BadRequest(f"{label} has no .spec file{hint}")

    def rank(spec: Path) -> tuple[bool, int]:
        parents = spec.relative_to(directory).parts[:-1]
        return any(map(FIXTURE_DIRECTORY.fullmatch, parents)), len(parents)

    best_rank = min(map(rank, specs))
    nearest = [spec for spec in specs if rank(spec) == best_rank]
    named = [spec for spec in nearest if spec.stem.lower() == directory.name.lower()]
    if len(named or nearest) > 1:
        names = ", ".join(str(spec.relative_to(directory)) for spec in nearest[:MAX_LISTED_COUNT])
        raise BadRequest(f"{label} has {len(nearest)} specs ({names}): choose one with --spec")
    return (named or nearest)[0]


def find_project_root(directory: Path, spec: Path, checkout: Checkout) -> Path:
    """Return the directory that `spec`, which was found below `directory`, packages.

    It is the parent of a directory like `packaging`, and `tool` for the tool/tool.spec of a monorepo.
    """
    parents = spec.parent.relative_to(directory).parts
    if parents[-1:] == (spec.stem,) and not any(map(PACKAGING_DIRECTORY.fullmatch, parents)):
        return spec.parent
    while directory != checkout.root and PACKAGING_DIRECTORY.fullmatch(directory.name):
        directory = directory.parent
    return directory


def has_project_files(names: Collection[str], source_names: Collection[str], spec_text: str) -> bool:
    """Whether the relative paths `names` have more than a spec, its sources and a packager's usual files."""
    tag_lines = "\n".join(re.findall(r"(?im)^[\s#]*(?:source|patch)\d*\s*:.*", spec_text))  # of any branch
    file_names = {*source_names, *re.findall(r"(?m)[^\s/:]+(?=\s*$)", tag_lines)}
    spec_directories = tuple({name.rpartition("/")[0] + "/" for name in names if name.endswith(".spec")})
    return any(
        not PACKAGING_FILE.fullmatch(name)
        and not name.startswith(spec_directories)
        and name.rpartition("/")[2] not in file_names
        and (not HELPER_FILE.fullmatch(name) or re.search(rf"(?m)^(?!\s*#).*{re.escape(name)}", spec_text))
        for name in names
    )


def _select_specs(paths: Iterable[Path]) -> list[Path]:
    """PyInstaller and GCC have .spec files too, so those with rpm's tags are preferred."""
    specs = sorted(path for path in paths if path.name.lower().endswith(".spec") and path.is_file())
    return [spec for spec in specs if len(specs) > 1 and SPEC_TAG.search(spec.read_bytes())] or specs


def _iter_files(root: Path) -> Iterable[Path]:
    for directory, subdirectories, names in os.walk(root):
        yield from (Path(directory, name) for name in names)
        is_deepest = len(Path(directory).relative_to(root).parts) >= MAX_DEPTH
        subdirectories[:] = [] if is_deepest else set(subdirectories) - {".git", "BUILD", "BUILDROOT"}
