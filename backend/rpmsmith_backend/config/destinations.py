"""A place to which a project is published: a directory, or a prefix in an S3 bucket."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project
from rpmsmith_backend.validation import Strict, validate_table

S3_SCHEME = "s3://"
S3_URL = r"s3://[A-Za-z0-9][A-Za-z0-9._-]{1,254}(/(?!\.\.?(/|$))[^/\x00-\x1f\x7f]+)*"
PUBLIC_URL = r"(https?://[^/@?#$ ]+|file://(?=/))(/[^?#$ ]*)?"
MAX_URL_LENGTH = 500  # bytes, so that every object key fits in the 1,024 of S3
DEFAULT_GRACE_PERIOD, MAX_GRACE_PERIOD = 86_400, 10 * 365 * 86_400


@dataclass(frozen=True)
class Destination(Strict):
    """A `[[publish]]` table. `destination` and `public_url` may not hold credentials, so errors omit them."""

    project: str
    destination: str
    public_url: str | None = None
    automatic: bool = True
    grace_period: float = DEFAULT_GRACE_PERIOD
    allow_private: bool = False
    profile: str | None = None

    @property
    def is_s3(self) -> bool:
        return self.destination.startswith(S3_SCHEME)

    def normalize(self, base_dir: Path) -> Destination:
        """Return a copy with an absolute path and no trailing slashes. Raise BadRequest if it is invalid."""
        Project.parse(self.project)
        public_url = self.public_url and self.public_url.removesuffix("/")
        if public_url is not None and not (
            re.fullmatch(PUBLIC_URL, public_url) and re.fullmatch(f"[!-~]{{1,{MAX_URL_LENGTH}}}", public_url)
        ):
            raise BadRequest(
                f"the public URL must be an http, https or file URL of at most {MAX_URL_LENGTH} ASCII "
                "characters, without a user, a password, a query, a space or a $"
            )
        if not 0 <= self.grace_period <= MAX_GRACE_PERIOD:
            raise BadRequest(f"the grace period must be from 0 to {MAX_GRACE_PERIOD} seconds")
        return replace(
            self, destination=normalize_location(self.destination, base_dir), public_url=public_url
        )


def normalize_location(location: str, base_dir: Path) -> str:
    """Raise BadRequest unless `location` is an S3 URL or a path. The error does not repeat it."""
    if not location or not location.isprintable():
        raise BadRequest("the destination is empty, or has a character that is not printable")
    if not re.match("[A-Za-z][A-Za-z0-9+.-]*:/", location):
        return os.path.abspath(base_dir / os.path.expanduser(location))
    if not re.fullmatch(S3_URL, url := location.rstrip("/")) or len(url.encode()) > MAX_URL_LENGTH:
        raise BadRequest(
            f"the destination must be a directory, or s3://BUCKET/PREFIX of at most {MAX_URL_LENGTH} bytes "
            "without `//`, `.` or `..`; credentials belong in the AWS_* variables"
        )
    return url


def parse_destination(table: Any, directory: Path) -> Destination:
    try:
        return validate_table(table, Destination, directory).normalize(directory)
    except BadRequest as error:
        raise ValueError(str(error)) from None
