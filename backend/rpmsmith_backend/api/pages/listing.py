"""A directory of a results tree."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from fastapi import Request, Response

from rpmsmith_backend.api.pages.rendering import render_page

ENTRIES_PER_PAGE = 500


class Entry(NamedTuple):
    name: str
    link: str
    size: int | None  # None for a directory
    modified_at: float


def render_listing(request: Request, directory: Path, names: Iterable[str]) -> Response:
    """List the entries `names` of `directory`, except the hidden ones. `after` is a percent-encoded name."""
    after = os.fsdecode(unquote_to_bytes(request.query_params.get("after", "")))
    visible_names, entries = sorted(name for name in names if name[0] != "." and name > after), []
    for name in (page := visible_names[:ENTRIES_PER_PAGE]):
        with suppress(OSError):  # it has been deleted, or is a dangling link
            status = os.stat(f"{directory}/{name}")
            slash = "/" * stat.S_ISDIR(status.st_mode)
            size = None if slash else status.st_size
            entries.append(Entry(name + slash, quote(os.fsencode(name)) + slash, size, status.st_mtime))
    return render_page(
        request,
        "listing.html",
        parts=request.scope["path"][1:-1].split("/"),
        entries=entries,
        after=after,
        next_after=quote(os.fsencode(page[-1])) if len(visible_names) > len(page) else None,
    )
