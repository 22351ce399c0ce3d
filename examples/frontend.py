"""A minimal frontend: upload, submit, show the log, and report the result.

RPMSMITH_URL=http://127.0.0.1:8080 RPMSMITH_TOKEN=... python examples/frontend.py acme/tools hello.src.rpm
"""

import os
import sys
from functools import partial
from pathlib import Path

from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_cli.client import Client


def run_build(client: Client, project: str, file: Path) -> bool:
    with file.open("rb") as content:
        upload = client.upload(iter(partial(content.read, 2**20), b""), filename=file.name)
    submitted_build = client.submit(BuildRequest(project, upload["id"], [Variant(file.name)]))
    for chunk in client.log(
        submitted_build["id"], submitted_build["tasks"][0]["chroot"], "builder", follow=True
    ):
        sys.stderr.buffer.write(chunk)
        sys.stderr.buffer.flush()
    finished_build = client.wait(submitted_build["id"])
    for task in finished_build["tasks"]:
        print(
            task["chroot"], task["state"], task["reason"]["message"] if task["reason"] else task["result_url"]
        )
    return finished_build["state"] == "succeeded"


if __name__ == "__main__":
    try:
        client = Client(os.environ["RPMSMITH_URL"], os.environ["RPMSMITH_TOKEN"])
        sys.exit(0 if run_build(client, sys.argv[1], Path(sys.argv[2])) else 1)
    except RpmsmithError as error:
        sys.exit(str(error))
