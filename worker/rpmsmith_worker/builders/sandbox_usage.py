"""Measuring the memory and the disk space that a sandbox uses, from outside and without privileges."""

import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from rpmsmith_osutil.subprocesses import CommandError, run_command
from rpmsmith_worker.builders.bubblewrap import find_program, get_launcher, get_substitute_uid

COMMAND_TIMEOUT = 600
EXEC_DELAY = 0.1
READ_ALL_OPTIONS = "--unshare-user --uid 0 --cap-add CAP_DAC_READ_SEARCH --dev-bind / /"  # of bwrap
BLOCK_SIZE = 512  # the unit of st_blocks
NS_GET_USERNS = 0xB701  # an ioctl of <linux/nsfs.h>
IPC_TABLES = ("/proc/sysvipc/shm", "/proc/sysvipc/msg", "/proc/sysvipc/sem")
IPC_UNITS = {"rss": 1, "swap": 1, "cbytes": 1, "qnum": 64, "nsems": 64}  # bytes for each unit of a column
MAPPING = re.compile(rb"^[0-9a-f]+-\S+ \S+ \S+ (\w+):(\w+) (\d+) *(.*)\n(?:[A-Z].*\n)*?Pss: +(\d+)", re.M)
UNLINKED_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ (\w+) (\w+):(\w+) (\d+) +(/.*) \(deleted\)$", re.M)

type FileId = tuple[int, int]  # the device and the inode


def measure_host_memory() -> int:
    """Return the bytes of memory and swap that the whole host uses, which bound the usage of any sandbox."""
    text = _read_file("/proc/meminfo")
    return _sum_fields(text, b"MemTotal|SwapTotal") - _sum_fields(text, b"MemAvailable|SwapFree")


def exceeds_memory_limit(init_pid: int, limit: int) -> bool:
    """Whether the sandbox has more than `limit` bytes in its processes, memfds, tmpfs and System V IPC."""
    processes = _list_processes(init_pid)
    if not _exceeds_limit(processes, limit):
        return False
    # Between vfork and exec, a child has its parent's address space, which therefore counts twice.
    time.sleep(EXEC_DELAY)
    return _exceeds_limit(processes, limit)


def _exceeds_limit(processes: list[str], limit: int) -> bool:
    memfds = _find_unlinked_files(processes, prefix="/memfd:")
    tmpfs_sizes = _measure_tmpfs_mounts(processes)
    size = sum(memfds.values()) + sum(tmpfs_sizes.values()) + _measure_ipc_objects(processes)
    statuses = b"".join(_read_file(f"{process}/status") for process in processes)
    size += _sum_fields(statuses, b"VmPTE")
    # These fields are quick to read, but count a shared page once for each process.
    if size + _sum_fields(statuses, b"RssAnon|RssShmem|VmSwap") <= limit:
        return False
    for process in processes:
        if not (rollup := _read_file(f"{process}/smaps_rollup")):
            size += _sum_fields(_read_file(f"{process}/status"), b"RssAnon|RssShmem|VmSwap")
            continue
        size += _sum_fields(rollup, b"Pss_Anon|SwapPss")
        if shared_size := _sum_fields(rollup, b"Pss_Shmem"):
            for major, minor, inode, name, kibibytes in MAPPING.findall(_read_file(f"{process}/smaps")):
                device = os.makedev(int(major, 16), int(minor, 16))
                if (device, int(inode)) in memfds or device in tmpfs_sizes or name.startswith(b"/SYSV"):
                    shared_size -= int(kibibytes) * 1024  # already counted as part of its object
            size += max(0, shared_size)
    return size > limit


def measure_disk_usage(directory: Path, init_pid: int | None) -> tuple[int, int]:
    """Return the bytes and the inodes below `directory`, with the deleted files that the sandbox has open."""
    device = directory.parent.stat().st_dev
    unlinked_files = _find_unlinked_files(_list_processes(init_pid)) if init_pid else {}
    sizes = [size for (file_device, _), size in unlinked_files.items() if file_device == device]
    return _run_du(directory, "--block-size=1") + sum(sizes), _run_du(directory, "--inodes") + len(sizes)


def _run_du(directory: Path, option: str) -> int:
    # A build can make its directories unreadable to their owner, but not to root of a user namespace.
    launcher = (
        [] if get_substitute_uid() else [*get_launcher(), find_program("bwrap"), *READ_ALL_OPTIONS.split()]
    )
    # du fails if a file is deleted while it runs, but prints the total.
    script = 'du --summarize "$0" -- "$1" 2>/dev/null | cut -f 1'
    output = run_command([*launcher, "sh", "-c", script, option, directory], timeout=COMMAND_TIMEOUT)
    if not output and directory.exists():
        raise OSError(f"du printed no total for {directory}")
    return int(output.partition(b"\n")[0] or 0)


def _list_processes(init_pid: int) -> list[str]:
    """Return a /proc directory for each process: that of a live thread, as the first may have exited."""
    proc, processes = f"/proc/{init_pid}/root/proc", []
    try:
        if not os.path.samefile(f"{proc}/1/ns/pid", f"/proc/{init_pid}/ns/pid"):
            return []  # bwrap has not changed its root yet, so `proc` is the host's
    except OSError:
        return []
    for pid in filter(str.isdigit, _list_directory(proc)):
        threads = (f"{proc}/{pid}/task/{tid}" for tid in _list_directory(f"{proc}/{pid}/task"))
        if thread := next((each for each in threads if b"\nVmSize:" in _read_file(f"{each}/status")), None):
            processes.append(thread)
    return processes


def _find_unlinked_files(processes: list[str], prefix: str = "/") -> dict[FileId, int]:
    """Return the bytes of each open or mapped, unlinked file whose path started with `prefix`."""
    sizes, mapped_sizes = {}, dict[FileId, int]()
    for process in processes:
        for major, minor, inode, size in _list_unlinked_mappings(process, prefix):
            file_id = os.makedev(major, minor), inode
            mapped_sizes[file_id] = max(size, mapped_sizes.get(file_id, 0))
        for descriptor in _list_directory(f"{process}/fd"):
            with suppress(OSError):
                status = os.stat(path := f"{process}/fd/{descriptor}")
                is_unlinked = stat.S_ISREG(status.st_mode) and not status.st_nlink
                if is_unlinked and os.readlink(path).startswith(prefix):
                    sizes[status.st_dev, status.st_ino] = status.st_blocks * BLOCK_SIZE
    return mapped_sizes | sizes


def _list_unlinked_mappings(process: str, prefix: str) -> Iterator[tuple[int, int, int, int]]:
    """Yield the device numbers, the inode and the size of each file that is mapped and has no link."""
    for start, end, offset, major, minor, inode, name in UNLINKED_MAPPING.findall(
        _read_file(f"{process}/maps")
    ):
        if name.startswith(prefix.encode()):
            size = int(offset, 16) + int(end, 16) - int(start, 16)
            with suppress(OSError):  # only root may follow this link
                link = f"{process}/../../map_files/{int(start, 16):x}-{int(end, 16):x}"
                size = os.stat(link).st_blocks * BLOCK_SIZE
            yield int(major, 16), int(minor, 16), int(inode), size


def _measure_tmpfs_mounts(processes: list[str]) -> dict[int, int]:
    """Return the used bytes, by device, of each tmpfs that was created in the sandbox."""
    sizes = {}
    for process in _select_by_namespace(processes, "mnt"):
        mounts = _read_file(f"{process}/mountinfo")
        # The root of a bind mount from the host is a subdirectory.
        for mount_point in re.findall(rb"(?m)^\S+ \S+ \S+ / (\S+) rw.* - tmpfs ", mounts):
            with suppress(OSError):
                usage = os.statvfs(path := f"{process}/root{os.fsdecode(mount_point)}")
                sizes[os.stat(path).st_dev] = (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    return sizes


def _measure_ipc_objects(processes: list[str]) -> int:
    """/proc/sysvipc shows its reader's IPC namespace, which is entered through its user namespace."""
    size = 0
    for process in _select_by_namespace(processes, "ipc"):
        with suppress(OSError, CommandError), ExitStack() as stack:
            stack.callback(os.close, ipc := os.open(f"{process}/ns/ipc", os.O_RDONLY))
            stack.callback(os.close, user := fcntl.ioctl(ipc, NS_GET_USERNS))
            argv = [find_program("nsenter"), f"--user=/proc/self/fd/{user}", f"--ipc=/proc/self/fd/{ipc}"]
            argv += ["--preserve-credentials", "cat", *IPC_TABLES]
            size += _sum_ipc_tables(run_command(argv, timeout=COMMAND_TIMEOUT, pass_fds=[ipc, user]).decode())
    return size


def _sum_ipc_tables(text: str) -> int:
    size, header = 0, list[str]()
    for row in map(str.split, text.splitlines()):
        if row[0] == "key":
            header = row
        else:
            size += sum(int(value) * IPC_UNITS.get(name, 0) for name, value in zip(header, row, strict=True))
    return size


def _select_by_namespace(processes: list[str], kind: str) -> Iterator[str]:
    """Yield one process of each namespace of `kind`. A clean root has namespaces of its own."""
    seen_namespaces = set()
    for process in processes:
        with suppress(OSError):
            if (namespace := os.readlink(f"{process}/ns/{kind}")) not in seen_namespaces:
                seen_namespaces.add(namespace)
                yield process


def _sum_fields(text: bytes, names: bytes) -> int:
    return 1024 * sum(map(int, re.findall(rb"(?m)^(?:%b):\s+(\d+) kB" % names, text)))


def _read_file(path: str) -> bytes:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.readall()
    return b""


def _list_directory(path: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(path)
    return []
