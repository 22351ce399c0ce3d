"""Sign one RPM file. Only its signature header changes."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from rpmsmith_osutil.files import write_atomically
from rpmsmith_signer.backend import FileSlice, SignableData, SignFunction
from rpmsmith_signer.digests import check_contents, check_sizes, has_payload_digest
from rpmsmith_signer.errors import BadRpm
from rpmsmith_signer.header import LEAD_SIZE, RpmFile, open_package
from rpmsmith_signer.keys import Key
from rpmsmith_signer.sigheader import read_signatures, render_signature_header
from rpmsmith_signer.verify import is_rsa, is_valid_signature

MAX_IN_MEMORY_SIZE = 4 << 20


def sign_rpm(path: Path, key: Key, sign: SignFunction, *, in_place: bool, check: bool) -> None:
    with open_package(path) as package:
        check_sizes(package)
        if check:
            check_contents(package)
        header_and_payload = (
            None if has_payload_digest(package) or package.format >= 6 else _read_header_and_payload(package)
        )
        old_header = os.pread(package.fd, package.header_start - LEAD_SIZE, LEAD_SIZE)
        if _is_signed(package, key, old_header, header_and_payload):
            os.fsync(package.fd)  # the process that signed it may have crashed before syncing
            return
        new_header = _render_signed_header(
            package, sign(package.header.raw), sign(header_and_payload) if header_and_payload else b""
        )
        if (
            in_place
            and len(new_header) == len(old_header)
            and package.stat.st_nlink == 1
            and os.access(path, os.W_OK)
        ):
            _overwrite_header(package, old_header, new_header)
        else:
            _rewrite_file(package, new_header)


def _read_header_and_payload(package: RpmFile) -> SignableData:
    size = package.stat.st_size - package.header_start
    if size > MAX_IN_MEMORY_SIZE:
        return FileSlice(package.fd, package.header_start)
    return os.pread(package.fd, size, package.header_start)


def _render_signed_header(package: RpmFile, header_signature: bytes, combined_signature: bytes) -> bytes:
    return render_signature_header(
        package, header_signature, combined_signature, rsa=is_rsa(header_signature)
    )


def _is_signed(
    package: RpmFile, key: Key, old_header: bytes, header_and_payload: SignableData | None
) -> bool:
    """Whether signing would change nothing. An unchanged file keeps the checksum that repodata lists."""
    try:
        header_signature, combined_signature = read_signatures(package)
    except BadRpm:
        return False
    return (
        is_valid_signature(key, package.header.raw, header_signature)
        and old_header
        == _render_signed_header(package, header_signature, combined_signature if header_and_payload else b"")
        and (header_and_payload is None or is_valid_signature(key, header_and_payload, combined_signature))
    )


def _overwrite_header(package: RpmFile, old_header: bytes, new_header: bytes) -> None:
    with open(package.path, "r+b", buffering=0) as file:
        fd = file.fileno()
        if not os.path.samestat(os.fstat(fd), package.stat):
            return _rewrite_file(package, new_header)  # another signer has replaced the file
        try:
            written_size = 0
            while written_size < len(new_header):
                written_size += os.pwrite(fd, new_header[written_size:], LEAD_SIZE + written_size)
            os.fdatasync(fd)
        except OSError:
            # A copy-on-write filesystem can run out of space halfway through.
            with suppress(OSError):
                os.pwrite(fd, old_header, LEAD_SIZE)
            raise
    return None


def _rewrite_file(package: RpmFile, new_header: bytes) -> None:
    with write_atomically(package.path.resolve(), 0o600) as copy:
        copy.write(package.lead + new_header)
        copy.flush()
        fd, offset = copy.fileno(), package.header_start
        while sent_size := os.sendfile(fd, package.fd, offset, 1 << 30):
            offset += sent_size
        if offset != package.stat.st_size:
            raise package.create_error("it changed while it was being signed")
        with suppress(PermissionError):
            os.fchown(fd, package.stat.st_uid, package.stat.st_gid)
        os.fchmod(fd, stat.S_IMODE(package.stat.st_mode))
