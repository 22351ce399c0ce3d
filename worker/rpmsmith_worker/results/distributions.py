"""A chroot's repositories and the host's cache of them, as `rpmsmith_buildroot` takes them."""

import re
from collections.abc import Callable
from functools import partial
from typing import cast
from urllib.parse import urlsplit

from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.config.installation import Installation
from rpmsmith_buildroot.cache import Cache
from rpmsmith_buildroot.definition import Repository, RepositoryKind
from rpmsmith_buildroot.session import Session


def open_session(installation: Installation, holder: str, report: Callable[[str], None]) -> Session:
    """What the session uses stays in the cache for as long as `holder`, a lease or a slot, exists."""
    timeout = installation.config.build_roots.download_timeout
    return Session(Cache(installation.build_roots), holder, report, download_timeout=timeout)


def bind_variables(chroot: ChrootDefinition) -> partial[Repository]:
    """Return a constructor of repositories whose URLs may have the variables of `chroot`."""
    _, release, arch = chroot.name.rsplit("-", 2)
    return partial(
        Repository, variables=(("releasever", release), ("basearch", arch), ("chroot", chroot.name))
    )


def parse_location(location: str) -> tuple[str, RepositoryKind]:
    if match := re.match("(metalink|mirrorlist)=", location):
        return location[match.end() :], cast(RepositoryKind, match[1])
    is_list = re.search(r"/(metalink(\.xml)?|mirror\.?list)$", urlsplit(location).path)
    return location, "mirrorlist" if is_list else "baseurl"


def list_repositories(installation: Installation, chroot: ChrootDefinition) -> tuple[Repository, ...]:
    create, max_age = bind_variables(chroot), installation.config.build_roots.metadata_expire
    return tuple(create(*parse_location(each), tuple(chroot.gpgkeys), max_age) for each in chroot.repos)
