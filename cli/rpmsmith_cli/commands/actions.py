"""`action list` and `action retry`."""

import time
from argparse import Namespace

from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json, print_table


def list_actions(options: Namespace) -> None:
    actions = create_client(options).list_actions()
    if options.json:
        print_json(actions)
        return
    rows = (
        (
            str(action["id"]),
            str(action["frontend_id"] or ""),
            action["kind"],
            action["project"] or "",
            action["state"],
            time.strftime("%Y-%m-%d %H:%M", time.localtime(action["created_at"])),
            " ".join((action["error"] or action["waiting"] or "").split()),
        )
        for action in actions
    )
    print_table(("ID", "FRONTEND ID", "KIND", "PROJECT", "STATE", "CREATED", "NOTE"), rows)


def retry_action(options: Namespace) -> None:
    actions = create_client(options).retry_action(options.id, frontend=options.frontend)
    if options.json:
        print_json(actions)
    else:
        print(f"Action {options.id} has succeeded")
