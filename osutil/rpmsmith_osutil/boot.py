"""The identity of the running kernel. PIDs and monotonic times are valid only under the same one."""

from functools import cache
from pathlib import Path


@cache
def get_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
