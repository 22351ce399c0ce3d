"""Which destinations a request to publish means, and whether its sender may use them."""

from dataclasses import replace
from pathlib import Path

from rpmsmith_backend.config.destinations import Destination, normalize_location
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.errors import BadRequest, Conflict, Forbidden
from rpmsmith_backend.names import Project
from rpmsmith_backend.request import PublishRequest


def list_configured(installation: Installation, project: Project) -> list[Destination]:
    return [each for each in installation.config.publish if each.project == str(project)]


def is_withheld(installation: Installation, destination: Destination) -> bool:
    """Whether the project is private, and nobody has allowed `destination` to receive it."""
    return not destination.allow_private and installation.layout.is_private(
        Project.parse(destination.project)
    )


def select_destinations(
    installation: Installation, project: Project, request: PublishRequest, *, is_local: bool
) -> list[Destination]:
    """Without `is_local`, the sender has only a token, and may not choose where the daemon writes."""
    destinations = list_configured(installation, project)
    if request.destination is not None:
        location = normalize_location(request.destination, Path("/"))
        destinations = [each for each in destinations if each.destination == location]
        if not destinations and not is_local:
            raise Forbidden(
                f"a token can publish only to a destination that a [[publish]] table names for {project}; "
                "for another one, run `rpmsmith publish` on the daemon's host"
            )
        destinations = destinations or [Destination(str(project), location)]
    elif not destinations:
        raise BadRequest(f"no [[publish]] table names {project}: pass a directory or s3://BUCKET/PREFIX")
    if request.public_url is not None and len(destinations) > 1:
        raise BadRequest(f"{project} has several destinations: name the one that has this public URL")
    if not is_local and (request.public_url is not None or request.allow_private):
        raise Forbidden("a token cannot set public_url or allow_private: the [[publish]] table does")
    destinations = [_apply_request(each, request) for each in destinations]
    if any(is_withheld(installation, each) for each in destinations):
        raise Conflict(
            f"{project} is private, and anyone who can read the destination would get its packages: "
            "pass --allow-private, or set allow_private in its [[publish]] table"
        )
    return destinations


def _apply_request(destination: Destination, request: PublishRequest) -> Destination:
    return replace(
        destination,
        public_url=destination.public_url if request.public_url is None else request.public_url,
        grace_period=destination.grace_period if request.grace_period is None else request.grace_period,
        allow_private=destination.allow_private or request.allow_private,
    ).normalize(Path("/"))
