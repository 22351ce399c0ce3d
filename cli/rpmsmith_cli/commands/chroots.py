"""`chroot`."""

import dataclasses
from argparse import Namespace
from pathlib import Path

from rpmsmith_backend.chroots.definition import ChrootDefinition, read_public_keys
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.responses import ChrootInfo
from rpmsmith_cli.arguments import parse_define, parse_repository
from rpmsmith_cli.connection import create_client, load_installation, substitute_missing_state_dir
from rpmsmith_cli.display import print_json, print_table


def list_chroots(options: Namespace) -> None:
    with substitute_missing_state_dir(options) as is_temporary:
        chroots = _list_initial_chroots(options) if is_temporary else create_client(options).list_chroots()
    if options.json:
        print_json(chroots)
    else:
        chroots.sort(key=lambda chroot: chroot["source"] == "built-in")
        print_table(("NAME", "SOURCE"), ((chroot["name"], chroot["source"]) for chroot in chroots))


def _list_initial_chroots(options: Namespace) -> list[ChrootInfo]:
    """Start no daemon, since it would outlive the temporary state directory."""
    from rpmsmith_backend.scheduling.routing import Router
    from rpmsmith_backend.store import schema
    from rpmsmith_backend.store.database import Database

    installation = load_installation(options)
    config = dataclasses.replace(installation.config, database_url=None)
    database = Database(dataclasses.replace(installation, config=config))
    try:
        with database.begin_write() as session:
            schema.migrate(session)
            return Router(session).list_chroots()
    finally:
        database.engine.dispose()


def add_chroot(options: Namespace) -> None:
    from rpmsmith_buildroot.signatures import load_verifier

    keys = []
    for path in map(Path, options.gpgkeys):
        try:
            keys.append(read_public_keys(path))
            load_verifier((keys[-1],))
        except ValueError as error:
            raise BadRequest(f"--gpgkey {error}") from None
        except RuntimeError as error:
            raise BadRequest(f"--gpgkey {path} is not a usable public key: {error}") from None
    repos, defines = list(map(parse_repository, options.repos)), dict(map(parse_define, options.defines))
    create_client(options).add_chroot(ChrootDefinition(options.name, repos, keys, options.base, defines))
    print(f"Chroot {options.name} is added; build for it with `rpmsmith build -r {options.name}`")


def remove_chroot(options: Namespace) -> None:
    create_client(options).remove_chroot(options.name)
    print(f"Chroot {options.name} is removed")
