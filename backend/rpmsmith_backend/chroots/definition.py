"""The definition of a chroot that builds in a clean root: built in, configured, or added through the API."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

from rpmsmith_backend.names import CHROOT
from rpmsmith_backend.request import Defines, Line
from rpmsmith_backend.validation import Constraint, File, Strict

ChrootName = Annotated[
    str, Constraint(pattern=f"^{CHROOT}$", message="should be NAME-RELEASE-ARCH, such as fedora-43-x86_64")
]
RepositoryLocation = Annotated[
    str,
    Constraint(
        pattern=r"^((metalink|mirrorlist)=)?(https?://[!-.0-~]|file:///)[!-~]*$",
        max_length=1000,
        message="should be an http, https or file URL, optionally after metalink= or mirrorlist=",
    ),
]
Repositories = Annotated[list[RepositoryLocation], Constraint(min_length=1, max_length=100)]
BasePackages = Annotated[list[Line], Constraint(min_length=1, max_length=1000)]
ARMORED_KEY = re.compile(
    r"-----BEGIN PGP PUBLIC KEY BLOCK-----.*?-----END PGP PUBLIC KEY BLOCK-----", re.DOTALL
)


@dataclass(frozen=True)
class ChrootDefinition(Strict):
    """`$releasever` and `$basearch` in `repos` stand for the last two parts of `name`."""

    name: ChrootName
    repos: Repositories
    gpgkeys: Annotated[
        list[Annotated[str, Constraint(max_length=2**20)]], Constraint(min_length=1, max_length=100)
    ]
    """ASCII-armored public keys. One of them must have signed each package."""
    base: BasePackages
    """What every root has: package names, other capabilities, or comps groups as `@GROUP`."""
    defines: Defines = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not all(map(ARMORED_KEY.search, self.gpgkeys)):
            raise ValueError("each of gpgkeys must be an ASCII-armored public key (gpg --armor --export)")


@dataclass(frozen=True)
class ChrootConfig(Strict):
    """One `[[chroots]]` table of the configuration. Its `gpgkeys` are files."""

    name: ChrootName
    repos: Repositories
    gpgkeys: Annotated[list[File], Constraint(min_length=1, max_length=100)]
    base: BasePackages
    defines: Defines = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.definition  # noqa: B018 (the keys are read with the configuration)

    @cached_property
    def definition(self) -> ChrootDefinition:
        return ChrootDefinition(
            self.name, self.repos, [*map(read_public_keys, self.gpgkeys)], self.base, self.defines
        )


def read_public_keys(path: Path) -> str:
    """Return only the public key blocks of a file, or raise ValueError."""
    try:
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    if not (blocks := ARMORED_KEY.findall("\n".join(map(str.rstrip, text.splitlines())))):
        raise ValueError(f"{path} has no ASCII-armored public key; `gpg --armor --export` writes one")
    return "".join(f"{block}\n" for block in blocks)
