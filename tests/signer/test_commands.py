"""`rpmsmith sign` and `rpmsmith key`, where a mistake could break a published repository."""

from tests.signer.reference_tools import generate_secret_key
from tests.support.clients import is_signed
from tests.support.daemon import CHROOT
from tests.support.results_trees import publish_builds, take_snapshot


def test_import_signs_an_unsigned_tree_and_later_commands_leave_it_unchanged(create_daemon, project):
    daemon = create_daemon(signing={"grace_period": 0}).start()
    chroot_dir = publish_builds(daemon.state / "results" / project / CHROOT, "00000001-hello")
    rpms = sorted(chroot_dir.glob("*/*.rpm"))
    daemon.run_cli("key", "import", "-p", project, "-", input=generate_secret_key().decode())
    assert is_signed(chroot_dir.parent / "pubkey.gpg", *rpms)
    before = take_snapshot(chroot_dir.parent)

    expired = generate_secret_key(expire="1y").decode()
    assert (
        "expired on 2020"
        in daemon.run_cli("key", "import", "-p", project, "-", input=expired, status=2).stderr
    )
    assert "another key" in daemon.run_cli("sign", "-p", f"{project}-typo", *rpms, status=2).stderr
    assert "Signed 2 of 2" in daemon.run_cli("sign", "-p", project, *rpms).stdout
    assert "never expires" in daemon.run_cli("key", "extend", "-p", project).stdout
    assert take_snapshot(chroot_dir.parent) == before
