"""The `sign` and `key` commands. Only signing a whole project again needs the daemon."""

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rpmsmith_backend.errors import BadRequest, Conflict
from rpmsmith_backend.names import Project
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_cli.connection import create_client, get_daemon_url, load_installation
from rpmsmith_cli.local_database import record_change, write_database
from rpmsmith_cli.local_results import open_results_tree
from rpmsmith_signer.certificate import list_key_ids
from rpmsmith_signer.errors import SignerError
from rpmsmith_signer.keys import Key
from rpmsmith_signer.secret_key import MAX_SECRET_SIZE, read_secret_key
from rpmsmith_signer.trusted_keys import TrustedKeys
from rpmsmith_worker.results.disk_repository import DiskRepository
from rpmsmith_worker.results.results_tree import ResultsTree
from rpmsmith_worker.results.signed_copies import get_original_href


class ServedFile(NamedTuple):
    directory: Project
    chroot: str
    href: str


def sign_rpms(options: Namespace) -> int:
    project, paths = Project.parse(options.project), [Path(name) for name in dict.fromkeys(options.rpms)]
    installation, target = load_installation(options), " ".join(path.name for path in paths)
    with record_change(installation, "sign", project, target), open_results_tree(installation) as tree:
        served = _locate_served_files(tree, project, paths)
        key = tree.get_key(project)
        listed = _select_listed_files(tree, served)
        trusted = TrustedKeys(key.armored.encode())
        for path in listed:
            if not trusted.is_rpm_signed(path):
                raise BadRequest(
                    f"{path} is listed in a repository, and signing would change its checksum: "
                    f"run `rpmsmith key resign -p {project.main}`"
                )
        errors = tree.signer.sign_rpms(key, [path for path in paths if path not in served])
        # A client may be downloading a file in the results tree, so it is replaced atomically.
        errors |= tree.signer.sign_rpms(key, [path for path in served if path not in listed], in_place=False)
    for error in errors.values():
        print(f"rpmsmith: {escape_control_characters(str(error))}", file=sys.stderr)
    print(f"Signed {len(paths) - len(errors)} of {len(paths)} RPMs with key {key.fingerprint}")
    return 2 if errors else 0


def _locate_served_files(tree: ResultsTree, project: Project, paths: list[Path]) -> dict[Path, ServedFile]:
    """Return the `paths` that are in the results tree. Raise BadRequest if one is another project's."""
    served = {}
    directories = {(each.owner, each.dirname): each for each in tree.layout.list_project_directories(project)}
    for path in paths:
        if (parts := tree.layout.locate_path(path)) is not None:
            if len(parts) < 3 or not (directory := directories.get((parts[0], parts[1]))):
                raise BadRequest(
                    f"{path} is not among the results of {project}; clients there trust another key"
                )
            served[path] = ServedFile(directory, parts[2], "/".join(parts[3:]))
    return served


def _select_listed_files(tree: ResultsTree, served: dict[Path, ServedFile]) -> set[Path]:
    listed_hrefs = {
        location: DiskRepository(tree, *location).list_hrefs()
        for location in {(file.directory, file.chroot) for file in served.values() if file.href}
    }
    return {
        path
        for path, file in served.items()
        if file.href and get_original_href(file.href) in listed_hrefs[file.directory, file.chroot]
    }


def list_keys(options: Namespace) -> None:
    from rpmsmith_cli.display import print_json, print_table

    with open_results_tree(load_installation(options)) as tree:
        keys = sorted(tree.signer.keys(), key=lambda key: key.project)
    rows = [
        (key.project, key.fingerprint, key.expires and key.expires.isoformat(), key.user_id) for key in keys
    ]
    if options.json:
        print_json(
            [dict(zip(("project", "fingerprint", "expires", "user_id"), row, strict=True)) for row in rows]
        )
    else:
        print_table(
            ("PROJECT", "FINGERPRINT", "EXPIRES"), ((*row[:2], (row[2] or "never")[:10]) for row in rows)
        )


def export_key(options: Namespace) -> None:
    project = Project.parse(options.project)
    if get_daemon_url(options):
        print(create_client(options).call("GET", f"/projects/{project}/key"), end="")
        return
    with open_results_tree(load_installation(options)) as tree:
        print(tree.get_key(project, create=False).armored, end="")


def extend_key(options: Namespace) -> None:
    project = Project.parse(options.project)
    installation = load_installation(options)
    with (
        record_change(installation, "extend_key", project, f"/projects/{project}/key"),
        open_results_tree(installation) as tree,
    ):
        key = tree.signer.extend(str(project.main))
        tree.refresh_pubkeys(project)
    print(
        f"Key {key.fingerprint} " + (f"now expires on {key.expires:%F}" if key.expires else "never expires")
    )


def rotate_key(options: Namespace) -> None:
    _run_resign_action(options, Project.parse(options.project), rotate=True)


def resign_project(options: Namespace) -> None:
    _run_resign_action(options, Project.parse(options.project), rotate=False)


def import_key(options: Namespace) -> None:
    from rpmsmith_backend.projects.key_messages import announce_key, store_previous_key  # slow to import

    project = Project.parse(options.project).main
    installation = load_installation(options)
    with (
        record_change(installation, "import_key", project, f"/projects/{project}/key"),
        open_results_tree(installation) as tree,
    ):
        try:
            with open(0 if options.file == "-" else options.file, "rb") as file:
                secret = file.read(MAX_SECRET_SIZE + 1)
            key = read_secret_key(str(project), secret)
            needs_resigning = _is_new_to_clients(tree, project, key)
            if needs_resigning and key.expired:
                raise SignerError(f"it expired on {key.expires:%F}, and so cannot sign the RPMs of {project}")
            replaced = tree.find_replaced_fingerprint(project, key)
            write_database(installation, lambda session: store_previous_key(session, project, replaced))
            # The daemon activates a pending key once it has published it and no build is running.
            tree.signer.import_key(str(project), secret, pending=needs_resigning)
        except (OSError, SignerError) as error:
            raise BadRequest(f"cannot import {options.file}: {error}") from None
        if not needs_resigning:
            tree.refresh_pubkeys(project)
            write_database(installation, lambda session: announce_key(session, project, key.fingerprint))
        elif _run_resign_action(options, project, rotate=False) != key.fingerprint:
            raise Conflict(f"another command changed the key of {project} during the import")
        print(f"Key {key.fingerprint} is now the key of {project}")


def _is_new_to_clients(tree: ResultsTree, project: Project, key: Key) -> bool:
    """Return whether the project has published under another key, other subkeys, or no key."""
    trusted = tree.list_published_keys(project)
    with suppress(SignerError):
        current = tree.signer.key(str(project))
        has_same_subkeys = list_key_ids(current.armored) == list_key_ids(key.armored)
        trusted.append(frozenset([current.fingerprint] if has_same_subkeys else ()))
    return bool(tree.layout.list_project_directories(project)) and not (
        trusted and all(key.fingerprint in each for each in trusted)
    )


def _run_resign_action(options: Namespace, project: Project, *, rotate: bool) -> str:
    """Return the fingerprint of the key that signed."""
    result = create_client(options).act("POST", f"/projects/{project.main}/resign", rotate=rotate)["result"]
    print(f"Signed {result['signed']} RPMs with key {result['fingerprint']}, which clients have to import")
    if not result.get("complete", True):
        print("Clients may hold earlier repodata, so the daemon replaces the previous files and key later")
    return str(result["fingerprint"])
