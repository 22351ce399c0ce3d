import os
import struct
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rpmsmith_signer.digests import check_digests
from rpmsmith_signer.errors import BadRpm
from rpmsmith_signer.header import Nevra, open_package, read_nevra
from tests.signer.rpms import LAYOUTS, Rpm, convert_rpm, encode_integer, encode_string

property_settings = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.mark.parametrize("epoch", [None, 0, 3])
def test_epoch_zero_is_not_absent(create_rpm, epoch):
    path = create_rpm()
    rpm = Rpm.parse(path.read_bytes())
    if epoch is not None:
        rpm.header[1003] = encode_integer(epoch)
    path.write_bytes(rpm.serialize_with_digests())
    assert read_nevra(path) == Nevra("hello", epoch, "1.2", "3", "noarch")


def test_a_source_rpm_has_arch_src(create_rpm):
    assert read_nevra(create_rpm(kind="source")).arch == "src"


@pytest.mark.parametrize("kind", LAYOUTS)
def test_digests_cover_header_and_payload(create_rpm, kind):
    path = create_rpm(kind=kind)
    original = path.read_bytes()
    check_digests(path)
    for message, corrupt in {
        "truncated": original[:-1],
        "too long": original + b"\0",
        "payload does not match": original[:-1] + bytes([original[-1] ^ 1]),
        "header does not match": original.replace(b"A greeting", b"A Greeting"),
    }.items():
        path.write_bytes(corrupt)
        with pytest.raises(BadRpm, match=f"hello.rpm: .*{message}"):
            check_digests(path)


@pytest.mark.parametrize(
    ("kind", "tags", "uncovered"), [("el7", [1004], "payload"), ("v4", [269, 273, 1004], "header")]
)
def test_a_file_without_digests_is_rejected(create_rpm, kind, tags, uncovered):
    path = create_rpm(kind=kind)
    rpm = Rpm.parse(path.read_bytes())
    for tag in tags:
        del rpm.signatures[tag]
    path.write_bytes(bytes(rpm))
    with pytest.raises(BadRpm, match=f"no digest covers the {uncovered}"):
        check_digests(path)


@pytest.mark.parametrize("name", [None, encode_integer(1), (6, 1, b"\xff\0"), (8, 1 << 31, b"x\0")])
def test_a_corrupt_name_is_rejected(create_rpm, name):
    path = create_rpm()
    rpm = Rpm.parse(path.read_bytes())
    del rpm.header[1000]
    rpm.header |= {1000: name} if name else {}
    path.write_bytes(rpm.serialize_with_digests())
    with pytest.raises(BadRpm, match="tag 1000"):
        read_nevra(path)


@pytest.mark.parametrize(
    "create_path", [os.mkfifo, os.mkdir, lambda path: None, lambda path: path.symlink_to(path)]
)
def test_a_path_that_is_not_a_regular_file_is_rejected(tmp_path, create_path):
    create_path(tmp_path / "odd.rpm")
    with pytest.raises(BadRpm, match=r"odd\.rpm"):
        read_nevra(tmp_path / "odd.rpm")


def test_a_huge_header_is_rejected_unread(create_rpm):
    path = create_rpm()
    path.write_bytes(path.read_bytes()[:104] + struct.pack(">II", 1, 1 << 30))
    os.truncate(path, 2 << 30)
    with pytest.raises(BadRpm, match="over the limit"):
        check_digests(path)


def test_memory_does_not_grow_with_the_payload(create_rpm):
    path = create_rpm(kind="v4-large")
    tracemalloc.start()
    check_digests(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 4


@property_settings
@given(item=st.text("ab", max_size=3), count=st.integers(1, 20_000))
def test_string_arrays_of_any_length_are_read_exactly(create_rpm, item, count):
    path = create_rpm()
    rpm = Rpm.parse(path.read_bytes())
    rpm.signatures[274] = (8, count, encode_string(item)[2] * count)
    path.write_bytes(bytes(rpm))
    with open_package(path) as package:
        assert package.signatures.get_value(274, 8) == rpm.signatures[274]


@settings(property_settings, max_examples=300)
@given(
    kind=st.sampled_from(["el6", "v6-no-reserve"]),
    offset=st.integers(0, 1500),
    noise=st.binary(min_size=1, max_size=4),
)
def test_corruption_is_rejected_or_harmless(built_rpms, tmp_path, kind, offset, noise):
    original = convert_rpm(kind, built_rpms[0])
    corrupt = original[:offset] + noise + original[offset + len(noise) :]
    path = tmp_path / "corrupt.rpm"
    path.write_bytes(original)
    check_digests(path)
    path.write_bytes(corrupt)
    with suppress(BadRpm):
        read_nevra(path)
    with suppress(BadRpm):
        check_digests(path)
        header_start = original.index(b"\x8e\xad\xe8\x01", 100)
        assert corrupt[header_start:] == original[header_start:]


def test_reading_loads_no_key_library():
    code = "import sys, rpmsmith_signer.digests; print({'pysequoia', 'gnupg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
