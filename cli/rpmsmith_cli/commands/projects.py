"""The `project` and `prune` commands."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterator

from rpmsmith_backend.errors import BadRequest, RpmsmithError, Unavailable
from rpmsmith_backend.names import Project, format_evr
from rpmsmith_backend.request import MAX_BODY_SIZE
from rpmsmith_backend.responses import ActionInfo, ProjectInfo
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_cli.client import Client
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json, print_table


def list_projects(options: Namespace) -> None:
    projects = list(create_client(options).list_projects())
    if options.json:
        print_json(projects)
        return
    rows = (
        (
            project["name"],
            project["origin"],
            _format_visibility(project),
            project["builds"],
            " ".join(project["chroots"]),
        )
        for project in projects
    )
    print_table(("PROJECT", "ORIGIN", "VISIBILITY", "BUILDS", "CHROOTS"), rows)


def show_project(options: Namespace) -> None:
    project = create_client(options).get_project(options.project)
    if options.json:
        print_json(project)
        return
    print(f"{project['name']} is {_format_visibility(project)}. Builds: {project['builds']}")
    if project["repositories"]:
        print(f"Key: {project['key_url']}\n")
        rows = (
            (each["chroot"] + "/devel" * each["devel"], each["repo_file_url"])
            for each in project["repositories"]
        )
        print_table(("REPOSITORY", "FILE"), rows)


def list_packages(options: Namespace) -> None:
    packages = create_client(options).list_packages(
        options.project, options.chroot, name=options.name, latest=options.latest, devel=options.devel
    )
    if options.json:
        print_json(list(packages))
        return
    rows = (
        (
            rpm["chroot"],
            rpm["name"],
            format_evr(rpm["epoch"] or None, rpm["version"], rpm["release"]),
            rpm["arch"],
        )
        for rpm in packages
    )
    print_table(("CHROOT", "NAME", "VERSION", "ARCH"), rows)


def set_visibility(options: Namespace) -> None:
    client = create_client(options)
    client.set_visibility(options.project, private=options.private)
    project = client.get_project(options.project)
    print(f"{project['name']} is {_format_visibility(project)}, at {project['url']}")


def _format_visibility(project: ProjectInfo) -> str:
    return "private" if project["private"] else "public"


def fork_project(options: Namespace) -> None:
    request = {"destination": options.destination} | ({"public": True} if options.public else {})
    action = create_client(options).act("POST", f"{_get_api_path(options.project)}/fork", request)
    print(f"Copied {action['result']['copied']} RPMs from {options.project} to {options.destination}")


def delete_project(options: Namespace) -> None:
    create_client(options).act("DELETE", _get_api_path(options.project), chroot=options.chroot)
    print(
        f"{options.chroot} of {options.project} is deleted"
        if options.chroot
        else f"{options.project} is deleted"
    )


def regenerate_repositories(options: Namespace) -> None:
    request = {"chroot": options.chroot, "devel": options.devel, "appstream": options.appstream}
    create_client(options).act("POST", f"{_get_api_path(options.project)}/regenerate", request)
    print(f"The repodata of {options.project} is regenerated")


def set_comps(options: Namespace) -> None:
    path = f"{_get_api_path(options.project)}/chroots/{options.chroot}/comps"
    if options.file is None:
        create_client(options).act("DELETE", path)
        print(f"{options.chroot} of {options.project} has no package groups now")
        return
    try:
        with open(options.file, "rb") as file:
            content = file.read(MAX_BODY_SIZE + 1)
    except OSError as error:
        raise BadRequest(f"{options.file}: {error.strerror}") from None
    if len(content) > MAX_BODY_SIZE:
        raise BadRequest(f"{options.file} is larger than {MAX_BODY_SIZE >> 20} MiB")
    create_client(options).act("PUT", path, content=content)
    print(f"{options.chroot} of {options.project} has the package groups of {options.file}")


def branch_chroot(options: Namespace) -> None:
    request = {"source": options.source, "destination": options.destination}
    action = create_client(options).act("POST", f"{_get_api_path(options.project)}/branch", request)
    print(f"{options.destination} shares {action['result']['copied']} RPMs with {options.source}")


def prune_projects(options: Namespace) -> int:
    if options.jobs < 1:
        raise BadRequest(f"--jobs should be at least 1, not {options.jobs}")
    client, removed, exit_code = create_client(options), [], 0
    for name, outcome in _run_prune_actions(client, options):
        if isinstance(outcome, RpmsmithError):
            if options.project or type(outcome) in (BadRequest, Unavailable):  # not specific to this project
                raise outcome
            exit_code = 1
            _print_warning(f"{name}: {outcome}")
            continue
        if exemption := outcome["result"]["exempt"]:
            _print_warning(f"{name} keeps its packages: {exemption}")
        removed += outcome["result"]["removed"]
        for path in () if options.json else outcome["result"]["removed"]:
            print("Would remove" if options.dry_run else "Removed", escape_control_characters(path))
    if options.json:
        print_json({"dry_run": options.dry_run, "removed": removed})
    elif not removed:
        print("Nothing to prune")
    return exit_code


def _run_prune_actions(
    client: Client, options: Namespace
) -> Iterator[tuple[str, ActionInfo | RpmsmithError]]:
    """Yield each project's outcome in the order of the names, with up to `options.jobs` actions queued."""
    request = {"days": options.days, "dry_run": options.dry_run, "finalized": options.finalized}
    names = deque([options.project] if options.project else (each["name"] for each in client.list_projects()))
    queued = deque[tuple[str, ActionInfo]]()
    while names or queued:
        try:
            if names and len(queued) < options.jobs:
                name = names.popleft()
                queued.append((name, client.call("POST", f"{_get_api_path(name)}/prune", request)))
            else:
                name, action = queued.popleft()
                yield name, client.wait_for_action(action)
        except RpmsmithError as error:
            yield name, error


def _print_warning(text: str) -> None:
    print(f"rpmsmith: {escape_control_characters(text)}", file=sys.stderr)


def _get_api_path(project: str) -> str:
    return f"/projects/{Project.parse(project)}"
