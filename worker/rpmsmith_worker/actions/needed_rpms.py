"""Keeps pruning from removing an RPM that a remaining one needs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from itertools import product

from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_backend.names import Project
from rpmsmith_buildroot.errors import BuildRootError
from rpmsmith_worker.actions.context import ActionContext
from rpmsmith_worker.actions.superseded import get_source_href
from rpmsmith_worker.results.dependency_check import DependencyChecker, find_build_distribution
from rpmsmith_worker.results.signed_copies import get_original_href, include_copies

type PathsByChroot = dict[tuple[Project, str], list[str]]  # by project directory and chroot


def exclude_needed(
    context: ActionContext, paths_by_chroot: PathsByChroot, *, is_native: bool
) -> PathsByChroot:
    """Return the paths without the needed binary RPMs and their source RPMs."""
    candidates = defaultdict[str, dict[Project, list[str]]](dict)
    for (directory, chroot), paths in paths_by_chroot.items():
        if hrefs := [path for path in paths if "/" in path and not path.endswith((".src.rpm", ".nosrc.rpm"))]:
            candidates[chroot][directory] = hrefs
    remaining = dict(paths_by_chroot)
    for chroot, hrefs_by_directory in candidates.items():
        try:
            needed = _find_needed(context, chroot, hrefs_by_directory, is_native)
        except BuildRootError as error:
            raise RpmsmithError(f"cannot tell which packages of {chroot} are needed: {error}") from None
        for directory in hrefs_by_directory if needed else ():
            builds = context.open_repository(directory, chroot).list_builds(
                include_devel=False, read_only=True
            )
            kept = needed | {
                get_source_href(rpm) for rpms in builds.values() for rpm in rpms if rpm.href in needed
            }
            remaining[directory, chroot] = [path for path in remaining[directory, chroot] if path not in kept]
    return {location: paths for location, paths in remaining.items() if paths}


def _find_needed(
    context: ActionContext,
    chroot: str,
    hrefs_by_directory: Mapping[Project, Collection[str]],
    is_native: bool,
) -> set[str]:
    """The packages of devel and of side directories also need those of the main public repository."""
    layout, main = context.layout, next(iter(hrefs_by_directory)).main
    directories = layout.list_project_directories(main) if main in hrefs_by_directory else hrefs_by_directory
    find_distribution = partial(find_build_distribution, chroot=chroot)
    distribution = context.database.read_with_retry(find_distribution) if is_native else None
    open_repository = partial(context.open_repository, chroot=chroot)
    create_checker = partial(DependencyChecker, context.installation, open_repository)
    repositories = [
        (create_checker(directory, distribution, context.claim.slot), devel)
        for directory, devel in product(directories, (False, True))
        if layout.get_repomd_file(directory, chroot, devel=devel).exists()
    ]
    candidates = {
        href
        for directory, hrefs in hrefs_by_directory.items()
        for href in include_copies(layout.get_chroot_dir(directory, chroot), hrefs)
    }
    needed: set[str] = set()
    # What one repository keeps in another has to be installable there too, so that one is solved again.
    pending = list(repositories)
    while pending:
        checker, devel = current = pending.pop()
        remaining = {href for href in candidates if get_original_href(href) not in needed}
        if found := remaining and checker.find_needed(remaining, devel=devel):
            needed.update(map(get_original_href, found))
            pending = [each for each in repositories if each is not current]
    return needed
