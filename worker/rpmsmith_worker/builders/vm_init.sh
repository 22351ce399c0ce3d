#!/bin/bash
# PID 1 of a VM. It reads the SSH keys from QEMU, starts sshd, and prints the ready marker on the console.

set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
fw_cfg=/sys/firmware/qemu_fw_cfg/by_name/opt/rpmsmith

modprobe -a qemu_fw_cfg virtio_net
mkdir -p /dev/shm /run/sshd
mount -t tmpfs -o nosuid,nodev tmpfs /dev/shm
[[ -e /dev/fd ]] || ln -s /proc/self/fd /dev/fd
hostname builder
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2

install -m 600 $fw_cfg/host_key/raw /run/host_key
install -m 644 $fw_cfg/authorized_keys/raw /run/authorized_keys
cat >/run/sshd_config <<END
HostKey /run/host_key
AuthorizedKeysFile /run/authorized_keys
AuthenticationMethods publickey
DisableForwarding yes
PermitUserRC no
SetEnv PATH=/usr/bin:/bin:/usr/sbin:/sbin
UsePAM no
END
/usr/sbin/sshd -f /run/sshd_config

echo "rpmsmith: ready"
while true; do sleep 1d & wait; done
