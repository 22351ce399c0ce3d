"""Concurrent writers, readers in mid-download, crashes and full disks."""

import itertools
import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rpmsmith_createrepo import chunks
from rpmsmith_createrepo import repository as repository_module
from rpmsmith_createrepo.errors import BadPackage, RepoError
from rpmsmith_createrepo.repository import Change, Repository
from tests.createrepo import reference_tools
from tests.createrepo.conftest import (
    SMALL_CHUNK_BYTES,
    RepositoryFixture,
    create_fake_signature,
    process_context,
)
from tests.support.polling import wait_until


def verify_signature(repo):
    """Return the signature or None, and assert that it belongs to the current repomd.xml."""
    if not (repo.repodata / "repomd.xml.asc").exists():
        return None
    content = (repo.repodata / "repomd.xml.asc").read_bytes()
    assert content == create_fake_signature((repo.repodata / "repomd.xml").read_bytes())
    return content


def wait_for_queue_length(length):
    wait_until(lambda: sum(map(len, list(repository_module._batcher._queues.values()))) >= length)


def test_threads_share_a_publish_and_a_bad_change_fails_alone(repo, sample_rpms):
    repo.open_repository().apply(Change())
    hrefs = [repo.copy_rpms(f"{n:02}", rpm)[0] for n, rpm in enumerate(sample_rpms[:20])]
    (repo.directory / "03/zzz.rpm").write_text("no")
    signed = []

    def prepare(n):
        if not arrived.is_set():
            wait_for_queue_length(20)
            arrived.set()
        if n == 5:
            raise LookupError("canceled")

    def publish(n):
        change = Change(add=[f"{n:02}"], prepare=lambda: prepare(n))
        repo.open_repository(sign=lambda text: signed.append(text) or b"signature").apply(change)

    arrived = threading.Event()
    with ThreadPoolExecutor(20) as pool:
        errors = [future.exception() for future in [pool.submit(publish, n) for n in range(20)]]
    assert {n: type(error) for n, error in enumerate(errors) if error} == {3: BadPackage, 5: LookupError}
    assert repo.list_hrefs() == [href for n, href in enumerate(hrefs) if n not in (3, 5)]
    assert len(signed) == 1
    assert not repository_module._batcher._queues


def apply_in_threads(repo, cache_dir, changes):
    chunks.CHUNK_BYTES = SMALL_CHUNK_BYTES
    with ThreadPoolExecutor(3) as pool:
        list(
            pool.map(
                Repository(repo.directory, cache_dir=cache_dir, sign=create_fake_signature).apply, changes
            )
        )


@pytest.mark.parametrize("caches", [1, 2])
def test_processes_and_threads_lose_no_update(repo, sample_rpms, tmp_path, caches):
    for n in range(10):
        repo.copy_rpms(f"old{n}", sample_rpms[n])
    repo.open_repository().apply(Change(full=True))
    hrefs = [repo.copy_rpms(f"new{n:02}", sample_rpms[10 + n])[0] for n in range(30)]
    changes = [Change(add=[f"new{n:02}"]) for n in range(30)] + [
        Change(remove=[f"old{n}"]) for n in range(10)
    ]

    workers = [
        process_context.Process(
            target=apply_in_threads, args=(repo, tmp_path / f"cache{n % caches}", changes[n::4])
        )
        for n in range(4)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 4
    assert repo.list_hrefs() == hrefs
    assert verify_signature(repo)


def test_first_builds_into_a_new_repository_all_publish(repo, sample_rpms):
    def publish(n):
        change = Change(add=[f"{n}"], prepare=lambda: repo.copy_rpms(f"{n}", sample_rpms[n], marked=True))
        repo.open_repository(marked_only=True).apply(change)

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(publish, range(10)))
    assert repo.list_hrefs() == [f"{n}/{sample_rpms[n].name}" for n in range(10)]


def test_grace_period_runs_from_when_a_file_is_superseded(repo, sample_rpms, tmp_path):
    repository = repo.open_repository(sign=create_fake_signature, grace=60)
    repository.apply(Change())
    (repo.repodata / "repomd.xml.key").touch()

    def backdate_files():
        for path in repo.repodata.iterdir():
            os.utime(path, (time.time() - 3600,) * 2)

    backdate_files()
    saved = shutil.copy(repo.repodata / "repomd.xml", tmp_path)
    for n in range(3):
        repo.copy_rpms(f"{n}", sample_rpms[n])
        repository.apply(Change(add=[f"{n}"]))
    assert len(reference_tools.verify_records(repo.directory, saved)) == 3
    backdate_files()
    repository.apply(Change())
    current = {file.name for file in reference_tools.verify_records(repo.directory).values()}
    pair = {"repomd.xml", "repomd.xml.asc", "signed", os.readlink(repo.repodata / "signed")}
    assert set(os.listdir(repo.repodata)) == current | pair | {"repomd.xml.key"}


def test_long_history_does_not_grow(repo, sample_rpms):
    repository = repo.open_repository(grace=0)
    repo.copy_rpms("a", *sample_rpms[:10])
    repository.apply(Change(add=["a"]))
    initial_size = reference_tools.verify_records(repo.directory)["primary"].stat().st_size
    for rpm in sample_rpms[:10] * 5:
        repository.apply(Change(remove=[f"a/{rpm.name}"]))
        repository.apply(Change(add=["a"]))
    assert len(os.listdir(repo.repodata)) == 4
    assert reference_tools.verify_records(repo.directory)["primary"].stat().st_size < 1.2 * initial_size


def test_dnf_refreshes_while_builds_are_published(repo, sample_rpms, url, tmp_path):
    repo.copy_rpms("a", *sample_rpms[:3])
    repo.open_repository().apply(Change(add=["a"]))
    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(
            lambda: [reference_tools.run_dnf(tmp_path / f"{n}", url, "makecache") for n in range(3)]
        )
        for n in itertools.count():
            repo.copy_rpms(f"{n:08}", sample_rpms[3])
            repo.open_repository().apply(Change(add=[f"{n:08}"]))
            if client.done():
                break
    assert all(b"Metadata cache created" in result.stdout for result in client.result())


@pytest.mark.parametrize("sign", [lambda text: b"", lambda text: 1 / 0])
def test_failed_signature_leaves_the_previous_repository(repo, sample_rpms, sign):
    repo.open_repository(sign=create_fake_signature).apply(Change())
    before = verify_signature(repo)
    repo.copy_rpms("a", sample_rpms[0])
    with pytest.raises((RepoError, ZeroDivisionError)):
        repo.open_repository(sign=sign).apply(Change(add=["a"]))
    repo.open_repository(sign=create_fake_signature).apply(Change())
    assert (repo.list_hrefs(), verify_signature(repo)) == ([], before)


def test_failed_removal_leaves_the_directory_published(repo, sample_rpms):
    hrefs = repo.copy_rpms("a", sample_rpms[0], marked=True)
    repo.open_repository(marked_only=True).apply(Change())
    with pytest.raises(RepoError, match="no signature"):
        repo.open_repository(marked_only=True, sign=lambda text: b"").apply(Change(remove=["a"]))
    repo.open_repository(marked_only=True).apply(Change(full=True))
    assert repo.list_hrefs() == hrefs


def test_full_run_does_not_undo_a_removal_in_the_same_publish(repo, sample_rpms):
    repo.copy_rpms("a", sample_rpms[0], marked=True)
    repository = repo.open_repository(marked_only=True)
    repository.apply(Change())
    with ThreadPoolExecutor(1) as pool:
        removal = pool.submit(
            repository.apply, Change(remove=["a"], prepare=lambda: wait_for_queue_length(2))
        )
        wait_for_queue_length(1)
        repository.apply(Change(full=True))
        removal.result()
    assert repo.list_hrefs() == []


def test_resign_renews_the_signature_of_an_unchanged_repository(repo):
    repo.open_repository(sign=lambda text: b"old key").apply(Change())
    repo.open_repository(sign=create_fake_signature).apply(Change(resign=True))
    assert verify_signature(repo)


def publish_until_killed(step, repo, sign):
    """Add a build, with a SIGKILL just before the given file operation."""
    steps = itertools.count()

    def audit_hook(event, arguments):
        is_file_operation = event in ("open", "os.rename", "os.symlink", "os.remove", "os.mkdir")
        if is_file_operation and "/repodata" in str(arguments[0]) + str(arguments[1]) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit_hook)
    repo.open_repository(sign=sign).apply(Change(add=["b"]))


@pytest.mark.parametrize(
    ("before", "after"),
    [("signed", "signed"), ("signed", "plain"), ("plain", "signed"), ("copied", "signed")],
)
def test_kill_at_every_step(sample_rpms, tmp_path, before, after):
    sign = create_fake_signature if after == "signed" else None
    outcomes = set()
    for step in itertools.count():
        repo = RepositoryFixture(tmp_path / str(step))
        old = repo.copy_rpms("a", sample_rpms[0])
        repo.open_repository(sign=None if before == "plain" else create_fake_signature).apply(
            Change(add=["a"])
        )
        if before == "copied":
            shutil.copytree(repo.repodata.rename(repo.results_directory / "original"), repo.repodata)
        new = repo.copy_rpms("b", *sample_rpms[1:4])
        child = process_context.Process(target=publish_until_killed, args=(step, repo, sign))
        child.start()
        child.join()
        listed = repo.list_hrefs()
        assert listed in (old, old + new)
        assert verify_signature(repo) or "plain" in (before, after)
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        outcomes.add(len(listed))
        repo.open_repository(sign=sign).apply(Change(add=["b"]))
        assert (repo.list_hrefs(), bool(verify_signature(repo))) == (old + new, bool(sign))
        assert not list(repo.repodata.glob(".*"))
    assert outcomes == {1, 4}


FILL_THE_DISK = """
import errno, os, shutil, sys
from pathlib import Path
import pytest
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.repository import Change, Repository
from tests.createrepo import reference_tools

small, directory, cache, *rpms = map(Path, sys.argv[1:])
repository = Repository(directory, cache_dir=cache, sign=lambda text: b"signature")
repository.apply(Change())
(directory / "a").mkdir()
for rpm in rpms:
    shutil.copy(rpm, directory / "a")
with pytest.raises(OSError), open(small / "filler", "wb", buffering=0) as filler:
    while True:
        filler.write(bytes(4096))
failures = 0
while True:
    try:
        repository.apply(Change(add=["a"]))
        break
    except RepoError as error:
        assert error.errno == errno.ENOSPC, error
        assert reference_tools.list_hrefs(directory) == []
        assert not list(directory.glob("repodata/.*"))
    failures += 1
    os.truncate(small / "filler", (small / "filler").stat().st_size - 4096)
assert failures and len(reference_tools.list_hrefs(directory)) == len(rpms)
(small / "filler").unlink()
repository.apply(Change(remove=["a/" + rpms[0].name]))
assert len(reference_tools.list_hrefs(directory)) == len(rpms) - 1
"""


@pytest.mark.parametrize(
    ("directory", "cache"), [("small/repo", "cache"), ("repo", "small/cache"), ("small/repo", "small/cache")]
)
def test_full_disk_publishes_nothing_and_reports_enospc(
    sample_rpms, tmp_path, pytestconfig, directory, cache
):
    (tmp_path / "small").mkdir()
    mounted = "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', tmp_path / "small"
    arguments = tmp_path / "small", tmp_path / directory, tmp_path / cache, *sample_rpms[:5]
    script = sys.executable, "-c", FILL_THE_DISK, *arguments
    reference_tools.run_program(
        *reference_tools.UNSHARE_COMMAND, *mounted, *script, PYTHONPATH=pytestconfig.rootpath
    )
