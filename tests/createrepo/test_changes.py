import os
import shutil
import signal
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rpmsmith_createrepo import rpm_reader
from rpmsmith_createrepo.errors import BadPackage, RepoError
from rpmsmith_createrepo.package import describe
from rpmsmith_createrepo.repository import Change
from tests.createrepo import reference_tools
from tests.createrepo.conftest import RepositoryFixture, process_context


def test_empty_change_makes_an_empty_repository_and_then_writes_nothing(repo):
    repo.open_repository().apply(Change())
    assert repo.list_hrefs() == []
    assert all(
        file.name.endswith(".xml.gz") for file in reference_tools.verify_records(repo.directory).values()
    )
    before = (repo.repodata / "repomd.xml").stat()
    repo.open_repository().apply(Change())
    repo.open_repository().apply(Change(add=["absent"], remove=["absent"]))
    assert os.path.samestat(before, (repo.repodata / "repomd.xml").stat())


def test_add_indexes_only_its_directories_and_remove_matches_whole_components(repo, sample_rpms):
    repo.open_repository().apply(Change())
    snap = repo.copy_rpms("snap", sample_rpms[0]) + repo.copy_rpms("snap/deep", sample_rpms[1])
    others = (
        repo.copy_rpms("snap-big", sample_rpms[2])
        + repo.copy_rpms("snap0", sample_rpms[3])
        + repo.copy_rpms("sn%p+", *sample_rpms[4:6])
    )
    repo.copy_rpms("unrequested", sample_rpms[6])
    repo.open_repository().apply(Change(add=["snap/", "./snap-big", "snap0", "sn%p+"]))
    assert repo.list_hrefs() == sorted(snap + others)
    repo.open_repository().apply(Change(remove=["snap", others[-1]]))
    assert repo.list_hrefs() == sorted(others[:-1])
    assert (repo.directory / snap[0]).exists()


def test_removal_overrides_addition_even_of_an_invalid_file(repo, sample_rpms):
    kept = repo.copy_rpms("a", sample_rpms[0])
    repo.copy_rpms("b", sample_rpms[1])
    (repo.directory / "b/bad.rpm").write_text("no")
    repo.open_repository().apply(Change(full=True, add=["b"], remove=["b"]))
    assert repo.list_hrefs() == kept


@pytest.mark.parametrize("path", ["", ".", "/etc", "..", "a/../..", "a\0", "a\udce9"])
@pytest.mark.parametrize("field", ["add", "remove"])
def test_path_outside_the_repository_is_rejected(repo, field, path):
    with pytest.raises(RepoError, match="not a path inside"):
        repo.open_repository().apply(Change(**{field: [path]}))


def test_bad_package_publishes_nothing_and_blocks_nothing(repo, sample_rpms, rpmbuild):
    repo.open_repository().apply(Change())
    repo.copy_rpms("bad", sample_rpms[0], *rpmbuild("odd", description="not a \uffff character"))
    with pytest.raises(BadPackage, match=r"bad/odd-1-1\.noarch\.rpm: its description tag"):
        repo.open_repository().apply(Change(add=["bad"]))
    good = repo.copy_rpms("good", sample_rpms[1])
    repo.open_repository().apply(Change(add=["good"]))
    assert repo.list_hrefs() == good


def test_package_described_in_staging_is_not_read_again(repo, sample_rpms, tmp_path):
    repo.open_repository().apply(Change())
    staged = Path(shutil.copy(sample_rpms[0], tmp_path / "staged.rpm"))
    package = describe(staged, "00000001-a/a.rpm")
    repository = repo.open_repository(describe_all=lambda jobs: pytest.fail(f"read {jobs}"))
    with pytest.raises(BadPackage, match=r"a\.rpm: it is not in"):
        repository.apply(Change(packages=[package]))
    repo.copy_rpms("00000001-a")
    repository.apply(Change(packages=[package], prepare=lambda: staged.rename(repo.directory / package.href)))
    repository.apply(Change(packages=[package]))
    repository.apply(Change(full=True))
    assert repo.list_hrefs() == [package.href]


def test_package_that_changed_after_it_was_described_is_read_again(repo, rpmbuild):
    repo.open_repository().apply(Change())
    (href,) = repo.copy_rpms("a", *rpmbuild("dup"))
    package = describe(repo.directory / href, href)
    repo.copy_rpms("a", *rpmbuild("dup", content="B"))
    repo.open_repository().apply(Change(packages=[package]))
    reference_tools.assert_checksums_match_the_files(repo.directory)


def test_full_run_reads_only_what_changed(repo, sample_rpms):
    read_hrefs = []
    repository = repo.open_repository(
        describe_all=lambda jobs: [read_hrefs.append(job[1]) or describe(*job) for job in jobs]
    )
    unchanged, deleted, resigned = repo.copy_rpms("a", *sample_rpms[:3])
    repository.apply(Change(full=True))
    assert read_hrefs == [unchanged, deleted, resigned]
    read_hrefs.clear()
    (repo.directory / deleted).unlink()
    before = (repo.directory / resigned).stat()
    with (repo.directory / resigned).open("r+b") as file:
        file.seek(2000)  # the signature header's reserved space
        file.write(b"signature")
    os.utime(repo.directory / resigned, ns=(before.st_atime_ns, before.st_mtime_ns))
    (new,) = repo.copy_rpms("b", sample_rpms[3])
    repository.apply(Change(full=True))
    assert read_hrefs == [resigned, new]
    assert repo.list_hrefs() == [unchanged, resigned, new]
    reference_tools.assert_checksums_match_the_files(repo.directory)


def test_full_run_follows_links_but_not_loops_or_hidden_directories(repo, sample_rpms, tmp_path):
    repo.copy_rpms(".staging", sample_rpms[0])
    (tmp_path / "elsewhere").mkdir()
    shutil.copy(sample_rpms[1], tmp_path / "elsewhere")
    (repo.directory / "linked").symlink_to(tmp_path / "elsewhere")
    (repo.directory / "loop").symlink_to(".")
    (repo.directory / "dangling.rpm").symlink_to("absent")
    repo.open_repository().apply(Change(full=True))
    assert repo.list_hrefs() == [f"linked/{sample_rpms[1].name}"]


def test_child_processes_describe_and_refuse_as_this_one_does(repo, sample_rpms):
    with ProcessPoolExecutor(
        1, process_context
    ) as executor:  # the reader forks only in a process with one thread
        executor.submit(check_child_processes, repo, sample_rpms).result()


def check_child_processes(repo, sample_rpms):
    rpm_reader._FILES_PER_CHILD, os.process_cpu_count = 5, lambda: 3
    hrefs = repo.copy_rpms("a", *sample_rpms)
    assert list(rpm_reader.read_rpms(repo.directory, hrefs, None)) == [
        describe(repo.directory / href, href) for href in hrefs
    ]
    repo.open_repository().apply(Change())
    repo.copy_rpms("b", *sample_rpms)
    (repo.directory / "b/many-20-bad.rpm").write_text("no")
    with pytest.raises(BadPackage, match=r"b/many-20-bad\.rpm"):
        repo.open_repository().apply(Change(add=["b"]))
    rpm_reader.describe = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RepoError, match="child process died while reading b/many-"):
        repo.open_repository().apply(Change(add=["b"]))
    assert repo.list_hrefs() == hrefs


@pytest.mark.parametrize("delete_cache", [False, True])
def test_newest_build_of_a_nevra_is_listed_and_its_removal_lists_the_previous(repo, rpmbuild, delete_cache):
    subdirectories = ["other", "99999999-dup", "100000000", "100000001-dup"]
    hrefs = [
        repo.copy_rpms(subdirectory, *rpmbuild("dup", content=subdirectory))[0]
        for subdirectory in subdirectories
    ]
    repo.open_repository().apply(Change(add=subdirectories[::-1]))
    while hrefs:
        if delete_cache:
            repo.delete_cache()
        assert repo.list_hrefs() == hrefs[-1:]
        reference_tools.assert_checksums_match_the_files(repo.directory)
        listed = {package.href: package.shadowed for package in repo.open_repository().listed()}
        assert listed == {href: href != hrefs[-1] for href in hrefs}
        repo.open_repository().apply(Change(remove=[hrefs.pop()]))
    assert repo.list_hrefs() == []


def test_shadowed_package_whose_file_is_deleted_is_not_listed_again(repo, rpmbuild, caplog):
    hrefs = [repo.copy_rpms(f"0000000{n}", *rpmbuild("dup"))[0] for n in range(4)]
    repo.open_repository().apply(Change(full=True))
    (repo.directory / hrefs[2]).unlink()
    (repo.directory / hrefs[1]).write_text("corrupt")
    repo.open_repository().apply(Change(remove=["00000003"]))
    assert repo.list_hrefs() == hrefs[:1]
    assert f"{hrefs[1]}: it is not an RPM" in caplog.text


def test_listed_describes_packages_and_creates_nothing(repo, rpmbuild):
    assert list(repo.open_repository().listed()) == []
    assert not repo.directory.exists()
    repo.copy_rpms("a", *rpmbuild("three", preamble="Epoch: 3", source=True))
    repo.open_repository().apply(Change(full=True))
    binary, source = repo.open_repository().listed()
    assert (binary.name, binary.epoch, binary.version, binary.release) == ("three", "3", "1", "1")
    assert (binary.arch, binary.source_rpm) == ("noarch", "three-1-1.src.rpm")
    assert (source.arch, source.source_rpm, source.shadowed) == ("src", "", False)
    assert binary.build_time == reference_tools.parse_packages(repo.directory)[0].time_build


SUBDIRECTORIES = st.integers(0, 7).map("{:08}-x".format)
STEPS = st.one_of(
    st.tuples(st.just("add"), SUBDIRECTORIES, st.sets(st.integers(0, 11), min_size=1, max_size=6)),
    st.tuples(st.just("remove"), st.lists(SUBDIRECTORIES, min_size=1, max_size=2)),
    st.tuples(st.sampled_from(["remove one", "delete by hand"]), st.integers(0, 50)),
    st.tuples(st.sampled_from(["lose cache", "lose repodata", "other tool"])),
)


@settings(
    derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
@given(steps=st.lists(STEPS, min_size=4, max_size=12))
def test_any_history_equals_a_fresh_index(repo, sample_rpms, rpmbuild, steps):
    candidates = sample_rpms[:10] + rpmbuild("dup") + rpmbuild("dup", content="B")
    with tempfile.TemporaryDirectory() as root:
        repo = RepositoryFixture(Path(root))
        repo.open_repository().apply(Change())
        for step in steps:
            apply_step(repo, candidates, step)
        files = sorted(repo.directory.glob("*/*.rpm"))
        newest = {file.name: f"{file.parent.name}/{file.name}\n" for file in files}
        Path(root, "pkglist").write_text("".join(newest.values()))
        options = "--general-compress-type=gz", "--outputdir", root, "--pkglist", Path(root, "pkglist")
        reference_tools.run_createrepo(repo.directory, *options)
        assert reference_tools.read_package_xml(repo.directory) == reference_tools.read_package_xml(
            Path(root)
        )
        assert [repo.directory / package.href for package in repo.open_repository().listed()] == files


def apply_step(repo, candidates, step):
    repository = repo.open_repository()
    files = sorted(repo.directory.glob("*/*.rpm"))
    match step:
        case "add", subdirectory, indexes:
            repo.copy_rpms(subdirectory, *(candidates[n] for n in sorted(indexes)))
            repository.apply(Change(add=[subdirectory]))
        case "remove", subdirectories:
            repository.apply(Change(remove=subdirectories))
            for subdirectory in subdirectories:
                shutil.rmtree(repo.directory / subdirectory, ignore_errors=True)
        case "remove one", n if files:
            repository.apply(Change(remove=[str(files[n % len(files)].relative_to(repo.directory))]))
            files[n % len(files)].unlink()
        case "delete by hand", n if files:
            files[n % len(files)].unlink()
            repository.apply(Change(full=True))
        case ("lose cache",):
            repo.delete_cache()
        case ("lose repodata",):
            shutil.rmtree(repo.repodata)
            repository.apply(Change())
        case ("other tool",):
            reference_tools.run_createrepo(repo.directory)
            repository.apply(Change())
