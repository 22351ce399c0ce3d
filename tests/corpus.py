"""Sign and index a copy of each RPM below a directory, and verify it with rpmkeys, createrepo_c and dnf."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import createrepo_c

from tests.support.clients import is_signed, run_dnf
from tests.support.daemon import DaemonHarness


def verify_rpm(daemon, original, repo):
    """Verify `original` in its own repository `repo`, since files of the corpus may share a NEVRA."""
    (repo / "00000001-sample").mkdir(parents=True)
    rpm = Path(shutil.copyfile(original, repo / "00000001-sample" / original.name))
    daemon.run_cli("sign", "-p", "corpus/samples", rpm)
    assert is_signed(repo.parent / "pubkey.gpg", rpm), "rpmkeys does not accept the signature"
    daemon.run_cli("repo", repo, "--add", rpm.parent.name)

    (actual,) = createrepo_c.RepositoryReader.from_path(str(repo)).iter_packages()
    (reference_directory := repo.parent / f".{repo.name}").mkdir()
    subprocess.run(
        [Path(sys.executable).with_name("createrepo_c"), "-q", "-o", reference_directory, repo], check=True
    )
    (expected,) = createrepo_c.RepositoryReader.from_path(str(reference_directory)).iter_packages()
    assert createrepo_c.xml_dump(actual) == createrepo_c.xml_dump(expected), "the XML is not createrepo_c's"

    key = (repo.parent / "pubkey.gpg").as_uri()
    (reference_directory / "test.repo").write_text(
        f"[test]\nname=test\nbaseurl={repo.as_uri()}\ngpgkey={key}\nrepo_gpgcheck=1\n"
    )
    assert (
        f"{actual.name}-"
        in run_dnf(reference_directory / "test.repo", reference_directory / "root", "repoquery").stdout
    ), "dnf does not list it"


def main():
    originals, failure_count = sorted(Path(sys.argv[1]).rglob("*.rpm")), 0
    with tempfile.TemporaryDirectory() as directory:
        daemon = DaemonHarness(directory)
        project = daemon.state / "results/corpus/samples"
        project.mkdir(parents=True)
        daemon.run_cli("sign", "-p", "corpus/samples", directory, status=2)  # makes the key
        (project / "pubkey.gpg").write_text(daemon.run_cli("key", "export", "-p", "corpus/samples").stdout)
        for index, original in enumerate(originals):
            try:
                verify_rpm(daemon, original, project / f"sample-{index}-noarch")
            except AssertionError as error:
                print(f"{original}: {error}")
                failure_count += 1
    print(f"corpus: {len(originals) - failure_count} passed, {failure_count} failed")
    sys.exit(failure_count > 0 or not originals)


if __name__ == "__main__":
    main()
