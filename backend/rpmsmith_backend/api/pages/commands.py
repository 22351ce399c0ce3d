"""Each package manager's shell command that enables a repository."""

from shlex import quote

from fastapi import Request

from rpmsmith_backend.api.pages.links import get_client_url
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.client_files import render_repo_file
from rpmsmith_backend.responses import RepositoryInfo

REPO_DIRECTORY = "/etc/yum.repos.d"


def create_disk_commands(
    request: Request, installation: Installation, project: Project, repository: RepositoryInfo
) -> dict[str, str]:
    """A private project's commands read $TOKEN."""
    repo_file = installation.layout.get_repo_file(project, repository["chroot"], devel=repository["devel"])
    file_url = quote(get_client_url(request, installation, repo_file))
    base_url = get_client_url(request, installation, repo_file.parent) + "/"
    destination, alias = quote(f"{REPO_DIRECTORY}/{repo_file.name}"), quote(repo_file.stem)
    if not installation.layout.is_private_path(repo_file):
        return {
            "dnf": f"sudo curl -fsS -o {destination} {file_url}",
            "zypper": f"sudo zypper addrepo --refresh {quote(base_url)} {alias}",
        }
    scheme, _, address = base_url.partition("://")
    return {
        "dnf": f'repo=$(curl -fsS -u "token:$TOKEN" {file_url}) &&\n'
        f"""printf '%s\\nusername=token\\npassword=%s\\n' "$repo" "$TOKEN" |\n"""
        f"sudo install -m 600 /dev/stdin {destination}",
        "zypper": f'sudo zypper addrepo --refresh {quote(scheme)}://token:"$TOKEN"@{quote(address)} {alias}',
    }


def create_pulp_commands(
    request: Request, installation: Installation, project: Project, repository: RepositoryInfo
) -> dict[str, str]:
    """Pulp serves neither a .repo file nor the key, and its repodata is unsigned."""
    chroot, base_url = repository["chroot"], repository["url"]
    repo_id = project.get_unique_repo_id(chroot, devel=repository["devel"])
    key_url = get_client_url(request, installation, installation.layout.get_pubkey_file(project))
    text = render_repo_file(project, chroot, repo_id, f"baseurl={base_url}", key_url, is_signed=False)
    return {
        "dnf": f"printf %s {quote(text)} | sudo tee {quote(f'{REPO_DIRECTORY}/{repo_id}.repo')}",
        "zypper": f"sudo rpm --import {quote(key_url)} &&\n"
        f"sudo zypper addrepo --refresh --gpgcheck-allow-unsigned-repo {quote(base_url)} {quote(repo_id)}",
    }
