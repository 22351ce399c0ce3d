"""Where Pulp serves a project's repositories and RPMs. The paths are copr-backend's."""

from urllib.parse import quote

from rpmsmith_backend.config.settings import Pulp
from rpmsmith_backend.names import Project

DEVEL_SUFFIX = "-devel"


def get_base_path(project: Project, chroot: str, *, devel: bool) -> str:
    return f"{project}/{chroot}{DEVEL_SUFFIX * devel}"


def get_package_path(base_path: str, file_name: str) -> str:
    return f"{base_path}/Packages/{file_name[0].lower()}/{file_name}"


def get_content_url(config: Pulp, path: str) -> str:
    return f"{config.content_url.rstrip('/')}/{quote(path, safe='/@:')}"
