"""A fresh VM on this host for each task, with a few booted ahead."""

import os
import secrets
import shlex
import time
from functools import cached_property

from sqlalchemy import select

from rpmsmith_backend.config.pools import QemuPoolConfig
from rpmsmith_backend.states import Code
from rpmsmith_backend.store.tables import Lease
from rpmsmith_buildroot.layers import Layer, ensure_image
from rpmsmith_buildroot.session import Session
from rpmsmith_worker.builders.base import BuilderRequirements, Host
from rpmsmith_worker.builders.health import (
    CHECK_TIMEOUT,
    CheckWarning,
    require_programs,
    suggest_remedy,
)
from rpmsmith_worker.builders.local import LocalPool
from rpmsmith_worker.builders.vm import NO_LEASE, Vm, get_image_version, has_kvm
from rpmsmith_worker.claims.cancellation import CancellationToken
from rpmsmith_worker.errors import BuilderLost, TaskEnded
from rpmsmith_worker.remote.ssh import SshConnection

WORK_DIRECTORY = "/build"
BOOT_RETRY_DELAY = 30
OCCUPIED_STATUS = 3
IMAGE_REMEDY = "rebuild the image with `rpmsmith image`"
# $1 is a directory below the work directory, and $2 the mount point.
MOUNT_INPUT_SCRIPT = f"""
target=$(realpath -m "$2")
[[ $target/ =~ ^/(build|dev|proc|run|sys)/ || -k $target || $(ls -A "$target" 2>&-) ]] &&
    exit {OCCUPIED_STATUS}
runuser -u builder -- mkdir -p "{WORK_DIRECTORY}/$1" && mkdir -p "$target" &&
    mount --bind "{WORK_DIRECTORY}/$1" "$target"
"""
# $1 is the disk's LUN, and $2 the mount point.
MOUNT_LAYER_SCRIPT = """
mountpoint -q "$2" && exit
modprobe -a overlay sd_mod virtio_scsi && mkdir -p "$2" || exit
for _ in {1..100}; do
    block=(/sys/bus/scsi/devices/*:0:0:"$1"/block/*)
    [[ -b /dev/${block##*/} ]] && exec mount -t ext4 -o ro,nosuid,nodev "/dev/${block##*/}" "$2"
    echo "0 0 $1" | tee /sys/class/scsi_host/host*/scan >/dev/null
    sleep 0.05
done
echo "the disk with LUN $1 did not appear"
exit 1
"""


class QemuPool(LocalPool):
    config: QemuPoolConfig
    _next_boot_at = 0.0

    def acquire(
        self, lease: Lease, requirements: BuilderRequirements, cancellation: CancellationToken
    ) -> Host:
        if requirements.network and not self.config.allow_network:
            message = f"Pool {self.config.name} gives builds no network; the operator can set allow_network"
            raise TaskEnded(Code.UNSUPPORTED, message)
        has_network = requirements.network or self._always_has_network
        spares = self._list_spares() if has_network == self._always_has_network else []
        spares.sort(key=lambda spare: (not spare.is_warm, not spare.is_ready))
        vm = next((spare for spare in spares if spare.is_running and spare.try_assign(lease.id)), None)
        if not vm:
            vm = Vm(self.installation.builders / f"vm-{lease.id}")
            vm.directory.mkdir()
            vm.try_assign(lease.id)
            vm.boot(self.config, has_network)
        label_suffix = ", booted ahead" * vm.is_ready
        self._wait_for_boot(vm, cancellation)
        if requirements.mounts:
            with vm.connect("root", cancellation, self.idle_timeout) as root:
                for mount_point, source in requirements.mounts.items():
                    _mount_input(root, source, mount_point)
        return Host(f"VM, pool={self.config.name}, lease={lease.id}{label_suffix}", "localhost")

    def connect(self, lease: Lease, cancellation: CancellationToken) -> SshConnection:
        for vm in self._list_leased_vms(lease):
            connection = vm.connect("builder", cancellation, self.idle_timeout)
            connection.directory = WORK_DIRECTORY
            return connection
        raise BuilderLost(f"lease {lease.id} has no VM")

    def mount_layers(
        self, lease: Lease, session: Session, layers: list[Layer], cancellation: CancellationToken
    ) -> list[str]:
        """Each layer is a read-only disk, whose image all VMs share."""
        if not (vm := next(iter(self._list_leased_vms(lease)), None)):
            raise BuilderLost(f"lease {lease.id} has no VM")
        with vm.connect("root", cancellation, self.idle_timeout) as root:
            builder_uid, paths = int(root.run("id -u builder")), []
            for layer in layers:
                lun = vm.attach_disk(ensure_image(session, layer, builder_uid), self.idle_timeout)
                paths.append(f"/run/layers/{lun}")
                root.run(shlex.join(["bash", "-c", MOUNT_LAYER_SCRIPT, "mount", str(lun), paths[-1]]))
        return paths

    def release(self, lease: Lease) -> None:
        for vm in self._list_leased_vms(lease):
            vm.destroy()

    def run_maintenance(self) -> None:
        self._destroy_orphans()
        for vm in self._list_vms(f"vm-{self.config.name}@*"):
            is_outdated = not vm.directory.name.startswith(self._spare_prefix)
            if (is_outdated or not vm.is_running) and vm.try_assign(NO_LEASE):
                boot_output = "" if is_outdated or vm.is_ready else vm.output_tail
                vm.destroy()
                if boot_output:
                    self._next_boot_at = time.monotonic() + BOOT_RETRY_DELAY
                    raise BuilderLost(f"a VM of pool {self.config.name} exited while booting. {boot_output}")
        spares, spare_count = self._list_spares(), 0 if self.is_retired else self.config.booted_ahead
        while len(spares) > spare_count:
            if (surplus := spares.pop()).try_assign(NO_LEASE):
                surplus.destroy()
        if time.monotonic() > self._next_boot_at:
            for _ in range(spare_count - len(spares)):
                vm = Vm(self.installation.builders / f"{self._spare_prefix}{secrets.token_hex(4)}")
                vm.directory.mkdir()
                vm.boot(self.config, self._always_has_network, self._parent_pipe)
        for vm in spares:
            if vm.is_ready and not vm.is_warm:
                vm.warm_up(self.idle_timeout)

    def check_health(self, target: str) -> str:
        require_programs("qemu-system-x86_64")
        with suggest_remedy(IMAGE_REMEDY):
            build_tool = self.probe_builder(self.config.boot_timeout + CHECK_TIMEOUT, IMAGE_REMEDY)
        detail = f"booted a VM, which has {build_tool}"
        if not has_kvm():
            remedy = "turn virtualization on, and add this user to the group kvm"
            raise CheckWarning(f"{detail}; without KVM it is emulated, and many times slower", remedy)
        return detail

    @property
    def _always_has_network(self) -> bool:
        return self.config.recipe != "rpmbuild"  # mock itself isolates the build from the network

    @property
    def _spare_prefix(self) -> str:
        return f"vm-{self.config.name}@{get_image_version(self.config)}-"

    @cached_property
    def _parent_pipe(self) -> int:
        """The read end of a pipe whose write end stays open until this process exits."""
        return os.pipe()[0]

    def _list_vms(self, pattern: str = "vm-*") -> list[Vm]:
        return [Vm(directory) for directory in self.installation.builders.glob(pattern)]

    def _list_leased_vms(self, lease: Lease) -> list[Vm]:
        return [
            vm for vm in self._list_vms() if vm.lease_id == lease.id or vm.directory.name == f"vm-{lease.id}"
        ]

    def _list_spares(self) -> list[Vm]:
        return [vm for vm in self._list_vms(f"{self._spare_prefix}*") if not vm.lease_id]

    def _destroy_orphans(self) -> None:
        # Listed before the query, so that a VM that is assigned meanwhile is not taken for an orphan.
        if lease_ids := {vm: lease_id for vm in self._list_vms() if (lease_id := vm.lease_id)}:
            stored_lease_ids = self.database.read_with_retry(
                lambda session: set(session.scalars(select(Lease.id)))
            )
            for vm, lease_id in lease_ids.items():
                if lease_id not in stored_lease_ids:
                    vm.destroy()

    def _wait_for_boot(self, vm: Vm, cancellation: CancellationToken) -> None:
        timeout = self.config.boot_timeout
        deadline = time.monotonic() + timeout
        while not vm.is_ready:
            if not vm.is_running:
                raise BuilderLost(f"the VM exited while booting. {vm.output_tail}")
            if time.monotonic() > deadline:
                raise BuilderLost(f"the VM did not boot within boot_timeout={timeout:g} s. {vm.output_tail}")
            cancellation.sleep(0.05)


def _mount_input(root: SshConnection, source: str, mount_point: str) -> None:
    status, output = root.run_unchecked(
        shlex.join(["bash", "-c", MOUNT_INPUT_SCRIPT, "mount", source, mount_point])
    )
    if status == OCCUPIED_STATUS:
        raise TaskEnded(
            Code.UNSUPPORTED, f"An input cannot appear at {mount_point}, which the VM itself uses"
        )
    if status:
        raise TaskEnded(Code.UNSUPPORTED, f"An input cannot appear at {mount_point}: {output.strip()}")
