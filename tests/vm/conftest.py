import os
import subprocess
from pathlib import Path

import pytest

from rpmsmith_worker.builders.vm import Vm
from tests.support.daemon import CHROOT, RPMSMITH


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    """Created by the documented command, unless RPMSMITH_TEST_IMAGE names one that exists."""
    path = Path(os.environ.get("RPMSMITH_TEST_IMAGE") or tmp_path_factory.mktemp("image") / "debian")
    if not path.exists():
        subprocess.run([RPMSMITH, "image", path], check=True)
    return path


@pytest.fixture
def create_vm_daemon(create_daemon, image):
    daemons = []

    def create(config=None, **keys):
        pool = {"name": "vms", "driver": "qemu", "image": str(image), "chroots": [CHROOT], **keys}
        daemons.append(create_daemon(pools=[pool], **config or {}))
        return daemons[-1].start()

    yield create
    for daemon in daemons:
        daemon.stop()
        for directory in daemon.state.glob("builders/vm-*"):
            Vm(directory).destroy()
