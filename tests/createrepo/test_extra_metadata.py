"""`modules.yaml` and `updateinfo.xml` in the repository's directory."""

import gzip

import pytest

from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.repository import Change
from tests.createrepo import reference_tools

MODULE = """\
document: modulemd
version: 2
data:
  name: {name}
  stream: "1"
  version: 1
  context: abcdef01
  arch: noarch
  summary: A test module
  description: A test module.
  license:
    module: [MIT]
"""
UPDATEINFO = """\
<updates><update type="security"><id>TEST-1</id><title>A fix</title><pkglist><collection>
<package name="dup" epoch="0" version="1" release="1" arch="noarch"/>
</collection></pkglist></update></updates>
"""


def test_dnf_reads_modules_and_advisories_after_later_updates(repo, rpmbuild, sample_rpms, url, tmp_path):
    repo.copy_rpms("a", *rpmbuild("dup"))
    (repo.directory / "modules.yaml").write_text(f"---\n{MODULE.format(name='first')}...\n")
    (repo.directory / "second.modulemd.yaml").write_text(MODULE.format(name="second"))
    (repo.directory / "updateinfo.xml.gz").write_bytes(gzip.compress(UPDATEINFO.encode()))
    repo.open_repository().apply(Change(full=True))
    repo.copy_rpms("b", sample_rpms[0])
    repo.open_repository().apply(Change(add=["b"]))
    modules = reference_tools.run_dnf(tmp_path / "modules", url, "module", "list").stdout
    assert b"first" in modules and b"second" in modules
    reference_tools.run_dnf(tmp_path / "advisory", url, "install", "--advisory=TEST-1", "dup")

    for name in ("modules.yaml", "second.modulemd.yaml", "updateinfo.xml.gz"):
        (repo.directory / name).unlink()
    repo.open_repository().apply(Change())
    assert not {"modules", "updateinfo"} & reference_tools.verify_records(repo.directory).keys()


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("modules.yaml", MODULE.format(name="a"), "a: ["),
        ("modules.yaml", MODULE.format(name="a"), "text"),
        ("updateinfo.xml", UPDATEINFO, "<updates>"),
    ],
    ids=["not YAML", "not a module", "not XML"],
)
def test_a_malformed_file_keeps_the_previous_record(repo, sample_rpms, name, valid, invalid):
    hrefs, kind = repo.copy_rpms("a", sample_rpms[0]), name.partition(".")[0]
    (repo.directory / name).write_text(valid)
    repo.open_repository().apply(Change(full=True))
    (repo.directory / name).write_text(invalid)
    hrefs += repo.copy_rpms("b", sample_rpms[1])
    repo.open_repository().apply(Change(add=["b"]))
    with pytest.raises(RepoError, match=name):
        repo.open_repository().apply(Change(full=True))
    assert repo.list_hrefs() == hrefs
    assert (
        gzip.decompress(reference_tools.verify_records(repo.directory)[kind].read_bytes()) == valid.encode()
    )
