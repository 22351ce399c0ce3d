"""`provenance`."""

from argparse import Namespace
from typing import Any

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.states import State
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_cli.arguments import select_tasks
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json, print_table


def show_provenance(options: Namespace) -> None:
    client = create_client(options)
    tasks = select_tasks(client.build(options.id), options.chroot)
    chroots = [task["chroot"] for task in tasks if task["state"] == State.SUCCEEDED] or [tasks[0]["chroot"]]
    if len(chroots) > 1:
        raise BadRequest(
            f"build {options.id} has a statement for each of {', '.join(chroots)}: name one with -r"
        )
    statement = client.get_provenance(options.id, chroots[0])
    if options.json:
        print_json(statement)
        return
    dependencies = statement["predicate"]["buildDefinition"]["resolvedDependencies"]
    print_table(("ROLE", "NAME", "DIGEST"), map(_format_row, [*statement["subject"], *dependencies]))


def _format_row(descriptor: dict[str, Any]) -> tuple[str, str, str]:
    annotations = descriptor["annotations"]
    name = descriptor.get("name") or descriptor.get("uri", "a local checkout")
    return (
        annotations.get("role", "output"),
        escape_control_characters(name) + " (with uncommitted changes)" * annotations.get("dirty", False),
        " ".join(f"{algorithm}:{value}" for algorithm, value in descriptor.get("digest", {}).items()),
    )
