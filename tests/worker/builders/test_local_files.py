"""A sandbox's results are copied without SSH. They equal its tar stream, and no other file is read."""

import os
import random
import threading
from contextlib import suppress

import pytest

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config, Limits
from rpmsmith_worker.builders.base import BuilderRequirements, CancellationToken, Database, Lease, create_pool
from rpmsmith_worker.errors import BuilderLost, ClaimLost, ConnectionLost, TaskEnded
from rpmsmith_worker.remote.transfer import download_directory

LEASE = Lease(id="a")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("local"), Config())
    pool = create_pool(installation.config.pools[0], Database(installation))
    pool.acquire(LEASE, BuilderRequirements("a-1-x86_64", None, (), "owner", "sandbox"), CancellationToken())
    yield pool
    pool.release(LEASE)


@pytest.fixture
def connection(pool):
    with pool.connect(LEASE, CancellationToken()) as connection:
        connection.run("rm -rf out; mkdir out")
        yield connection


@pytest.fixture
def private_directory(tmp_path):
    (directory := tmp_path / "private").mkdir()
    (directory / "file").write_text("secret")
    return directory


def read_tree(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_a_copy_equals_the_tar_stream(connection, private_directory, tmp_path):
    deep = "d/" * 15
    connection.run(
        f"cd out; mkdir -p .hidden {deep}d; head -c 5000001 /dev/urandom >large; ln large hard; mkfifo fifo; "
        f"touch empty é $'a\\nb' $'\\xff' .hidden/a {deep}a {deep}d/a; truncate -s 10 sparse; "
        f"ln -s {private_directory} directory; ln -s {private_directory}/file link"
    )
    skipped_names = download_directory(connection, "out", tmp_path / "copied", Limits())
    connection.local_directory = None
    download_directory(connection, "out", tmp_path / "streamed", Limits())
    assert read_tree(tmp_path / "copied") == read_tree(tmp_path / "streamed")
    assert {*read_tree(tmp_path / "copied")} == {"large", "hard", "empty", "é", "sparse", f"{deep}a"}
    assert {"fifo", "directory", "link", ".hidden"} <= {*skipped_names}


@pytest.mark.parametrize("directory", ["out/missing", "out/link", "out/link/private", "out/fifo"])
def test_only_a_real_directory_is_copied(connection, private_directory, tmp_path, directory):
    connection.run(f"ln -s {private_directory.parent} out/link; mkfifo out/fifo")
    with pytest.raises(BuilderLost, match="its results cannot be read"):
        download_directory(connection, directory, tmp_path / "copy", Limits())


def test_entries_that_become_links_meanwhile_are_not_followed(connection, private_directory, tmp_path):
    root, is_done = connection.local_directory / "out", threading.Event()
    (root / "directory").mkdir()
    (root / "file").write_text("public")
    (root / "directory-link").symlink_to(private_directory)
    (root / "file-link").symlink_to(private_directory / "file")

    def exchange_names():
        generator = random.Random(1)
        while not is_done.is_set():
            name = generator.choice(["directory", "file"])
            for source, target in (
                (name, "temporary"),
                (f"{name}-link", name),
                ("temporary", f"{name}-link"),
            ):
                os.rename(root / source, root / target)

    (thread := threading.Thread(target=exchange_names)).start()
    try:
        for index in range(100):
            with suppress(BuilderLost):  # a name was listed twice
                download_directory(connection, "out", tmp_path / f"copies/{index}", Limits())
    finally:
        is_done.set()
        thread.join()
    assert {*read_tree(tmp_path / "copies").values()} == {b"public"}


@pytest.mark.parametrize("limits", [Limits(result_files=2), Limits(result_size=2**20)])
def test_the_limits_apply(connection, tmp_path, limits):
    connection.run("cd out; touch a b; truncate -s 1G sparse")
    with pytest.raises(TaskEnded, match=r"limits\.result_"):
        download_directory(connection, "out", tmp_path / "copy", limits, lambda name, size: size < 2**20)


def test_a_cancel_interrupts_a_copy(pool, tmp_path):
    with pool.connect(LEASE, cancellation := CancellationToken()) as connection, pytest.raises(ClaimLost):
        connection.run("mkdir large; truncate -s 10M large/a")
        download_directory(
            connection, "large", tmp_path, Limits(), lambda *_: not cancellation.interrupt(ClaimLost())
        )
    assert os.listdir(tmp_path) == ["a"]


def test_a_file_that_shrinks_meanwhile_is_padded(connection, tmp_path):
    def truncate_file(name, _):
        os.truncate(connection.local_directory / "out" / name, 2)
        return True

    connection.run("echo text >out/a")
    download_directory(connection, "out", tmp_path, Limits(), truncate_file)
    assert (tmp_path / "a").read_bytes() == b"te\0\0\0"


def test_a_copy_ends_when_its_connection_closes(connection, tmp_path):
    def close_connection(*_):
        connection.close()
        return True

    connection.run("echo text >out/a")
    with pytest.raises(ConnectionLost):
        download_directory(connection, "out", tmp_path, Limits(), close_connection)
    assert (tmp_path / "a").read_bytes() == b""
