"""Listing, adding and removing chroots."""

from typing import Annotated

from fastapi import APIRouter, Path

from rpmsmith_backend.api.audit_draft import describe_change
from rpmsmith_backend.api.authentication import OPERATOR_ONLY, Reader
from rpmsmith_backend.api.context import SharedContext
from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import CHROOT
from rpmsmith_backend.projects.private_repositories import parse_private_url
from rpmsmith_backend.responses import ChrootInfo
from rpmsmith_backend.scheduling.routing import Router
from rpmsmith_backend.store import chroot_registry

router = APIRouter(tags=["chroots"])


@router.get("/chroots")
def list_chroots(context: SharedContext, reader: Reader) -> list[ChrootInfo]:
    """List the chroots that a pool serves.

    Their URLs are shown without credentials, and a private project's only to its owner.
    """

    def is_visible(url: str) -> bool:
        try:
            location = parse_private_url(context.installation, url)
        except BadRequest:
            return reader.is_operator
        return not location or reader.has_owner(location[0].owner)

    with context.database.begin_read() as session:
        chroots = Router(session).list_chroots()
    return [{**chroot, "repos": list(filter(is_visible, chroot["repos"]))} for chroot in chroots]


@router.post("/chroots", status_code=201, dependencies=OPERATOR_ONLY)
def add_chroot(definition: ChrootDefinition, context: SharedContext) -> ChrootInfo:
    """Define a chroot, or override a built-in one. Builds can use it immediately."""
    describe_change(target=f"/chroots/{definition.name}")
    with context.begin_change() as session:
        chroot_registry.add_chroot(session, definition)
        chroot_router = Router(session)
        chroot_router.check_chroot(definition.name, [])
        return next(chroot for chroot in chroot_router.list_chroots() if chroot["name"] == definition.name)


@router.delete("/chroots/{name}", status_code=204, dependencies=OPERATOR_ONLY)
def remove_chroot(name: Annotated[str, Path(pattern=f"^{CHROOT}$")], context: SharedContext) -> None:
    """Remove an added chroot's definition. Its packages stay published."""
    with context.begin_change() as session:
        chroot_registry.remove_chroot(session, name)
