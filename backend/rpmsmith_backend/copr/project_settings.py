"""A project's settings, from the frontend's public API."""

import json
from urllib.parse import urlencode

from pydantic import BaseModel

from rpmsmith_backend.copr.frontend import FrontendClient, FrontendError
from rpmsmith_backend.names import Project


class ProjectSettings(BaseModel):
    devel_mode: bool
    persistent: bool
    auto_prune: bool
    appstream: bool = False
    storage: str | None = None


def fetch_project_settings(frontend: FrontendClient, project: Project) -> ProjectSettings:
    """Raise RequestRejectedError if the frontend does not show the project."""
    query = urlencode({"ownername": project.owner, "projectname": project.name})
    try:
        return ProjectSettings.model_validate(json.loads(frontend.download(f"/api_3/project?{query}")))
    except ValueError:
        raise FrontendError(f"cannot parse the frontend's description of {project.main}") from None
