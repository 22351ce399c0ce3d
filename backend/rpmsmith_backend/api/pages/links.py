"""The addresses of result files, as the sender of a request can reach them."""

from pathlib import Path
from urllib.parse import quote

from fastapi import Request

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.layout import ResultsLayout


def get_link(layout: ResultsLayout, path: Path) -> str:
    """Return the address of `path`, relative to the front page."""
    tree = "private" if layout.is_private_path(path) else "results"
    return quote_path(str(tree / layout.get_relative_path(path)))


def quote_path(path: str) -> str:
    return quote(path, safe="/@:+")


def get_client_url(request: Request, installation: Installation, path: Path) -> str:
    """Return the configured URL of `path`, or else the one on the host that `request` names."""
    url = installation.get_url(path)
    return f"{request.base_url}{get_link(installation.layout, path)}" if url.startswith("file:") else url
