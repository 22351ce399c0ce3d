"""Files whose suffix names their compression."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import Any, BinaryIO

OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".zst": zstd.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
}
DECOMPRESSION_ERRORS = (EOFError, OSError, zlib.error, zstd.ZstdError, lzma.LZMAError)


def open_decompressed(path: Path, suffix: str | None = None) -> BinaryIO:
    """`suffix` replaces that of `path`. A file with an unknown suffix is read as it is."""
    file: BinaryIO = OPENERS.get(path.suffix if suffix is None else suffix, open)(path, "rb")
    return file
