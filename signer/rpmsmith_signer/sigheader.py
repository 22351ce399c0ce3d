"""Serialize an RPM's signature header with new signatures."""

import base64

from rpmsmith_signer.header import (
    BINARY,
    ENTRY,
    HEADER_MAGIC,
    INT32,
    INT64,
    INTRO,
    LEAD_SIZE,
    STRING,
    STRING_ARRAY,
    WIDTHS,
    RpmFile,
    TagValue,
)

REGION = 62
RSA_HEADER, RSA_COMBINED, OTHER_HEADER, OTHER_COMBINED, OPENPGP = 268, 1002, 267, 1005, 278
RESERVED_V4, RESERVED_V6 = 1008, 999

# No signature covers this header, and older rpm copies unknown tags from it into the main header. Therefore
# only sizes, digests and per-file signatures (IMA, fs-verity) are preserved.
PRESERVED_TAGS = {
    269: STRING,
    270: INT64,
    271: INT64,
    273: STRING,
    274: STRING_ARRAY,
    275: INT32,
    276: STRING_ARRAY,
    277: INT32,
    279: STRING,
    1000: INT32,
    1004: BINARY,
    1007: INT32,
}


def read_signatures(package: RpmFile) -> tuple[bytes, bytes]:
    """Return the signature of the header, and that of header plus payload. A missing one is empty."""

    def read_first_tag(*tags: int) -> bytes:
        present_tags = [tag for tag in tags if tag in package.signatures]
        return package.signatures.get_value(present_tags[0], BINARY).data if present_tags else b""

    return read_first_tag(RSA_HEADER, OTHER_HEADER), read_first_tag(RSA_COMBINED, OTHER_COMBINED)


def render_signature_header(
    package: RpmFile, header_signature: bytes, combined_signature: bytes, *, rsa: bool
) -> bytes:
    """Return a header with only these signatures, padded to the old header's size if it fits."""
    old = package.signatures
    reserved_tag = RESERVED_V6 if package.format >= 6 else RESERVED_V4  # always the last tag
    tags = {
        tag: old.get_value(tag, tag_type)
        for tag, tag_type in PRESERVED_TAGS.items()
        if tag in old and tag < reserved_tag
    }
    tags[RSA_HEADER if rsa else OTHER_HEADER] = _create_binary_value(header_signature)
    if combined_signature:
        tags[RSA_COMBINED if rsa else OTHER_COMBINED] = _create_binary_value(combined_signature)
    if package.format >= 6:
        tags[OPENPGP] = TagValue(STRING_ARRAY, 1, base64.b64encode(header_signature) + b"\0")
    header = _serialize_header(tags)
    reserved_size = package.header_start - LEAD_SIZE - len(header) - ENTRY.size
    if reserved_size > 0:
        header = _serialize_header(tags | {reserved_tag: _create_binary_value(bytes(reserved_size))})
    return header + bytes(-len(header) % 8)


def _create_binary_value(data: bytes) -> TagValue:
    return TagValue(BINARY, len(data), data)


def _serialize_header(tags: dict[int, TagValue]) -> bytes:
    index, data = bytearray(), bytearray()
    for tag, value in sorted(tags.items()):
        data += bytes(-len(data) % WIDTHS.get(value.type, 1))
        index += ENTRY.pack(tag, value.type, len(data), value.item_count)
        data += value.data
    entry_count = len(tags) + 1
    region = ENTRY.pack(REGION, BINARY, len(data), ENTRY.size)
    data += ENTRY.pack(REGION, BINARY, -entry_count * ENTRY.size, ENTRY.size)
    return INTRO.pack(HEADER_MAGIC, entry_count, len(data)) + region + index + data
