"""Uses every name that docs/repodata.md documents, with each parameter passed by keyword."""

from dataclasses import asdict

import pytest

from rpmsmith_createrepo.errors import BadPackage, RepoError
from rpmsmith_createrepo.package import describe
from rpmsmith_createrepo.repository import Change, Repository
from tests.createrepo.conftest import create_fake_signature


def test_documented_names(repo, sample_rpms):
    repository = Repository(
        directory=repo.directory,
        cache_dir=repo.cache,
        devel=True,
        baseurl="http://repository.invalid/",
        sign=create_fake_signature,
        marked_only=False,
        describe_all=lambda jobs: [describe(*job) for job in jobs],
        appstream_origin=None,
        grace=0,
    )
    (added,), (described,), _ = map(repo.copy_rpms, "abc", sample_rpms, strict=False)
    package = describe(path=repo.directory / described, href=described)
    change = Change(add=["a"], remove=["c"], packages=[package], full=True, resign=True, prepare=lambda: None)
    repository.apply(change=change)
    entries = list(repository.listed())
    assert [entry.href for entry in entries] == [added, described]
    fields = ["href", "name", "epoch", "version", "release", "arch", "build_time", "source_rpm", "shadowed"]
    assert list(asdict(entries[0])) == fields

    (repo.directory / "a/invalid.rpm").touch()
    with pytest.raises(RepoError) as error:
        repository.apply(Change(add=["a"]))
    assert (error.type, error.value.errno) == (BadPackage, None)
    repository.forget()
    assert not list(repo.cache.glob("*/*"))
