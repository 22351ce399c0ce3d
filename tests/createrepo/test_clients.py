"""dnf and zypper, over HTTP, with signatures checked."""

import pytest

from rpmsmith_createrepo.repository import Change
from tests.createrepo import reference_tools


def publish_rpms(repo, key, subdirectory, rpms, **options):
    for href in repo.copy_rpms(subdirectory, *rpms):
        key.sign_rpm(repo.directory / href)
    repo.open_repository(sign=key.sign, **options).apply(Change(add=[subdirectory]))


def test_dnf_installs_the_newest_build_and_then_the_one_before(repo, rpmbuild, key, url, tmp_path):
    repo.open_repository(sign=key.sign).apply(Change())
    reference_tools.run_dnf(tmp_path / "empty", url, "makecache", key=key)
    publish_rpms(repo, key, "00000001-dup é+~^", rpmbuild("dup"))
    publish_rpms(repo, key, "00000002-dup", rpmbuild("dup", content="B"))
    reference_tools.run_dnf(tmp_path / "added", url, "install", "/usr/share/dup/content", key=key)
    assert (tmp_path / "added/usr/share/dup/content").read_text() == "B"
    repo.open_repository(sign=key.sign).apply(Change(remove=["00000002-dup"]))
    reference_tools.run_dnf(tmp_path / "removed", url, "install", "dup", key=key)
    assert (tmp_path / "removed/usr/share/dup/content").read_text() == "A"


def test_dnf_installs_after_everything_is_signed_with_a_new_key(
    repo, rpmbuild, key, create_key, url, tmp_path
):
    publish_rpms(repo, key, "a", rpmbuild("dup"))
    rotated = create_key()
    assert reference_tools.run_dnf(tmp_path / "before", url, "makecache", key=rotated, check=False).returncode
    rotated.sign_rpm(repo.directory / "a/dup-1-1.noarch.rpm")
    repo.open_repository(sign=rotated.sign).apply(Change(full=True))
    reference_tools.run_dnf(tmp_path / "after", url, "install", "dup", key=rotated)
    assert (tmp_path / "after/usr/share/dup/content").exists()


def test_dnf_orders_epochs(repo, rpmbuild, url, tmp_path):
    repo.copy_rpms("00000001", *rpmbuild("epochs", preamble="Epoch: 3", content="three"))
    repo.copy_rpms("00000002", *rpmbuild("epochs", preamble="Epoch: 0"))
    repo.copy_rpms("00000003", *rpmbuild("epochs"))
    repo.open_repository().apply(Change(full=True))
    assert [package.epoch for package in reference_tools.parse_packages(repo.directory)] == ["3", "0"]
    reference_tools.run_dnf(tmp_path / "system", url, "install", "epochs")
    assert (tmp_path / "system/usr/share/epochs/content").read_text() == "three"


@pytest.mark.parametrize("location_type", ["base url", "http", "file"])
def test_dnf_and_zypper_install_from_devel(repo, rpmbuild, key, url, tmp_path, location_type):
    publish_rpms(
        repo, key, "a é", rpmbuild("dup"), devel=True, baseurl=url if location_type == "base url" else None
    )
    root = repo.directory.as_uri() if location_type == "file" else url
    reference_tools.run_dnf(tmp_path / "system", f"{root}/devel", "install", "dup", key=key)
    assert (tmp_path / "system/usr/share/dup/content").exists()
    reference_tools.run_zypper(
        tmp_path / "suse", f"{root}/devel", "install", "--download-only", "dup", key=key
    )
    assert list((tmp_path / "suse/var/cache/zypp/packages").rglob("dup-1-1.noarch.rpm"))


def test_a_full_run_does_not_follow_the_links_in_devel(repo, sample_rpms):
    hrefs = repo.copy_rpms("a", sample_rpms[0])
    repo.open_repository(devel=True).apply(Change(full=True))
    repo.open_repository().apply(Change(full=True))
    assert [package.href for package in repo.open_repository().listed()] == hrefs


def test_zypper_accepts_the_metadata_and_the_package(repo, rpmbuild, sample_rpms, key, url, tmp_path):
    repo.copy_rpms("many", *sample_rpms)
    publish_rpms(repo, key, "00000001-dup", rpmbuild("dup"))
    publish_rpms(repo, key, "00000002-dup", rpmbuild("dup", content="B"))
    reference_tools.run_zypper(tmp_path / "system", url, "install", "--download-only", "dup", key=key)
    (downloaded,) = (tmp_path / "system/var/cache/zypp/packages").rglob("*.rpm")
    assert downloaded.read_bytes() == (repo.directory / "00000002-dup" / downloaded.name).read_bytes()
