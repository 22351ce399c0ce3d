"""Where a frontend's project is stored."""

from rpmsmith_backend.copr.frontend import FrontendClient, FrontendError, RequestRejectedError
from rpmsmith_backend.copr.project_settings import fetch_project_settings
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog, ownership
from rpmsmith_backend.states import Origin
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.tables import Storage
from rpmsmith_osutil.errors import DependencyUnavailable

# Tasks and actions have the number, and the public API has the name.
STORAGES: dict[int | str, Storage] = {
    0: Storage.DISK,
    "backend": Storage.DISK,
    1: Storage.PULP,
    "pulp": Storage.PULP,
}


def parse_storage(value: object) -> Storage | None:
    """Return None if the frontend has named no storage."""
    if value is None:
        return None
    if not isinstance(value, int | str) or value not in STORAGES:
        raise BadRequest(f"the project has the unknown storage {value!r:.50}")
    return STORAGES[value]


def fetch_storage(database: Database, project: Project) -> Storage:
    """The row's value is not enough: it is only a default for a project that copr-backend has stored."""
    config = database.installation.config
    origin, stored = database.read_with_retry(
        lambda session: (ownership.get_origin(session, project), catalog.get_storage(session, project))
    )
    if not config.pulp or not config.copr or origin is Origin.NATIVE:
        return stored
    try:
        return parse_storage(fetch_project_settings(FrontendClient(config.copr), project).storage) or stored
    except RequestRejectedError:  # the project has been deleted
        return stored
    except FrontendError as error:
        raise DependencyUnavailable(f"the frontend cannot name the storage of {project}: {error}") from None
