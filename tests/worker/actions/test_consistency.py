"""`repo` and `sign` keep a project's repository installable, and `doctor` finds one that is not."""

import re
import shutil
from pathlib import Path

import pytest

from rpmsmith_backend.projects.action_types import Regenerate, Resign
from rpmsmith_cli.doctor import repositories
from rpmsmith_createrepo.repository import Change
from rpmsmith_worker.builders.health import CheckError
from rpmsmith_worker.results.disk_repository import DiskRepository
from tests.support.clients import install_packages, list_locations
from tests.support.daemon import CHROOT, DaemonHarness
from tests.support.results_trees import build_rpms, find_repo_file, take_snapshot, write_repodata
from tests.worker.actions.action_harness import FAILED, FORK, NEW, PROJECT

RPM = f"{NEW}/hello-2-1.noarch.rpm"


def run_check(harness):
    (check,) = repositories.list_checks(harness.installation)
    return check.run()


def test_repo_and_sign_name_the_command_that_keeps_the_repository_installable(harness, tmp_path):
    run_cli, chroot_dir = DaemonHarness(harness.directory).run_cli, harness.chroot_dir
    rpms, locations = sorted((chroot_dir / FAILED).glob("*.rpm")), list_locations(chroot_dir)
    assert f"rpmsmith sign -p {PROJECT} " in run_cli("repo", chroot_dir, "--add", FAILED, status=2).stderr
    shutil.copy(rpms[0], chroot_dir / NEW)
    assert f"rpmsmith sign -p {PROJECT} " in run_cli("repo", chroot_dir, status=2).stderr
    assert list_locations(chroot_dir) == locations
    run_cli("sign", "-p", PROJECT, *rpms)
    run_cli("repo", chroot_dir, "--add", FAILED)
    install_packages(find_repo_file(chroot_dir), tmp_path / "root", "failed")

    (chroot_dir / NEW / rpms[0].name).unlink()
    (chroot_dir / RPM).write_bytes(build_rpms("hello", "2")[Path(RPM).name])  # replaces a listed file
    assert f"{RPM} is not signed" in run_cli("repo", chroot_dir, status=2).stderr
    (link := tmp_path / "link.rpm").symlink_to(chroot_dir / RPM)
    before = take_snapshot(chroot_dir)
    assert f"key resign -p {PROJECT}" in run_cli("sign", "-p", PROJECT, link, status=2).stderr
    assert take_snapshot(chroot_dir) == before


def list_unsigned_rpm(harness):
    """List unsigned RPMs as `rpmsmith repo --add` of an earlier release did."""
    DiskRepository(harness.tree, PROJECT, CHROOT)._publish(Change(add=[FAILED]), devel=True)


def change_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def sign_with_another_key(harness):
    harness.tree.signer.sign_rpms(harness.tree.get_key(FORK), [harness.chroot_dir / RPM])


FAULTS = {
    "unsigned": (list_unsigned_rpm, r"devel: .*failed.* has no valid signature"),
    "signed again": (sign_with_another_key, "does not match its checksum"),
    "corrupt": (lambda harness: change_last_byte(harness.chroot_dir / RPM), "does not match its checksum"),
    "missing": (lambda harness: (harness.chroot_dir / RPM).unlink(), "does not exist"),
    "no key": (
        lambda harness: harness.chroot_dir.with_name("pubkey.gpg").unlink(),
        "repomd.xml has no valid",
    ),
    "another tool": (lambda harness: write_repodata(harness.chroot_dir, [RPM]), "repomd.xml has no valid"),
    "corrupt repodata": (
        lambda harness: [change_last_byte(path) for path in harness.chroot_dir.glob("repodata/*-other.*")],
        "other.xml.gz does not match",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_doctor_finds_a_disagreement_and_its_remedy_repairs_it(harness, fault):
    inject_fault, message = FAULTS[fault]
    assert run_check(harness) == "files, repodata and key agree in 3 repositories"
    inject_fault(harness)
    with pytest.raises(CheckError) as error:
        run_check(harness)
    assert re.search(message, error.value.problem)
    if "key resign" in error.value.remedy:
        harness.run(Resign(PROJECT, rotate=False))
    else:
        harness.run(Regenerate([PROJECT], None, devel=False, appstream=False))
    assert run_check(harness)
    assert harness.verify_repositories()
