"""`cancel`, `delete`, `drain`, `resume` and `reload`."""

import time
from argparse import Namespace

from rpmsmith_backend.states import ACTIVE
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import StatusLine, print_build, print_json
from rpmsmith_cli.polling import wait_quietly


def cancel_build(options: Namespace) -> None:
    client = create_client(options)
    client.cancel(options.id)
    print_build(wait_quietly(client, options.id), as_json=options.json)


def delete_build(options: Namespace) -> None:
    create_client(options).delete(options.id)
    print(f"Build {options.id} is deleted")


def start_drain(options: Namespace) -> None:
    client, line = create_client(options), StatusLine()
    overview = client.call("POST", "/drain")
    while options.wait and (running_count := sum(overview["tasks"][state] for state in ACTIVE)):
        line.show(f"Tasks still running: {running_count}")
        time.sleep(0.5)
        overview = client.overview()
    line.clear()
    print("No task starts until `rpmsmith resume`")


def end_drain(options: Namespace) -> None:
    create_client(options).call("POST", "/resume")
    print("Tasks start again")


def reload_config(options: Namespace) -> None:
    result = create_client(options, starts_daemon=False).reload_config()
    if options.json:
        print_json(result)
        return
    print(f"Applied: {', '.join(result['applied']) or 'no change'}")
    if result["restart_required"]:
        print(f"These changes need a restart: {', '.join(result['restart_required'])}")
