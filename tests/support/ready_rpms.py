"""Small unsigned RPMs, for `add`."""

from pathlib import Path
from tempfile import mkdtemp

from tests.support.distribution_repository import PackageSpec, build_rpm


def create_rpm(directory, name, version="1", *, content="", files=(), **keys):
    """Return the path of a new RPM that has /opt/NAME/content. `keys` are those of PackageSpec."""
    files = dict.fromkeys((f"/opt/{name}/content", *files), content or version)
    return build_rpm(PackageSpec(name, version, "1", files=files, **keys), Path(mkdtemp(dir=directory)), None)


def add_rpms(daemon, project, *rpms, **options):
    """Return the succeeded build that has added `rpms`."""
    build = daemon.client.wait(daemon.client.add(project, rpms, **options)["id"])
    assert build["state"] == "succeeded", build["tasks"][0]["reason"]
    return build


def list_problems(packages):
    """Map the name of each uninstallable package to its first problem."""
    return {package["name"]: package["problems"][0] for package in packages}
