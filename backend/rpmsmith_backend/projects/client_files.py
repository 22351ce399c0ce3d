"""The files with which a client finds a repository and its key: the `.repo` files and `repomd.xml.key`."""

import os
import re
from contextlib import suppress

from rpmsmith_backend.config.installation import Installation, format_gpgkey_url
from rpmsmith_backend.names import Project, get_arch
from rpmsmith_backend.projects.key_access import get_gpgkey_url
from rpmsmith_osutil.files import ensure_text, sync_path

REPO_FILE_TEMPLATE = """\
[{id}]
name={project} ({chroot})
{source}
gpgkey={gpgkey}
gpgcheck=1
repo_gpgcheck={is_signed:d}
metadata_expire=1m
enabled=1
"""
PRIVATE_COMMENT = "# This project is private: add the lines username=token and password=YOUR_TOKEN\n"


def get_baseurl(installation: Installation, project: Project, chroot: str, *, devel: bool) -> str:
    return installation.get_url(installation.layout.get_repository_dir(project, chroot, devel=devel)) + "/"


def render_repo_file(
    project: Project, chroot: str, repo_id: str, source: str, key_url: str, *, is_signed: bool = True
) -> str:
    """`source` is the line with the baseurl or the mirrorlist. `is_signed` refers to the repodata."""
    return REPO_FILE_TEMPLATE.format(
        id=repo_id,
        project=project,
        chroot=chroot,
        source=source,
        gpgkey=format_gpgkey_url(key_url),
        is_signed=is_signed,
    )


def write_client_files(installation: Installation, project: Project, chroot: str, *, devel: bool) -> None:
    """Create or update the files of an existing repository."""
    layout = installation.layout
    pubkey_file = layout.get_pubkey_file(project)
    # zypper looks for the key here. As a link, it has the keys of `pubkey.gpg` at every moment.
    key_link = layout.get_repomd_file(project, chroot, devel=devel).with_suffix(".xml.key")
    if not key_link.is_symlink():
        key_link.unlink(missing_ok=True)  # copying the tree may have replaced the link with a file
        with suppress(FileExistsError):
            key_link.symlink_to(os.path.relpath(pubkey_file, key_link.parent))
        sync_path(key_link.parent)
    repo_file = layout.get_repo_file(project, chroot, devel=devel)
    # A client enables a 32-bit repository together with the 64-bit one, so even their short ids must differ.
    arch_suffix = f":{arch}" if re.fullmatch("i[3-6]86", arch := get_arch(chroot)) else ""
    for path, repo_id in (
        (repo_file, repo_file.stem),
        (repo_file.with_name(project.short_repo_file), project.repo_id + arch_suffix + ":devel" * devel),
    ):
        source = f"baseurl={get_baseurl(installation, project, chroot, devel=devel)}"
        text = render_repo_file(project, chroot, repo_id, source, get_gpgkey_url(installation, pubkey_file))
        ensure_text(path, text + PRIVATE_COMMENT * layout.is_private_path(path))
