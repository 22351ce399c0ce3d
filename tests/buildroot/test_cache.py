"""Layers and their eviction."""

import json
import os

import pytest

from rpmsmith_buildroot.cache import MANIFEST
from rpmsmith_buildroot.definition import Dependencies, RootDefinition
from rpmsmith_buildroot.errors import InstallError
from rpmsmith_buildroot.layers import sync_layers
from rpmsmith_buildroot.roots import RootFactory
from rpmsmith_osutil.files import remove_tree
from tests.buildroot.plans import define_repository
from tests.support.distribution import BASE_GROUP, create_repository, get_distribution
from tests.support.distribution_repository import PackageSpec
from tests.support.mirror import ARCH


def add_entry(cache, holder, name, used_at):
    path = cache.pin_entry(holder, "packages", name)
    path.write_bytes(os.urandom(2**16))
    os.utime(path, (used_at, used_at))


def list_names(cache):
    return sorted(entry.path.name for entry in cache.list_entries())


def test_the_least_recently_used_unpinned_entries_are_evicted(session):
    cache = session.cache
    for used_at, name in enumerate(["pinned", "reused", "old", "new"]):
        add_entry(cache, "running" if name == "pinned" else "ended", name, used_at)
    cache.pin_entry("ended", "packages", "reused")
    abandoned, in_use = map(cache.create_temporary_directory, ("ended", "running"))
    cache.release_inactive_holders(lambda: {"running"})
    assert not abandoned.exists() and in_use.exists()
    assert cache.evict_entries(3 * 2**16)
    assert list_names(cache) == ["new", "pinned", "reused"]
    assert not cache.evict_entries(0)
    assert list_names(cache) == ["pinned"]


def test_low_disk_space_evicts_below_the_size_limit(session):
    add_entry(session.cache, "ended", "old", 0)
    session.cache.release_inactive_holders(set)
    session.cache.evict_entries(2**40, min_free_space=2**60)
    assert list_names(session.cache) == []


def test_layers(session, mirror, messages):
    """One test, since each base root takes seconds."""
    updates = [
        PackageSpec("failing-post", scriptlets={"post": "exit 1"}),
        PackageSpec("failing-pre", scriptlets={"pre": "echo no licence; exit 1"}),
        PackageSpec("rotated", "1"),
    ]
    *_, rotated_file = create_repository(mirror.directory, updates)
    repositories = (
        define_repository(get_distribution().repository_directory),
        define_repository(mirror.url, max_age=3600),
    )

    def prepare_root(*requires):
        factory = RootFactory(session, RootDefinition(ARCH, (BASE_GROUP,), repositories))
        return factory.prepare_root(Dependencies(requires))

    (base,) = prepare_root().layers
    assert session.cache.directory.stat().st_mode & 0o777 == 0o700
    assert base.manifest["size"] > 2**24

    with pytest.raises(InstallError, match="no licence"):
        prepare_root("failing-pre")
    assert list(session.cache.layers_directory.iterdir()) == [base.directory]
    layer, parent = prepare_root("failing-post").layers
    assert parent == base and any("scriptlet failed" in message for message in messages)

    # Metadata that has not expired lists a package that is gone, and then lacks a new one.
    rotated_file.unlink()
    for name, version in (("rotated", "2"), ("added", "1")):
        create_repository(mirror.directory, [PackageSpec(name, version)])
        assert f"{name}-{version}-1.td1.noarch" in [
            package.nevra for package, _ in prepare_root(name).packages
        ]

    # A subset is reused as a parent. A superset or a sibling is not, and neither is an evicted parent.
    subset, _ = prepare_root("added").layers
    superset, parent, _ = prepare_root("added", "make").layers
    assert parent == subset and messages[-2].startswith("Installing 1 package ")
    assert prepare_root("make").layers[1:] == [base]
    remove_tree(subset.directory)
    assert prepare_root("added", "make").layers[0].manifest["id"] != superset.manifest["id"]

    # After a reboot, only a layer that was synced is used.
    (layer.directory / MANIFEST).write_text(json.dumps(layer.manifest | {"unsynced_boot_id": "previous"}))
    sync_layers(session.cache)
    recreated, parent = prepare_root("failing-post").layers
    assert recreated.manifest["id"] != layer.manifest["id"]
    assert parent.manifest == base.manifest | {"unsynced_boot_id": None}

    session.cache.release_inactive_holders(set)
    assert session.cache.evict_entries(0)
    assert not list_names(session.cache) and not any((session.cache.directory / "tmp").iterdir())
