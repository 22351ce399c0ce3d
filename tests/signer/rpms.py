"""RPMs in every supported layout, derived from one that rpmbuild made. Shares no code with the signer."""

import hashlib
import struct
import subprocess
from dataclasses import dataclass

WIDTHS = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 7: 1}
SPEC = """\
Name: hello
Version: 1.2
Release: 3
Summary: A greeting
License: MIT
BuildArch: noarch
%description
A greeting.
%install
mkdir -p %{buildroot}/opt
head -c 20000 /dev/urandom > %{buildroot}/opt/hello
%files
/opt/hello
"""


def build_rpms(top_directory):
    """Return the bytes of a binary RPM and of its source RPM, in format 4."""
    (top_directory / "hello.spec").write_text(SPEC)
    macros = [
        "-D",
        f"_topdir {top_directory}",
        "-D",
        f"_tmppath {top_directory}",
        "-D",
        f"_dbpath {top_directory}/db",
        "-D",
        "_rpmformat 4",
    ]
    subprocess.run(
        ["rpmbuild", *macros, "-ba", top_directory / "hello.spec"], check=True, capture_output=True
    )
    return next(top_directory.glob("RPMS/*/*.rpm")).read_bytes(), next(
        top_directory.glob("SRPMS/*.rpm")
    ).read_bytes()


def encode_string(text, tag_type=6):
    return tag_type, 1, text.encode() + b"\0"


def encode_binary(data):
    return 7, len(data), data


def encode_integer(value, tag_type=4):
    return tag_type, 1, value.to_bytes(WIDTHS[tag_type])


@dataclass
class Rpm:
    lead: bytes
    signatures: dict
    header: dict
    payload: bytes

    @classmethod
    def parse(cls, data):
        signatures, end = _parse_header(data, 96)
        header, end = _parse_header(data, end + -end % 8)
        return cls(data[:96], signatures, header, data[end:])

    def __bytes__(self):
        signatures = _serialize_header(self.signatures, 62)
        return (
            self.lead
            + signatures
            + bytes(-len(signatures) % 8)
            + _serialize_header(self.header, 63)
            + self.payload
        )

    def serialize_with_digests(self):
        """Recompute the sizes and digests that the headers contain, and return the file's bytes."""
        payload = self.payload
        payload_tags = {
            5092: encode_string(hashlib.sha256(payload).hexdigest(), 8),
            5112: encode_integer(len(payload), 5),
            5121: encode_string(hashlib.sha512(payload).hexdigest()),
            5123: encode_string(hashlib.sha3_256(payload).hexdigest()),
        }
        self.header |= {tag: value for tag, value in payload_tags.items() if tag in self.header}
        header = _serialize_header(self.header, 63)
        signature_tags = {
            269: encode_string(hashlib.sha1(header).hexdigest()),
            270: encode_integer(len(header + payload), 5),
            273: encode_string(hashlib.sha256(header).hexdigest()),
            279: encode_string(hashlib.sha3_256(header).hexdigest()),
            1000: encode_integer(len(header + payload)),
            1004: encode_binary(hashlib.md5(header + payload).digest()),
        }
        self.signatures |= {tag: value for tag, value in signature_tags.items() if tag in self.signatures}
        return bytes(self)


def convert_rpm(layout, data):
    rpm = Rpm.parse(data)
    if layout in ("no-reserve", "el6"):
        del rpm.signatures[1008]
    if layout in ("el6", "el7", "el7-large"):
        del rpm.signatures[273]
        rpm.header = {tag: value for tag, value in rpm.header.items() if tag not in (5092, 5093, 5097)}
    if layout.endswith("large"):
        rpm.payload += bytes(5 << 20)
    if layout == "small-reserve":
        rpm.signatures[1008] = encode_binary(bytes(100))
    if layout == "long-size":
        rpm.signatures[270] = rpm.signatures.pop(1000)
    if layout.startswith("v6"):
        rpm.lead = rpm.lead[:4] + b"\4" + rpm.lead[5:]
        rpm.header |= {5114: encode_integer(6), 5112: None, 5121: None, 5123: None}
        rpm.signatures = {273: None, 279: None} | (
            {999: encode_binary(bytes(4128))} if layout == "v6" else {}
        )
    return rpm.serialize_with_digests()


LAYOUTS = [
    "v4",
    "v4-large",
    "no-reserve",
    "small-reserve",
    "long-size",
    "el6",
    "el7",
    "el7-large",
    "v6",
    "v6-no-reserve",
]


def _parse_header(data, start):
    entry_count, size = struct.unpack_from(">II", data, start + 8)
    store = start + 16 + 16 * entry_count
    tags = {}
    for tag, tag_type, offset, count in struct.iter_unpack(">4I", data[start + 32 : store]):
        rest = data[store + offset : store + size]
        length = (
            count * WIDTHS[tag_type] if tag_type in WIDTHS else len(b"\0".join(rest.split(b"\0")[:count])) + 1
        )
        tags[tag] = (tag_type, count, rest[:length])
    return tags, store + size


def _serialize_header(tags, region):
    index = store = b""
    for tag in sorted(tags):
        tag_type, count, data = tags[tag]
        store += bytes(-len(store) % WIDTHS.get(tag_type, 1))
        index += struct.pack(">4I", tag, tag_type, len(store), count)
        store += data
    intro = struct.pack(">6I2I", 0x8EADE801, 0, len(tags) + 1, len(store) + 16, region, 7, len(store), 16)
    return intro + index + store + struct.pack(">IIiI", region, 7, -16 * (len(tags) + 1), 16)
