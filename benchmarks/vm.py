"""How long a task waits for a VM that was booted ahead. RPMSMITH_TEST_IMAGE names an image to reuse."""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks import report
from rpmsmith_worker.builders.vm import Vm, has_kvm
from tests.support.daemon import CHROOT, RPMSMITH, DaemonHarness
from tests.support.polling import wait_until
from tests.support.specs import render_spec

ROUND_COUNT = 5


def measure_allocation(daemon: DaemonHarness) -> float:
    """Return the allocate stage's seconds: leasing the VM, logging in, checking it and sending the inputs."""
    builders_directory = daemon.state / "builders"
    wait_until(
        lambda: any(vm.is_warm and not vm.lease_id for vm in map(Vm, builders_directory.glob("vm-*"))), 300
    )
    task = daemon.build(render_spec())
    assert task["state"] == "succeeded", task["reason"]
    return float(task["stages"]["allocate"])


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        image = Path(os.environ.get("RPMSMITH_TEST_IMAGE") or Path(temporary_directory, "image")).absolute()
        if not image.exists():
            subprocess.run([RPMSMITH, "image", image], check=True, stdout=subprocess.DEVNULL)
        pool = {"name": "vms", "driver": "qemu", "image": str(image), "chroots": [CHROOT]}
        with DaemonHarness(Path(temporary_directory, "daemon"), pools=[pool]) as daemon:
            daemon.start()
            median = statistics.median(measure_allocation(daemon) for _ in range(ROUND_COUNT))
    report.print_upper_bound(
        f"Allocate a VM booted ahead ({'KVM' if has_kvm() else 'emulated'})", median, 1, "s"
    )


if __name__ == "__main__":
    main()
