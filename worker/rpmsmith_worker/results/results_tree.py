"""The projects' signing keys, and their publication in the results tree."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.names import Project
from rpmsmith_createrepo.change import Publication
from rpmsmith_createrepo.rpm_reader import DescribeAll
from rpmsmith_osutil.files import ensure_text
from rpmsmith_osutil.locks import lock_directory

if TYPE_CHECKING:
    from rpmsmith_signer.signer import Key, Signer

# Called under a repository's lock with its project directory, its chroot, and whether it is devel.
type Announce = Callable[[Project, str, bool, Publication], None]

ARMORED_BLOCK = re.compile(
    r"-----BEGIN PGP PUBLIC KEY BLOCK-----.*?-----END PGP PUBLIC KEY BLOCK-----", re.DOTALL
)


class ResultsTree:
    """What the repositories of one process share: the signer, and how to parse RPMs and announce changes."""

    def __init__(
        self,
        installation: Installation,
        describe_all: DescribeAll | None = None,
        announce: Announce | None = None,
    ) -> None:
        self.announce = announce
        self.installation, self.layout, self.describe_all = installation, installation.layout, describe_all

    @cached_property
    def signer(self) -> Signer:
        from rpmsmith_signer.signer import open_signer  # slow to import, and `rpmsmith repo` may not sign

        config = self.installation.config.signing
        return open_signer(
            self.installation.keys,
            backend=config.backend,
            domain=config.domain,
            keygen_url=config.keygen_url,
            sign_command=config.sign_command,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if "signer" in vars(self):
            self.signer.close()

    def get_key(self, project: Project, *, create: bool = True) -> Key:
        """Return the current key. Even with `create`, a project that has a `pubkey.gpg` gets no new key."""
        return self.signer.key(str(project.main), create=create, published=self._find_pubkey_file(project))

    def find_replaced_fingerprint(self, project: Project, new_key: Key) -> str | None:
        """Return the fingerprint of the current key or, if that key is missing, of another published one."""
        from rpmsmith_signer.errors import SignerError, SignerUnavailable

        try:
            return self.get_key(project, create=False).fingerprint
        except SignerUnavailable:
            raise
        except SignerError:
            return min(set().union(*self.list_published_keys(project)) - {new_key.fingerprint}, default=None)

    def find_pending_key(self, project: Project) -> Key | None:
        return self.signer.find_pending_key(str(project.main), published=self._find_pubkey_file(project))

    def write_pubkey(self, project: Project, key: Key | None = None, *, keep_other_keys: bool = True) -> Path:
        """Add or update `key`, by default the current key, in the `pubkey.gpg` of a project directory.

        Listed RPMs may need another key or subkey in that file. Only a completed re-signing may remove it.
        """
        from rpmsmith_signer.certificate import merge_certificates
        from rpmsmith_signer.keys import list_fingerprints

        path = self.layout.get_pubkey_file(project)
        self.layout.reject_symlinks(path.parent)
        key = key or self.get_key(project)
        path.parent.mkdir(parents=True, exist_ok=True)
        with lock_directory(path.parent):
            text = path.read_text(errors="replace") if keep_other_keys and path.exists() else ""
            if key.armored not in text:
                others, armored = [], key.armored
                for block in ARMORED_BLOCK.findall(text):
                    if (fingerprints := list_fingerprints(block.encode())) == {key.fingerprint}:
                        armored = merge_certificates(block, armored)
                    elif fingerprints:
                        others.append(block)
                ensure_text(path, "\n".join([*others, armored]))
        return path

    def refresh_pubkeys(self, project: Project) -> None:
        for directory in self.layout.list_project_directories(project):
            self.write_pubkey(directory)

    def list_published_keys(self, project: Project) -> list[frozenset[str]]:
        """Return the fingerprints in each `pubkey.gpg` of `project`."""
        from rpmsmith_signer.keys import list_fingerprints

        paths = map(self.layout.get_pubkey_file, self.layout.list_project_directories(project))
        return [list_fingerprints(path.read_bytes()) for path in paths if path.exists()]

    def _find_pubkey_file(self, project: Project) -> Path | None:
        return next(filter(Path.exists, map(self.layout.get_pubkey_file, (project, project.main))), None)
