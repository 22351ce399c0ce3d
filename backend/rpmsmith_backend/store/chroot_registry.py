"""The chroots that have a definition. A configured one overrides an added one, and both a built-in one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.chroots.builtin import load_builtin_chroots
from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.errors import Conflict, NotFound
from rpmsmith_backend.responses import ChrootSource
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_backend.store.database import get_installation, get_value, set_value
from rpmsmith_backend.store.tables import Task

ADDED_CHROOTS = "added chroots"


def load_definitions(session: Session) -> dict[ChrootSource, Mapping[str, ChrootDefinition]]:
    """Return the definitions of each source, in the order of precedence."""
    return {
        "configured": {chroot.name: chroot.definition for chroot in get_installation(session).config.chroots},
        "added": {name: ChrootDefinition(**fields) for name, fields in _read_added(session).items()},
        "built-in": load_builtin_chroots(),
    }


def find_definition(session: Session, name: str) -> ChrootDefinition | None:
    return next((each[name] for each in load_definitions(session).values() if name in each), None)


def add_chroot(session: Session, definition: ChrootDefinition) -> None:
    """Adding the same definition again has no effect."""
    name, added, fields = definition.name, _read_added(session), dataclasses.asdict(definition)
    _reject_configured(session, name)
    if added.get(name, fields) != fields:
        raise Conflict(f"chroot {name} has another definition: first run `rpmsmith chroot remove {name}`")
    set_value(session, ADDED_CHROOTS, {**added, name: fields})


def remove_chroot(session: Session, name: str) -> None:
    added = _read_added(session)
    if name not in added:
        _reject_configured(session, name)
        if name in load_builtin_chroots():
            raise Conflict(f"chroot {name} is built in, and cannot be removed")
        raise NotFound(f"no chroot named {name!r} has been added")
    unfinished = select(Task.build_id).where(Task.state.in_(UNFINISHED), Task.chroot == name)
    if build_id := session.scalar(unfinished.order_by(Task.build_id.desc()).limit(1)):
        if build_id < 0:
            raise Conflict(f"an evaluation still needs chroot {name}, or a build is ending: try again later")
        raise Conflict(f"build {build_id} still needs chroot {name}: cancel it or let it end first")
    set_value(session, ADDED_CHROOTS, {other: fields for other, fields in added.items() if other != name})


def _read_added(session: Session) -> dict[str, dict[str, Any]]:
    added: dict[str, dict[str, Any]] = get_value(session, ADDED_CHROOTS, {})
    return added


def _reject_configured(session: Session, name: str) -> None:
    if any(chroot.name == name for chroot in get_installation(session).config.chroots):
        raise Conflict(f"chroot {name} is defined by the configuration file: change it there")
