"""Describes repositories to a solver process, and searches their filelists for the paths that it misses."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from rpmsmith_buildroot import records
from rpmsmith_buildroot.metadata import Snapshot

if TYPE_CHECKING:
    from rpmsmith_buildroot.package_pool import PoolInput

MAX_FILELIST_SEARCH_COUNT = 10


def create_pool_input(arch: str, snapshots: Sequence[Snapshot], trusted: Sequence[Snapshot]) -> PoolInput:
    modules = [
        module_filter
        for each in trusted
        if (module_filter := each.parse_record("modules", records.parse_modules))
    ]
    return {
        "arch": arch,
        "repositories": [
            {
                "key": each.repository.cache_key,
                "solv_file": str(each.get_solv_file()),
                "is_trusted": each in trusted,
                "is_preferred": each.repository.is_preferred,
                "file_owners": [],
            }
            for each in snapshots
        ],
        "disabled_modular_packages": [nevra for each in modules for nevra in each["disabled"]],
        "enabled_modular_packages": [nevra for each in modules for nevra in each["enabled"]],
    }


def solve_with_filelists[T](
    snapshots: Sequence[Snapshot],
    pool_input: PoolInput,
    solve: Callable[[], T],
    get_missing_paths: Callable[[T], Collection[str]],
) -> T:
    """Return the result of `solve`, which is repeated after files have been added to `pool_input`.

    The primary metadata lists only some files. The much larger filelists are read on demand.
    """
    searched_paths: set[str] = set()
    for _ in range(MAX_FILELIST_SEARCH_COUNT):
        result = solve()
        if not snapshots or not (paths := sorted({*get_missing_paths(result)} - searched_paths)):
            break
        searched_paths.update(paths)
        for snapshot, source in zip(snapshots, pool_input["repositories"], strict=True):
            source["file_owners"] += snapshot.parse_record("filelists", records.find_file_owners, paths) or ()
    return result
