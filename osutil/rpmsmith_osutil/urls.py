"""URLs that may hold credentials, or that an allowlist limits."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote


def redact_url(url: str) -> str:
    """Drop the user, the password and each query parameter that may be a token."""
    address, _, query = url.partition("#")[0].partition("?")
    query = "&".join(item for item in query.split("&") if item.startswith(("repo=", "arch=")))
    return re.sub(r"://[^/]*@", "://", address, count=1) + f"?{query}" * bool(query)


def remove_credentials(text: str) -> str:
    """Drop everything between the scheme and the last "@", so that even a malformed URL has no password."""
    return re.sub(r"(?s)^([^:@]*://)?.*@", r"\1", text)


def describe_url(url: str) -> str:
    """Return `url` without a password or a token, even if an unescaped "/" or "#" is in the password."""
    has_password = re.match(r"[^:/]+://[^/:\[]*:(?!\d*(/|$)).*@", url)
    return redact_url(remove_credentials(url) if has_password else url)


def has_url_prefix(url: str, prefixes: Iterable[str]) -> bool:
    """Whether `url` is one of `prefixes` or is below one, however a server normalizes its path."""
    address = url.partition("#")[0].partition("?")[0]
    has_parent_segment = re.search(r"[/\\]\.\.([/\\;]|$)", unquote(unquote(address)))
    return not has_parent_segment and any(
        f"{address}/".startswith(f"{prefix.rstrip('/')}/") for prefix in prefixes
    )


def format_file_url(path: Path) -> str:
    return "file://" + quote(os.fsencode(path), safe="/@:+")
