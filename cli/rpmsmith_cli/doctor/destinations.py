"""Checks of the destinations in the `[[publish]]` tables."""

from collections.abc import Iterator
from functools import partial

from rpmsmith_backend.config.destination_selection import is_withheld
from rpmsmith_backend.config.destinations import Destination
from rpmsmith_backend.config.installation import Installation
from rpmsmith_cli.doctor.check import Check
from rpmsmith_worker.builders.health import CheckWarning
from rpmsmith_worker.results.publishing.publisher import open_store, read_destination_record

REMEDY = "correct its [[publish]] table, or the AWS_* variables of the daemon and of this command"


def list_checks(installation: Installation) -> Iterator[Check]:
    for destination in installation.config.publish:
        yield Check(
            f"destination {destination.destination}",
            partial(_check_destination, installation, destination),
            REMEDY,
        )


def _check_destination(installation: Installation, destination: Destination) -> str:
    file = read_destination_record(open_store(installation, destination), destination.project)
    if is_withheld(installation, destination):
        raise CheckWarning(
            f"{destination.project} is private, so it is not published", "set allow_private = true"
        )
    return f"holds {destination.project}" if file.stored else "is readable, and holds no project yet"
