"""Converting the configuration of Pulp's command-line client, which copr-backend reads too."""

import os
import tomllib
from pathlib import Path
from typing import Any

from rpmsmith_backend.copr.bus_config import read_text
from rpmsmith_backend.errors import BadRequest

DEFAULT_PATH = "~/.config/pulp/cli.toml"
REDIRECT_FILE = "/var/lib/copr/public_html/pulp-redirect.txt"


def convert_pulp_config(given_path: Path | None, content_url: str | None, notes: list[str]) -> dict[str, Any]:
    """Return the `pulp` table, which is empty unless there is a `given_path` or a `content_url`."""
    if not given_path and not content_url:
        return {}
    path = given_path or Path(os.path.expanduser(DEFAULT_PATH))
    if not given_path and not path.exists():
        notes.append(
            f"pulp_content_url is set, but {path} does not exist, so projects in Pulp will fail: "
            "pass copr-backend's file as --pulp-config"
        )
        return {}
    try:
        profile = tomllib.loads(read_text(path)).get("cli")
    except tomllib.TOMLDecodeError as error:
        raise BadRequest(f"{path}: {error}") from None
    if not isinstance(profile, dict) or not isinstance(url := profile.get("base_url"), str):
        raise BadRequest(f"{path}: [cli] has no base_url; is this the cli.toml of Pulp's client?")
    if profile.get("verify_ssl") is False:
        notes.append("verify_ssl is ignored, as by Copr: for a private CA, set pulp.ca_file")
    domain = None if profile.get("domain") == "default" else profile.get("domain")
    if not content_url:
        content_url = f"{url.rstrip('/')}/pulp/content" + (f"/{domain}" if domain else "")
        notes.append(f"pulp_content_url is not set: check pulp.content_url, which is {content_url}")
    # As for Copr, a certificate with a key overrides the password.
    keys = ("cert", "key") if profile.get("cert") and profile.get("key") else ("username", "password")
    table = {"url": url, "content_url": content_url, "domain": domain, "redirect_file": REDIRECT_FILE}
    return {
        key: value
        for key, value in (table | {key: profile.get(key) for key in ("api_root", *keys)}).items()
        if value
    }
