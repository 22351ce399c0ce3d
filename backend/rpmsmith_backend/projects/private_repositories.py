"""How a build reads private repositories: its project's own, and those that its request names."""

import hmac
import secrets
from urllib.parse import unquote

from sqlalchemy.orm import Session

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import Unauthorized
from rpmsmith_backend.names import Project
from rpmsmith_backend.states import ACTIVE
from rpmsmith_backend.store.tables import Task
from rpmsmith_osutil.urls import has_url_prefix

PASSWORD_PREFIX = "task-"


def parse_private_url(installation: Installation, url: str) -> tuple[Project, str] | None:
    """Return the project directory and the rest of `url`, or None unless it is in the private tree."""
    base_url = installation.get_url(installation.private_results).removesuffix("/.")
    if not has_url_prefix(url, [base_url]):
        return None
    owner, _, rest = url.removeprefix(base_url).lstrip("/").partition("/")
    dirname, _, rest = rest.partition("/")
    return Project.parse(unquote(f"{owner}/{dirname}")), rest


def list_readable_scopes(task: Task) -> list[str]:
    return [task.scope, *task.record.get("private_scopes", ())]


def generate_secret() -> str:
    return secrets.token_hex(16)


def get_password(task: Task) -> str:
    """Return the password with which a builder downloads from `list_readable_scopes`, while the task runs."""
    return f"{PASSWORD_PREFIX}{task.id}-{task.record.get('secret', '')}"


def verify_password(session: Session, password: str) -> list[str]:
    """Return the projects that a result of `get_password` can read, or raise Unauthorized."""
    task_id = password.removeprefix(PASSWORD_PREFIX).partition("-")[0]
    task = session.get(Task, int(task_id)) if task_id.isdecimal() and len(task_id) < 19 else None
    is_valid = task and task.state in ACTIVE and "secret" in task.record
    if not (task and is_valid and hmac.compare_digest(password.encode(), get_password(task).encode())):
        raise Unauthorized("this token is unknown or revoked")
    return list_readable_scopes(task)
