"""Importing projects from the results tree into the `projects` table."""

import shutil

import pytest
from sqlalchemy import select

from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.config.settings import Config, Copr
from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import action_queue, catalog, ownership, views
from rpmsmith_backend.projects.action_types import CreateKey
from rpmsmith_backend.store import schema
from rpmsmith_backend.store.database import Database
from rpmsmith_backend.store.permissions import LOCAL
from rpmsmith_backend.store.tables import ProjectRow

URL = "http://frontend.invalid"  # never contacted
WITH_FRONTEND = Config(copr=Copr(URL, "password"), results_url=URL)


@pytest.fixture
def start_database(tmp_path):
    """Return a function that creates project directories, then imports them as the daemon does at startup."""
    databases = []

    def start(config, *directories):
        databases.append(database := Database(Installation(tmp_path, config)))
        for directory in directories:
            (database.installation.results / directory).mkdir(parents=True)
        database.write_with_retry(schema.migrate)
        catalog.import_projects(database)
        return database

    yield start
    for database in databases:
        database.engine.dispose()


def list_origins(database):
    page = database.read_with_retry(lambda session: views.list_projects(session, LOCAL, None, 1000))
    return {project["name"]: project["origin"] for project in page["projects"]}


def list_rows(database):
    return database.read_with_retry(
        lambda session: {str(row.project) for row in session.scalars(select(ProjectRow))}
    )


def claim_native(database, name):
    database.write_with_retry(lambda session: ownership.claim_native(session, Project.parse(name)))


def test_rows_follow_what_copr_backend_did_while_the_daemon_was_stopped(start_database, tmp_path):
    database = start_database(WITH_FRONTEND, "a/kept", "a/deleted")
    claim_native(database, "a/native")
    with database.begin_write() as session:
        ownership.claim_for_frontend(session, queued := Project("a", "queued"))
        action_queue.enqueue_action(session, CreateKey(queued), queued)
    shutil.rmtree(tmp_path / "results/a/deleted")

    database = start_database(WITH_FRONTEND, "a/new:pr:1", ".staging/1-1", "a/not a name")
    assert list_rows(database) == {"a/kept", "a/native", "a/new", "a/queued"}
    assert list_origins(database) == {"a/kept": "copr", "a/new": "copr"}
    for name in ("a/kept", "a/new", "a/queued"):
        with pytest.raises(Conflict, match="project of the Copr frontend"):
            claim_native(database, name)
    claim_native(database, "a/deleted")


def test_a_frontend_that_is_configured_later_gets_the_unclaimed_projects(start_database):
    database = start_database(Config(), "a/claimed", "a/unclaimed")
    claim_native(database, "a/claimed")
    assert list_origins(database) == {"a/claimed": "native", "a/unclaimed": "native"}
    assert list_origins(start_database(WITH_FRONTEND)) == {"a/claimed": "native", "a/unclaimed": "copr"}


def test_more_projects_than_one_batch_are_imported_and_listed_in_order(start_database):
    names = [f"owner{index % 2}/{index:03}" for index in range(2 * catalog.BATCH_SIZE + 1)]
    assert list(list_origins(start_database(Config(), *names))) == sorted(names)
