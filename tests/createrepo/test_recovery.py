"""Repodata that another tool wrote, and caches and files that are lost or corrupt."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from rpmsmith_createrepo.repository import MARKER, Change
from tests.createrepo import reference_tools
from tests.createrepo.conftest import create_fake_signature


def fail_on_read(jobs):
    pytest.fail(f"read {jobs}")


@pytest.mark.parametrize(
    "options",
    [
        ["--general-compress-type=gz", "--database"],
        ["--general-compress-type=zstd", "--filelists-ext"],
        ["--general-compress-type=xz", "--simple-md-filenames", "--no-pretty"],
        ["--general-compress-type=bz2", "--checksum=sha512"],
    ],
)
def test_takes_over_without_reading_an_rpm(repo, sample_rpms, options):
    first, *rest = repo.copy_rpms("a", *sample_rpms[:8])
    reference_tools.run_createrepo(repo.directory, *options)
    repository = repo.open_repository(describe_all=fail_on_read, grace=0)
    repository.apply(Change(remove=[first]))
    assert repo.list_hrefs() == rest
    files = reference_tools.verify_records(repo.directory)
    assert list(files) == ["primary", "filelists", "other"]
    assert set(repo.repodata.iterdir()) == {*files.values(), repo.repodata / "repomd.xml"}
    repository.apply(Change(full=True, remove=[first]))


def test_forgetting_a_repository_that_has_no_cache_does_nothing(repo):
    repo.open_repository().forget()
    assert not repo.cache.exists()


def test_zchunk_records_are_dropped(repo, sample_rpms):
    repo.copy_rpms("a", sample_rpms[0])
    reference_tools.run_program("/usr/bin/createrepo_c", "--zck", repo.directory)
    assert "primary_zck" in reference_tools.verify_records(repo.directory)
    repo.open_repository(describe_all=fail_on_read).apply(Change())
    assert list(reference_tools.verify_records(repo.directory)) == ["primary", "filelists", "other"]


def test_file_replaced_before_a_takeover_is_detected(repo, sample_rpms):
    (href,) = repo.copy_rpms("a", sample_rpms[0])
    shutil.copy(sample_rpms[0], repo.directory / href)
    reference_tools.run_createrepo(repo.directory)
    with (repo.directory / href).open("r+b") as file:  # the same size, and most often the same second
        file.seek(2000)
        file.write(b"signature")
    repo.open_repository().apply(Change(full=True))
    reference_tools.assert_checksums_match_the_files(repo.directory)


@pytest.mark.parametrize("options", [[], ["--update"]])
def test_detects_that_another_tool_rewrote_a_signed_repository(repo, sample_rpms, options):
    repository = repo.open_repository(sign=create_fake_signature)
    hrefs = repo.copy_rpms("a", *sample_rpms[:4])
    repository.apply(Change(add=["a"]))
    hrefs += repo.copy_rpms("b", sample_rpms[4])
    reference_tools.run_createrepo(repo.directory, *options)
    hrefs += repo.copy_rpms("c", sample_rpms[5])
    repository.apply(Change(add=["c"]))
    assert repo.list_hrefs() == hrefs
    signature = create_fake_signature((repo.repodata / "repomd.xml").read_bytes())
    assert (repo.repodata / "repomd.xml.asc").read_bytes() == signature


def test_shadowed_package_survives_an_update_by_createrepo_c(repo, rpmbuild):
    old, _ = (repo.copy_rpms(subdirectory, *rpmbuild("dup")) for subdirectory in ("00000001", "00000002"))
    repo.open_repository().apply(Change(full=True))
    reference_tools.run_createrepo(
        repo.directory, "--update", "--recycle-pkglist", "--general-compress-type=xz"
    )
    repo.open_repository().apply(Change(remove=["00000002"]))
    assert repo.list_hrefs() == old


@pytest.mark.parametrize("symlinks", [True, False])
def test_copy_of_a_signed_repository_can_be_updated(repo, sample_rpms, symlinks):
    hrefs = repo.copy_rpms("a", sample_rpms[0])
    repo.open_repository(sign=create_fake_signature).apply(Change(add=["a"]))
    moved = repo.directory.rename(repo.results_directory / "moved")
    shutil.copytree(moved, repo.directory, symlinks=symlinks)
    hrefs += repo.copy_rpms("b", sample_rpms[1])
    repo.open_repository(sign=create_fake_signature).apply(Change(add=["b"]))
    assert repo.list_hrefs() == hrefs
    assert reference_tools.list_hrefs(moved) == hrefs[:1]


def overwrite_bytes(path, start, length=4096):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(b"\xaa" * length)


def find_cache_file(repo):
    (file,) = repo.cache.glob("*/*.public")
    return file


def corrupt_chunk_offset(repo):
    content = find_cache_file(repo).read_bytes()
    position = content.index(b",[[", content.index(b"<location")) + 3
    find_cache_file(repo).write_bytes(content[:position] + b"9" + content[position + 1 :])


def edit_cache(repo, statement):
    with closing(sqlite3.connect(find_cache_file(repo), isolation_level=None)) as cache:
        cache.execute(statement)


def replace_in_repomd(repo, old, new):
    repomd = repo.repodata / "repomd.xml"
    repomd.write_text(repomd.read_text().replace(old, new, 1))


FAULTS = {
    "cache lost": lambda repo: repo.delete_cache(),
    "cache emptied": lambda repo: find_cache_file(repo).write_bytes(b""),
    "cache truncated": lambda repo: find_cache_file(repo).write_bytes(
        find_cache_file(repo).read_bytes()[:9000]
    ),
    "cache header": lambda repo: overwrite_bytes(find_cache_file(repo), 0),
    "cache tables": lambda repo: overwrite_bytes(find_cache_file(repo), 8192, 16384),
    "cache layout": corrupt_chunk_offset,
    "cache rows": lambda repo: edit_cache(repo, "DELETE FROM packages"),
    "cache positions": lambda repo: edit_cache(repo, "UPDATE packages SET position = 7"),
    "cache chunk": lambda repo: edit_cache(repo, "UPDATE packages SET chunk = NULL WHERE chunk = 1"),
    "repodata lost": lambda repo: shutil.rmtree(repo.repodata),
    "repomd corrupt": lambda repo: overwrite_bytes(repo.repodata / "repomd.xml", 100, 10),
    "repomd's encoding": lambda repo: replace_in_repomd(repo, "UTF-8", "UTG-8"),
    "repomd's location": lambda repo: replace_in_repomd(repo, "href", "hreg"),
    "primary lost": lambda repo: reference_tools.verify_records(repo.directory)["primary"].unlink(),
    "filelists corrupt": lambda repo: overwrite_bytes(
        reference_tools.verify_records(repo.directory)["filelists"], 300, 10
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_add_keeps_earlier_packages_after_a_fault(repo, sample_rpms, fault):
    hrefs = repo.copy_rpms("a", *sample_rpms[:13])  # the last chunk is not full, so the addition repacks it
    repo.open_repository().apply(Change(add=["a"]))
    FAULTS[fault](repo)
    prepared = []
    repo.open_repository().apply(
        Change(add=["b"], prepare=lambda: prepared.append(repo.copy_rpms("b", sample_rpms[13])))
    )
    assert [repo.list_hrefs()[-1:]] == prepared
    assert repo.list_hrefs()[:-1] == hrefs
    repo.open_repository(describe_all=fail_on_read).apply(Change(remove=["b"]))
    assert repo.list_hrefs() == hrefs


def test_cache_lost_in_the_middle_of_a_change(repo, sample_rpms):
    hrefs = repo.copy_rpms("a", sample_rpms[0])
    repo.open_repository().apply(Change(add=["a"]))
    hrefs += repo.copy_rpms("b", sample_rpms[1])
    repo.open_repository().apply(Change(add=["b"], prepare=repo.delete_cache))
    assert repo.list_hrefs() == hrefs


def test_rewrite_by_another_tool_in_the_middle_of_a_change_is_kept(repo, sample_rpms):
    repo.open_repository().apply(Change())
    foreign_hrefs = repo.copy_rpms("a", sample_rpms[0])

    def rewrite_repodata():
        reference_tools.run_createrepo(repo.directory)
        repo.copy_rpms("b", sample_rpms[1])

    repo.open_repository().apply(Change(add=["b"], prepare=rewrite_repodata))
    assert repo.list_hrefs() == [*foreign_hrefs, f"b/{sample_rpms[1].name}"]


def test_recreated_repository_inherits_nothing(repo, sample_rpms):
    repo.copy_rpms("a", sample_rpms[0])
    repo.open_repository().apply(Change(add=["a"]))
    shutil.rmtree(repo.directory)
    hrefs = repo.copy_rpms("b", sample_rpms[1])
    repo.open_repository().apply(Change(add=["b"]))
    assert repo.list_hrefs() == hrefs


def test_forget_leaves_no_file_in_the_cache(repo):
    repo.open_repository().apply(Change())
    repo.open_repository(devel=True).apply(Change())
    shutil.rmtree(repo.directory)
    repo.open_repository().forget()
    assert not [path for path in repo.cache.rglob("*") if path.is_file()]
    assert not repo.directory.exists()


def test_project_lists_only_top_level_rpms_of_marked_directories(repo, sample_rpms):
    repository = repo.open_repository(marked_only=True)
    published = repo.copy_rpms("00000001-a", sample_rpms[0], marked=True)
    repo.copy_rpms("00000001-a/nested", sample_rpms[1])
    repo.copy_rpms("00000002-failed", sample_rpms[2])
    repo.copy_rpms("00000003-deleted", sample_rpms[3], marked=True)
    repository.apply(Change(add=["00000001-a"], remove=["00000003-deleted"]))
    assert repo.list_hrefs() == published
    repository.apply(Change(full=True))
    assert repo.list_hrefs() == published
    shutil.rmtree(repo.repodata)
    repo.delete_cache()
    repository.apply(Change())
    assert repo.list_hrefs() == published


@pytest.mark.parametrize("first", ["full run", "devel", "plain update"])
def test_takeover_of_a_copr_tree_marks_what_public_and_devel_list(repo, sample_rpms, first):
    public = repo.copy_rpms("00000001-a", sample_rpms[0])
    reference_tools.run_createrepo(repo.directory, "--general-compress-type=gz")
    devel_hrefs = repo.copy_rpms("00000002-b", sample_rpms[1])
    (repo.directory / "devel").mkdir()
    reference_tools.run_createrepo(
        repo.directory, "--outputdir", repo.directory / "devel", "--baseurl", "http://x.invalid"
    )
    repo.copy_rpms("00000003-failed", sample_rpms[2])
    if first != "full run":
        repo.open_repository(devel=first == "devel", marked_only=first == "devel").apply(Change())
        assert repo.list_hrefs() == public
    repo.open_repository(marked_only=True).apply(Change(full=True))
    assert repo.list_hrefs() == public + devel_hrefs
    assert not (repo.directory / "00000003-failed" / MARKER).exists()


@pytest.mark.parametrize("lost", [["cache"], ["repodata"], ["cache", "repodata"]])
def test_devel_build_is_published_only_by_a_full_run(repo, sample_rpms, lost):
    public, devel = (repo.open_repository(marked_only=True, devel=devel) for devel in (False, True))
    public_hrefs = repo.copy_rpms("00000001-a", sample_rpms[0], marked=True)
    public.apply(Change(add=["00000001-a"]))
    devel_hrefs = repo.copy_rpms("00000002-b", sample_rpms[1], marked=True)
    devel.apply(Change(add=["00000002-b"]))
    assert reference_tools.list_hrefs(repo.directory / "devel") == devel_hrefs
    for name in lost:
        shutil.rmtree(getattr(repo, name))
    public.apply(Change())
    assert repo.list_hrefs() == public_hrefs
    public.apply(Change(full=True))
    assert repo.list_hrefs() == public_hrefs + devel_hrefs
    shutil.rmtree(repo.repodata)
    public.apply(Change())
    assert repo.list_hrefs() == public_hrefs + devel_hrefs


def test_devel_follows_its_base_url(repo, sample_rpms):
    (href,) = repo.copy_rpms("a", sample_rpms[0])
    for baseurl in "http://one.invalid/a&b", None, "http://two.invalid/":
        repo.open_repository(devel=True, baseurl=baseurl).apply(Change())
        (package,) = reference_tools.parse_packages(repo.directory / "devel")
        assert (package.location_base, package.location_href) == (baseurl, href)
