"""root.sh, with the seccomp filter under which rpm installs packages."""

import struct
from functools import cache
from importlib.resources import files

from rpmsmith_buildroot.errors import BuildRootError

# Only one uid is mapped, so the chown calls would fail. The sync calls would only slow the installation.
# Architecture: its AUDIT_ARCH value, byte order, and the numbers of the chown and of the sync calls.
_GENERIC_SYSCALLS = (54, 55, 81, 82, 83, 267)
SYSCALLS = {
    "x86_64": (0xC000003E, "<", (92, 93, 94, 260, 74, 75, 162, 306)),
    "aarch64": (0xC00000B7, "<", _GENERIC_SYSCALLS),
    "riscv64": (0xC00000F3, "<", _GENERIC_SYSCALLS),
    "ppc64le": (0xC0000015, "<", (16, 95, 181, 289, 36, 118, 148, 348)),
    "s390x": (0x80000016, ">", (198, 207, 212, 291, 36, 118, 148, 338)),
}
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
NUMBER_OFFSET, ARCH_OFFSET = 0, 4  # in struct seccomp_data
ALLOW, SUCCEED_WITHOUT_EFFECT = 0x7FFF0000, 0x00050000


@cache
def get_root_script(arch: str) -> str:
    escapes = "".join(f"\\x{byte:02x}" for byte in _assemble_filter(arch))
    return f"SECCOMP_FILTER='{escapes}'\n{files('rpmsmith_buildroot').joinpath('root.sh').read_text()}"


def _assemble_filter(arch: str) -> bytes:
    if arch not in SYSCALLS:
        raise BuildRootError(f"clean roots support {', '.join(SYSCALLS)}, and not architecture {arch}")
    audit_arch, byte_order, numbers = SYSCALLS[arch]
    instructions = [
        (LOAD_WORD, 0, 0, ARCH_OFFSET),
        (JUMP_IF_EQUAL, 0, len(numbers) + 1, audit_arch),
        (LOAD_WORD, 0, 0, NUMBER_OFFSET),
        *((JUMP_IF_EQUAL, len(numbers) - index, 0, number) for index, number in enumerate(numbers)),
        (RETURN, 0, 0, ALLOW),
        (RETURN, 0, 0, SUCCEED_WITHOUT_EFFECT),
    ]
    return b"".join(struct.pack(f"{byte_order}HBBI", *instruction) for instruction in instructions)
