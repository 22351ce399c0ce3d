import pytest

from rpmsmith_cli.sources import downloads
from rpmsmith_cli.sources.package_resolver import PackageResolver
from rpmsmith_cli.sources.workspace import Workspace
from tests.support.mirror import Mirror


@pytest.fixture(autouse=True)
def isolate_client(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr(downloads, "RETRY_DELAYS", (0, 0))


@pytest.fixture
def site(tmp_path):
    """A web server for the files in `site.directory`."""
    (tmp_path / "site").mkdir()
    with Mirror(tmp_path / "site") as mirror:
        yield mirror


@pytest.fixture
def resolve():
    """Returns the locator of an argument of `build`, as a new command would create it."""

    def evaluate(locators):
        raise AssertionError(f"{locators[0].label} needs no builder")

    with Workspace() as workspaces:

        def resolve(location, lookaside=None, **options):
            workspace = workspaces.enter_context(Workspace(lookaside))
            return PackageResolver(workspace, **options).resolve(str(location), evaluate)

        yield resolve
