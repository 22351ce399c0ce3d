"""What a root is made from."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from string import Template
from typing import Literal, NamedTuple

from rpmsmith_osutil.urls import redact_url

type RepositoryKind = Literal["baseurl", "metalink", "mirrorlist"]


@dataclass(frozen=True)
class Repository:
    url: str
    kind: RepositoryKind = "baseurl"
    keys: tuple[str, ...] | None = None
    """Armored public keys, one of which must have signed each package. None: only checksums count."""
    max_age: float = 0
    """Seconds for which cached metadata is used without a request."""
    allows_stale_metadata: bool = True
    """Whether expired metadata is used when no mirror provides newer."""
    is_url_allowed: Callable[[str], bool] | None = None
    """If set, it must accept every URL that is requested, including the targets of redirects."""
    package_url: str | None = None
    """If set, the packages are below this URL, whatever base the metadata names."""
    variables: tuple[tuple[str, str], ...] = ()
    """Names and values, such as that of `$basearch`, for `url` and the lines of a mirror list."""
    label: str | None = None
    """Its name in messages, in place of the URL."""
    is_preferred: bool = False
    """Whether its packages are chosen even if another repository has a later version."""

    @cached_property
    def name(self) -> str:
        return self.label or redact_url(self.expand_variables(self.url))

    @cached_property
    def cache_key(self) -> str:
        return compute_key(self.url, self.kind, self.keys, self.variables)

    def expand_variables(self, url: str) -> str:
        return Template(url).safe_substitute(dict(self.variables))


@dataclass(frozen=True)
class RootDefinition:
    arch: str
    base: tuple[str, ...]
    """Capabilities, and comps groups as `@GROUP`."""
    repositories: tuple[Repository, ...]
    """Trusted: their packages go into shared layers."""
    extra_repositories: tuple[Repository, ...] = ()
    """Untrusted: their packages go only into the private layer."""
    local_repositories: tuple[Repository, ...] = ()
    """Untrusted too. They change often and have createrepo_c's format, so a text search precedes parsing."""


class Dependencies(NamedTuple):
    """In rpm's syntax, such as `gcc >= 12` or `(a or b)`."""

    requires: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()


class Package(NamedTuple):
    repository_key: str
    name: str
    evr: str
    arch: str
    href: str
    base_url: str | None  # the metadata's xml:base
    checksum_type: str
    checksum: str
    size: int

    @property
    def nevra(self) -> str:
        return f"{self.name}-{self.evr}.{self.arch}"


def compute_key(*values: object) -> str:
    """Return a file name that identifies the JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:40]
