"""`token`."""

from argparse import Namespace

from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json, print_table


def create_token(options: Namespace) -> None:
    print(
        create_client(options).create_token(options.name, options.owners, read_only=options.read_only)[
            "secret"
        ]
    )


def list_tokens(options: Namespace) -> None:
    tokens = create_client(options).tokens()
    if options.json:
        print_json(tokens)
    else:
        rows = (
            (token["name"], ", ".join(token["owners"]) or "all", "read" if token["read_only"] else "write")
            for token in tokens
        )
        print_table(("NAME", "OWNERS", "ACCESS"), rows)


def revoke_token(options: Namespace) -> None:
    create_client(options).revoke_token(options.name)
    print(f"Token {options.name} is revoked")
