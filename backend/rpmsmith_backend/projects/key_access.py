"""The URL at which a private project's public key needs no token.

dnf5 does not send a repository's password when it downloads `gpgkey`. A token in that URL would appear in
dnf's output, so the URL has a code that grants access to that one file.
"""

import hmac
import secrets
from pathlib import Path

from rpmsmith_backend.config.installation import Installation, format_gpgkey_url
from rpmsmith_backend.layout import ResultsLayout
from rpmsmith_osutil.files import create_directory, write_atomically
from rpmsmith_osutil.locks import lock_file

SECRET_FILE = ".key-access-secret"  # in the private tree
QUERY_PARAMETER = "access"


def get_gpgkey_url(installation: Installation, pubkey_file: Path) -> str:
    url = installation.get_url(pubkey_file)
    if url.startswith("file:"):
        return format_gpgkey_url(url)
    return url + create_access_query(installation.layout, pubkey_file)


def create_access_query(layout: ResultsLayout, pubkey_file: Path) -> str:
    """Return the query for the HTTP URL of `pubkey_file`, which is empty for a public project."""
    if not layout.is_private_path(pubkey_file):
        return ""
    if not (secret_file := layout.private_root / SECRET_FILE).exists():
        create_directory(layout.private_root, 0o700)
        with lock_file(secret_file.with_suffix(".lock")):
            if not secret_file.exists():
                with write_atomically(secret_file, 0o600) as file:
                    file.write(secrets.token_bytes(32))
    return f"?{QUERY_PARAMETER}={_compute_access_code(layout, str(layout.get_relative_path(pubkey_file)))}"


def is_valid_access_code(layout: ResultsLayout, relative_path: str, code: str) -> bool:
    """Whether `code` grants access to `relative_path` of the private tree."""
    try:
        return hmac.compare_digest(code.encode(), _compute_access_code(layout, relative_path).encode())
    except FileNotFoundError:
        return False


def _compute_access_code(layout: ResultsLayout, relative_path: str) -> str:
    secret = (layout.private_root / SECRET_FILE).read_bytes()
    return hmac.digest(secret, relative_path.encode(), "sha256")[:16].hex()
