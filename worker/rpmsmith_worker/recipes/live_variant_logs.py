"""Splits the live log of a job with several variants into one file for each variant.

They are copies for readers: a slot that attaches misses the rest of the current block, and a failed write is
ignored. A variant's downloaded log replaces its copy, unless the task ends before the download.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rpmsmith_backend.layout import get_live_variant_log

# variants.sh ends each block with a newline of its own, which is thus part of the next marker.
MARKER = re.compile(
    rb"\n==> (?:output of variant (?P<output>[\w.+-]+)|variant (?P<running>[\w.+-]+): running"
    rb"|variant [\w.+-]+: [a-z]+|waiting for variants|resolving BuildRequires)(?=\n)"
)
MAX_MARKER_LENGTH = 200


class LiveVariantLogs:
    def __init__(self, result_dir: Path, names: Collection[str]) -> None:
        self._result_dir, self._names = result_dir, names
        self._unfinished_line = b"\n"
        self._current_name, self._is_at_block_start = "", False

    def has_log(self, name: str) -> bool:
        return get_live_variant_log(self._result_dir, name).exists()

    def process_output(self, data: bytes) -> None:
        text, position = self._unfinished_line + data, 0
        for marker in MARKER.finditer(text):
            self._append(text[position : marker.start()])
            self._current_name, self._is_at_block_start = (marker["output"] or b"").decode(), True
            self._write((marker["running"] or b"").decode(), b"", "wb")
            position = marker.end()
        end = text.rfind(b"\n", max(position, len(text) - MAX_MARKER_LENGTH))
        end = len(text) if end < 0 else end
        self._append(text[position:end])
        self._unfinished_line = text[end:]

    def _append(self, data: bytes) -> None:
        if data:
            self._write(self._current_name, data[self._is_at_block_start :], "ab")
            self._is_at_block_start = False

    def _write(self, name: str, data: bytes, mode: str) -> None:
        if name in self._names:
            path = get_live_variant_log(self._result_dir, name)
            with suppress(OSError):
                path.parent.mkdir(exist_ok=True)
                with path.open(mode) as file:
                    file.write(data)
