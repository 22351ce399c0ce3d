"""`rpmsmith repo` on a directory outside the results tree."""

from tests.createrepo import reference_tools


def test_warns_of_a_missing_directory_and_a_removed_signature(daemon, repo, sample_rpms):
    hrefs = repo.copy_rpms("a", sample_rpms[0])
    reference_tools.run_createrepo(repo.directory)
    (repo.repodata / "repomd.xml.asc").write_text("made by hand")
    hrefs += repo.copy_rpms("b", sample_rpms[1])
    missing_warning, signature_warning = daemon.run_cli(
        "repo", repo.directory, "--add", "b", "--add", "typo"
    ).stderr.splitlines()
    assert "there is no 'typo'" in missing_warning
    assert "is removed: sign the new repomd.xml" in signature_warning
    assert repo.list_hrefs() == hrefs
