import errno
import subprocess
import sys
from pathlib import Path

import pytest

from rpmsmith_osutil import files
from rpmsmith_osutil.files import copy_tree, remove_abandoned_writes, remove_tree, write_atomically

KILLED_WRITER = """
import os, pathlib, sys
from rpmsmith_osutil.files import write_atomically
with write_atomically(pathlib.Path(sys.argv[1])):
    os.kill(os.getpid(), 9)
"""


def test_only_the_temporary_files_of_killed_writers_are_removed(tmp_path):
    (tmp_path / ".download.part").touch()
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path / "abandoned"])
    assert len(list(tmp_path.iterdir())) == 2
    with write_atomically(tmp_path / "in-progress") as file:
        remove_abandoned_writes(tmp_path)
        file.write(b"content")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".download.part", "in-progress"]


def test_remove_tree_raises_oserror_after_its_timeout(tmp_path, monkeypatch):
    for name in ("rm", "chmod"):
        (tmp_path / name).write_text("#!/bin/sh\nexec /bin/sleep 600")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr("rpmsmith_osutil.files.REMOVAL_TIMEOUT", 0.1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="did not finish within timeout"):
        patch.setenv("PATH", str(tmp_path))
        remove_tree(tmp_path / "tree")


@pytest.mark.parametrize("file_count", [1, 203])
def test_every_path_of_a_tree_is_synced_once(tmp_path, monkeypatch, file_count):
    paths, synced_paths = [tmp_path / str(index) for index in range(file_count)], []
    for path in paths:
        path.touch()
    monkeypatch.setattr(files, "sync_path", synced_paths.append)
    files.sync_tree(tmp_path)
    assert sorted(synced_paths) == sorted([*paths, tmp_path, tmp_path.parent])


def test_copy_tree_keeps_links_and_modes_and_raises_the_errno_of_a_full_disk(tmp_path):
    (source := tmp_path / "source/private").mkdir(parents=True, mode=0o700)
    (source / "file").write_text("content")
    (source / "link").symlink_to("missing")
    copy_tree(source.parent, tmp_path / "copy")
    copy = tmp_path / "copy/private"
    assert (copy.stat().st_mode & 0o777, (copy / "file").read_text()) == (0o700, "content")
    assert (copy / "link").readlink().name == "missing"
    with pytest.raises(OSError) as caught:
        copy_tree(source.parent, tmp_path / "full", lambda path, _: Path("/dev/full").write_text(path.name))
    assert caught.value.errno == errno.ENOSPC
