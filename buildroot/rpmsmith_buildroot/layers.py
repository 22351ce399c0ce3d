"""Shared layers: read-only directories that overlayfs stacks into a root.

A layer is named by its base and by the checksums and repositories of the packages that it adds to that base.
A repository's identity includes its trusted keys. A layer's parent is the base, or the largest cached layer
with a subset of those packages. It holds a whole rpm database, so it fits only that parent.

A layer is renamed into the cache before it is synced, and until `sync_layers` has run it is valid only during
the boot that created it.
"""

import errno
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from rpmsmith_buildroot.bootstrap import unpack_packages
from rpmsmith_buildroot.cache import MANIFEST, Cache
from rpmsmith_buildroot.definition import Package, compute_key
from rpmsmith_buildroot.errors import InstallError
from rpmsmith_buildroot.packages import format_package_count
from rpmsmith_buildroot.resolution import Transaction
from rpmsmith_buildroot.script import get_root_script
from rpmsmith_buildroot.session import COMMAND_TIMEOUT, Session
from rpmsmith_osutil.files import ensure_text, remove_tree
from rpmsmith_osutil.subprocesses import DROP_CAPABILITIES, CommandError, run_command

FORMAT_VERSION = 1  # raise it when Manifest changes, or root.sh installs differently
MAX_STACK_DEPTH = 8
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
WORK_MOUNT, LAYERS_MOUNT = "/mnt/work", "/mnt/layers"  # see _run_unprivileged
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
DISK_FULL = re.compile(
    r"No space left on device|Disk quota exceeded|disk is full|needs .* on the .* filesystem"
)


class Manifest(TypedDict):
    format_version: int
    id: str  # differs between two installations of the same packages
    parent: list[str] | None  # its directory's name and its id
    base_id: str | None
    package_keys: list[str]  # of all that it and its parents add to the base; empty if one is erased
    size: int
    inode_count: int
    unsynced_boot_id: str | None


class Layer(NamedTuple):
    directory: Path
    manifest: Manifest

    @property
    def relative_root(self) -> str:
        """Its files, relative to `Cache.layers_directory`."""
        return f"{self.directory.name}/root"


def ensure_layers(
    session: Session,
    base: Layer | None,
    transaction: Transaction,
    fetch: Callable[[Sequence[Package]], list[Path]],
) -> list[Layer]:
    """Return the stack that applies `transaction` to `base`, the top layer first, creating that once."""
    packages = {compute_key(each.repository_key, each.checksum): each for each in transaction.install}
    base_id = base.manifest["id"] if base else None
    key = compute_key(FORMAT_VERSION, session.uid, base_id, list(packages), transaction.erase)
    if stack := _pin_stack(session, key):
        return stack
    directory = session.cache.layers_directory / key
    description = "BuildRequires layer" if base else "base root"
    with session.lock_entry(directory, f"creating the same {description}"):
        if stack := _pin_stack(session, key):
            return stack
        package_keys = list(packages) if base and not transaction.erase else []
        parents = _pin_largest_subset(session, base, set(package_keys)) if base else []
        present = set(parents[0].manifest["package_keys"] if parents else ())
        transaction = transaction._replace(
            install=[packages[each] for each in packages if each not in present]
        )
        rpm_paths, started_at = fetch(transaction.install), time.monotonic()
        session.report(f"Installing {format_package_count(len(rpm_paths))} into a new {description}")
        with _create_work_directory(session) as work_directory:
            file_sizes = _install(session, parents, transaction, rpm_paths, work_directory)
            manifest = Manifest(
                format_version=FORMAT_VERSION,
                id=secrets.token_hex(16),
                parent=[parents[0].directory.name, parents[0].manifest["id"]] if parents else None,
                base_id=base_id,
                package_keys=package_keys,
                size=sum(file_sizes),
                inode_count=len(file_sizes),
                unsynced_boot_id=BOOT_ID.read_text(),
            )
            (work_directory / "layer" / MANIFEST).write_text(json.dumps(manifest))
            with suppress(FileNotFoundError):  # a layer that a reboot or its parent's eviction invalidated
                directory.rename(work_directory / "invalid")
            (work_directory / "layer").rename(directory)
        session.report(f"Created the {description} in {time.monotonic() - started_at:.1f} s")
        return [Layer(directory, manifest), *parents]


def list_transaction_files(transaction: Transaction, rpm_paths: Sequence[Path]) -> dict[str, str | Path]:
    """Return the files that `root.sh install` reads: for each name, its text or the file to copy."""
    return {
        **{
            f"rpms/{index:05}-{_sanitize_file_name(package.nevra)}.rpm": path
            for index, (package, path) in enumerate(zip(transaction.install, rpm_paths, strict=True))
        },
        "erase": " ".join(transaction.erase),
        "rpms/nevras": " ".join(package.nevra for package in transaction.install),
    }


def ensure_image(session: Session, layer: Layer, owner_uid: int) -> Path:
    """Return `layer` as an ext4 image for a virtual machine, whose files belong to `owner_uid`."""

    def create(path: Path) -> None:
        inode_count = layer.manifest["inode_count"] + 1000
        size = layer.manifest["size"] * 5 // 4 + inode_count * 2048 + 2**24
        session.report(f"Creating a disk image of {layer.manifest['size'] >> 20} MiB from a layer")
        with _create_work_directory(session) as work_directory:
            mapping = ["unshare", f"--map-user={owner_uid}", f"--map-group={owner_uid}", "--keep-caps"]
            options = [
                "-q",
                "-t",
                "ext4",
                "-b",
                "4096",
                "-m",
                "0",
                "-N",
                str(inode_count),
                "-O",
                "^has_journal",
            ]
            owner = ["-E", f"root_owner={owner_uid}:{owner_uid}"]
            source, target = f"{LAYERS_MOUNT}/{layer.relative_root}", f"{WORK_MOUNT}/image"
            _run_unprivileged(
                session,
                work_directory,
                [*mapping, "mke2fs", *options, *owner, "-d", source, target, f"{size >> 10}k"],
            )
            (work_directory / "image").rename(path)  # mke2fs has synced it

    return session.ensure_file(
        "images", f"{layer.manifest['id']}-{owner_uid}", create, "creating the same image"
    )


def sync_layers(cache: Cache) -> None:
    """Make new layers durable. This can take seconds, for which no build has to wait."""
    layers = filter(None, map(_read_layer, cache.layers_directory.iterdir()))
    if unsynced := [layer for layer in layers if layer.manifest["unsynced_boot_id"]]:
        run_command(["sync", "--file-system", cache.directory], timeout=COMMAND_TIMEOUT)
        for layer in unsynced:
            ensure_text(layer.directory / MANIFEST, json.dumps(layer.manifest | {"unsynced_boot_id": None}))


def _install(
    session: Session,
    parents: Sequence[Layer],
    transaction: Transaction,
    rpm_paths: list[Path],
    work_directory: Path,
) -> list[int]:
    """Create `work_directory`/layer/root, and return the disk usage of each of its files."""
    (work_directory / "rpms").mkdir()
    for name, content in list_transaction_files(transaction, rpm_paths).items():
        path = work_directory / name
        path.hardlink_to(content) if isinstance(content, Path) else path.write_text(content)
    if not parents:
        unpack_packages(
            session, sorted((work_directory / "rpms").glob("*.rpm")), work_directory / "bootstrap"
        )
    lower_directories = ":".join(f"{LAYERS_MOUNT}/{parent.relative_root}" for parent in parents)
    script = ["bash", "-c", get_root_script(os.uname().machine), "root.sh"]
    arguments = ["install" if parents else "install-base", WORK_MOUNT, lower_directories]
    if output := _run_unprivileged(session, work_directory, [*script, *arguments]).strip():
        session.report(f"rpm printed:\n{output[-2000:]}")
    # As root of a user namespace, find and mv are not stopped by the modes 000 and 555.
    finalize_script = 'cd "$0" && find root -printf "%k\\n" && mkdir layer && mv root layer/'
    sizes = _run_unprivileged(
        session, work_directory, ["unshare", "-Ur", "sh", "-c", finalize_script, WORK_MOUNT]
    ).split()
    return [1024 * int(size) for size in sizes]


@contextmanager
def _create_work_directory(session: Session) -> Iterator[Path]:
    directory = session.cache.create_temporary_directory(session.holder)
    try:
        if session.uid:
            os.chown(directory, session.uid, session.uid)
        yield directory
    finally:
        remove_tree(directory)


def _run_unprivileged(session: Session, work_directory: Path, argv: Sequence[str]) -> str:
    """Run `argv` as `session.uid`, with the cache at paths that it can reach and that suit mount options."""
    launcher: list[str | Path] = [
        "env",
        "-i",
        f"PATH={SYSTEM_PATH}",
        *DROP_CAPABILITIES,
        "bwrap",
        "--die-with-parent",
    ]
    launcher += [
        "--dev-bind",
        "/",
        "/",
        "--tmpfs",
        "/mnt",
        "--chdir",
        "/",
        "--bind",
        work_directory,
        WORK_MOUNT,
    ]
    launcher += ["--ro-bind", session.cache.layers_directory, LAYERS_MOUNT]
    # bwrap drops CAP_KILL, so its death could not signal a child of another uid. timeout's death can.
    launcher += ["timeout", "--foreground", str(2 * COMMAND_TIMEOUT), "setpriv", "--pdeathsig", "KILL"]
    if session.uid:
        launcher += [f"--reuid={session.uid}", f"--regid={session.uid}", "--clear-groups"]
    try:
        return session.run_command([*launcher, *argv]).decode(errors="replace")
    except CommandError as error:
        if DISK_FULL.search(error.stderr):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(session.cache.directory)) from None
        raise InstallError(f"installing packages {error.outcome}:\n{error.stderr}") from None


def _pin_stack(session: Session, name: str) -> list[Layer]:
    """Return the layer `name` and its parents, or nothing unless all are valid."""
    if not (layer := _read_layer(session.pin_entry("layers", name))):
        return []
    if not layer.manifest["parent"]:
        return [layer]
    parent_name, parent_id = layer.manifest["parent"]
    parents = _pin_stack(session, parent_name)
    return [layer, *parents] if parents and parents[0].manifest["id"] == parent_id else []


def _pin_largest_subset(session: Session, base: Layer, package_keys: set[str]) -> list[Layer]:
    """Return the cached stack on `base` that has the most of `package_keys`, and no other package."""
    subsets = [
        layer
        for layer in map(_read_layer, session.cache.layers_directory.iterdir())
        if layer
        and layer.manifest["base_id"] == base.manifest["id"]
        and set() < set(layer.manifest["package_keys"]) < package_keys
    ]
    subsets.sort(key=lambda layer: -len(layer.manifest["package_keys"]))
    stacks = (_pin_stack(session, layer.directory.name) for layer in subsets)
    return next((stack for stack in stacks if 0 < len(stack) < MAX_STACK_DEPTH), [base])


def _read_layer(directory: Path) -> Layer | None:
    with suppress(FileNotFoundError, ValueError):
        manifest: Manifest = json.loads((directory / MANIFEST).read_bytes())
        is_readable = manifest.get("format_version") == FORMAT_VERSION
        if is_readable and manifest["unsynced_boot_id"] in (None, BOOT_ID.read_text()):
            return Layer(directory, manifest)
    return None


def _sanitize_file_name(nevra: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]", "_", nevra)[:200]
