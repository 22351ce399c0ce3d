"""Archive the tracked files of a checkout and of its submodules, as they are in the working tree."""

import os
import shutil
import stat
import tarfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, Any

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.sources.git import SUBMODULE_MODE, Checkout, run_git

type Entry = tuple[tarfile.TarInfo, IO[bytes] | None]

ZIP_EPOCH = 315_532_800  # the format has no date before 1980
COMMIT_IDENTITY = {
    f"GIT_{role}_{field}": "rpmsmith" for role in ("AUTHOR", "COMMITTER") for field in ("NAME", "EMAIL")
}


def _open_gzip(file: IO[bytes]) -> Any:
    from zlib_ng import gzip_ng

    return gzip_ng.GzipFile("", "wb", 6, file, mtime=0)


def _open_bzip2(file: IO[bytes]) -> Any:
    import bz2

    return bz2.BZ2File(file, "wb")


def _open_xz(file: IO[bytes]) -> Any:
    import lzma

    return lzma.LZMAFile(file, "wb", preset=1)


def _open_lzma(file: IO[bytes]) -> Any:
    import lzma

    return lzma.LZMAFile(file, "wb", format=lzma.FORMAT_ALONE, preset=1)


def _open_zstd(file: IO[bytes]) -> Any:
    from compression import zstd

    return zstd.ZstdFile(file, "wb")


TAR_COMPRESSORS: dict[tuple[str, ...], Callable[[IO[bytes]], Any]] = {
    (".tar",): lambda file: file,
    (".tar.gz", ".tgz", ".crate"): _open_gzip,
    (".tar.bz2", ".tbz2", ".tbz"): _open_bzip2,
    (".tar.xz", ".txz"): _open_xz,
    (".tar.lzma",): _open_lzma,
    (".tar.zst", ".tzst"): _open_zstd,
}
SUFFIXES = (*(suffix for suffixes in TAR_COMPRESSORS for suffix in suffixes), ".zip")


def get_archive_suffix(file_name: str) -> str | None:
    return next((suffix for suffix in SUFFIXES if file_name.lower().endswith(suffix)), None)


def write_archive(checkout: Checkout, directory: Path, prefix: str, target: Path) -> None:
    """Write the files below `directory` under `prefix`. The name of `target` selects the format.

    One commit always gives the same bytes. A name without a known suffix gets a compressed tar file.
    """
    entries = _iter_entries(checkout, directory, PurePosixPath(prefix), target.parent)
    suffix = get_archive_suffix(target.name) or ".tar.gz"
    if suffix == ".zip":
        _write_zip(entries, target)
        return
    open_compressor = next(value for suffixes, value in TAR_COMPRESSORS.items() if suffix in suffixes)
    with (
        target.open("wb") as file,
        open_compressor(file) as compressed,
        tarfile.open(fileobj=compressed, mode="w|") as archive,
    ):
        for member, content in entries:
            archive.addfile(member, content)


def _write_zip(entries: Iterator[Entry], target: Path) -> None:
    with zipfile.ZipFile(target, "w") as archive:
        for member, content in entries:
            date = time.gmtime(max(member.mtime, ZIP_EPOCH))[:6]
            info = zipfile.ZipInfo(member.name + "/" * member.isdir(), date)
            kind = stat.S_IFDIR if member.isdir() else stat.S_IFLNK if member.issym() else stat.S_IFREG
            info.external_attr, info.file_size = (kind | member.mode) << 16, member.size
            info.compress_type = zipfile.ZIP_DEFLATED if content else zipfile.ZIP_STORED
            with archive.open(info, "w") as output:
                if content:
                    shutil.copyfileobj(content, output)
                else:
                    output.write(os.fsencode(member.linkname))


def _iter_entries(
    checkout: Checkout, directory: Path, prefix: PurePosixPath, scratch: Path
) -> Iterator[Entry]:
    """git exports each repository, so that .gitattributes applies as in a forge's archive."""
    tracked_files = checkout.list_tracked_files(directory)
    with ExitStack() as stack:
        workspace = Path(stack.enter_context(TemporaryDirectory(dir=scratch)))
        commit, env = "HEAD", dict[str, str]()
        if checkout.list_modified_files(directory):
            commit, env = _commit_working_tree(checkout, directory, workspace)
        options = ("-c", "tar.umask=022", "-c", "core.autocrlf=false")
        run_git(directory, *options, "archive", "--format=tar", "-o", workspace / "tar", commit, env=env)
        export = stack.enter_context(tarfile.open(workspace / "tar"))
        for member in export:
            path, content = directory / member.name, export.extractfile(member) if member.isreg() else None
            member.name, member.pax_headers = str(prefix / member.name), {}
            yield member, content
            if tracked_files.get(path) != SUBMODULE_MODE:
                continue
            if (path / ".git").exists():
                yield from _iter_entries(Checkout(path), path, PurePosixPath(member.name), scratch)
            elif not _is_excluded_from_updates(checkout, path):
                raise BadRequest(
                    f"the submodule {path} is not checked out: run `git submodule update --init --recursive`"
                )


def _commit_working_tree(checkout: Checkout, directory: Path, workspace: Path) -> tuple[str, dict[str, str]]:
    """Return a commit, and the environment in which it exists. Its index and objects are in `workspace`."""
    paths = run_git(checkout.root, "rev-parse", "--git-path", "index", "--git-path", "objects").split("\n")
    index, objects = (checkout.root / path for path in paths)
    shutil.copy2(index, workspace / "index")  # git compares each file's time with that of the index
    (workspace / "objects/info").mkdir(parents=True)
    (workspace / "objects/info/alternates").write_bytes(bytes(objects) + b"\n")
    env = {"GIT_INDEX_FILE": str(workspace / "index"), "GIT_OBJECT_DIRECTORY": str(workspace / "objects")}
    run_git(directory, "add", "--update", "--", ".", env=env)
    arguments = ("--no-gpg-sign", "-p", "HEAD", "-m", "Uncommitted changes")
    tree = run_git(checkout.root, "write-tree", env=env)
    return run_git(checkout.root, "commit-tree", *arguments, tree, env=env | COMMIT_IDENTITY), env


def _is_excluded_from_updates(checkout: Checkout, submodule: Path) -> bool:
    """Whether `git submodule update` skips it: it has `update = none`, or no entry in .gitmodules."""
    if not (checkout.root / ".gitmodules").exists():
        return True
    lines = run_git(checkout.root, "config", "-zl", "--file=.gitmodules").split("\0")
    settings = {key: value for key, _, value in (line.partition("\n") for line in lines)}
    return all(
        settings.get(f"{key.removesuffix('.path')}.update") == "none"
        for key, value in settings.items()
        if key.endswith(".path") and checkout.root / value == submodule
    )
