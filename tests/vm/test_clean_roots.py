"""Clean roots in real virtual machines."""

import pytest

from tests.support.chroots import TEST_CHROOT, configure_chroot
from tests.support.clients import read_log
from tests.support.specs import render_spec

pytestmark = pytest.mark.timeout(1800)  # the first test creates the image, and there may be no KVM


def test_a_vm_builds_in_shared_and_private_layers(create_vm_daemon):
    daemon = create_vm_daemon({"chroots": [configure_chroot()]}, chroots=["*"])
    check = (
        "uname -r | grep cloud; grep testdistro /etc/os-release; touch /usr/leak && exit 1; make --version"
    )
    library = daemon.submit(
        render_spec("library", tags="BuildRequires: make", build=check, extra="%post\ntouch /etc/effect")
    )
    assert "Creating a disk image" in read_log(daemon.assert_published_once(library))
    spec = render_spec(tags="BuildRequires: library, make", build=f"{check}; test -e /etc/effect")
    task = daemon.assert_published_once(daemon.submit(spec, chroots=[TEST_CHROOT]))
    assert "Creating a disk image" not in read_log(task) and "library-1-1" in read_log(task, "root.log")
