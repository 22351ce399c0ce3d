"""The `publish` command. A named destination is written by this process, with the user's own credentials."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from rpmsmith_backend.config.destination_selection import select_destinations
from rpmsmith_backend.config.destinations import normalize_location
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import Unavailable
from rpmsmith_backend.formatting import format_size
from rpmsmith_backend.names import Project
from rpmsmith_backend.request import PublishRequest
from rpmsmith_backend.responses import PublishedChroot, PublishResult
from rpmsmith_cli.connection import create_client, get_daemon_url, load_installation
from rpmsmith_cli.display import print_json
from rpmsmith_cli.local_database import record_change, write_database
from rpmsmith_osutil.errors import DependencyUnavailable


def publish_project(options: Namespace) -> None:
    project = Project.parse(options.project)
    location = None if options.destination is None else normalize_location(options.destination, Path.cwd())
    settings = {
        name: getattr(options, name) for name in ("public_url", "grace_period", "allow_private", "repair")
    }
    if location is None or get_daemon_url(options):
        results = create_client(options).publish_project(str(project), location, **settings)
    else:
        results = _publish_directly(load_installation(options), project, PublishRequest(location, **settings))
    if options.json:
        print_json({"destinations": results})
        return
    for result in results:
        print(f"{project} is published to {result['destination']}")
        for chroot in result["chroots"]:
            print(f"  {chroot['chroot']}: {_describe_chroot(chroot)}")


def _publish_directly(
    installation: Installation, project: Project, request: PublishRequest
) -> list[PublishResult]:
    from rpmsmith_cli.local_results import open_results_tree  # slow to import
    from rpmsmith_worker.results.publishing.publisher import Publisher, require_repositories

    with (
        record_change(
            installation, "publish", project, f"/projects/{project}/publish to {request.destination}"
        ),
        open_results_tree(installation) as tree,
    ):
        require_repositories(tree.layout, project)
        (destination,) = select_destinations(installation, project, request, is_local=True)
        try:
            return [
                Publisher(
                    tree, destination, partial(_announce_switch, installation), repair=request.repair
                ).publish()
            ]
        except DependencyUnavailable as error:
            raise Unavailable(f"{error}; run the command again to continue") from None


def _announce_switch(installation: Installation, project: Project, published: PublishedChroot) -> None:
    from rpmsmith_backend.projects.destination_messages import announce_switch  # slow to import

    write_database(installation, partial(announce_switch, project=project, published=published))


def _describe_chroot(chroot: PublishedChroot) -> str:
    if chroot["repository_url"] is None:
        return "withdrawn"
    sent = f"sent {chroot['uploaded_packages']} RPMs, {format_size(chroot['uploaded_bytes'])} in all"
    deleted = f", deleted {chroot['deleted_files']} old files" * bool(chroot["deleted_files"])
    return f"{sent if chroot['changed'] else 'up to date'}{deleted}\n    {chroot['repo_file_url']}"
