"""`events`."""

import json
import time
from argparse import Namespace

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_json


def list_events(options: Namespace) -> None:
    client = create_client(options)
    if options.broker is not None and not options.resend:
        raise BadRequest("--broker needs --resend")
    if options.resend:
        resent = client.resend(options.after, options.build, options.broker)
        print_json(resent) if options.json else print(f"Messages queued again: {resent['count']}")
        return
    event_stream = (client.follow_events if options.follow else client.events)(options.after, options.build)
    if options.json and not options.follow:
        # Print the array incrementally, since there may be millions of events.
        separator = "["
        for event in event_stream:
            print(separator, json.dumps(event), sep="\n", end="")
            separator = ","
        print("[]" if separator == "[" else "\n]")
        return
    for event in event_stream:
        timestamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["created_at"]))
        description = escape_control_characters(event["body"]["what"])
        line = (
            f"{event['sequence']}  {timestamp}  {event['topic']:<27}  {event['delivery']:<8}  {description}"
        )
        print(json.dumps(event) if options.json else line, flush=options.follow)
