"""API tokens. Only their digests are stored."""

import hashlib
import logging
import os
import secrets
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import Conflict, NotFound, Unauthorized
from rpmsmith_backend.store.database import get_installation, get_value, set_value
from rpmsmith_backend.store.tables import Token
from rpmsmith_osutil.files import write_atomically

log = logging.getLogger(__name__)


def create_token(session: Session, name: str, owners: list[str], *, is_read_only: bool = False) -> str:
    if session.get(Token, name):
        raise Conflict(f"a token named {name} already exists")
    secret = secrets.token_hex(32)
    session.add(Token(name=name, digest=_hash_secret(secret), owners=owners, is_read_only=is_read_only))
    return secret


def create_initial_token(session: Session) -> None:
    """Create the operator's token, only once, so that a restart does not undo its revocation."""
    if not get_value(session, "first token made"):
        set_value(session, "first token made", True)
        with write_atomically(get_installation(session).state_dir / "api-token", 0o600) as file:
            file.write(f"{create_token(session, 'admin', [])}\n".encode())


def revoke_token(session: Session, name: str) -> None:
    if not (token := session.get(Token, name)):
        raise NotFound(f"there is no token named {name}")
    session.delete(token)
    try:
        with get_installation(session).revocation_log.open("a") as file:
            file.write(f"{token.digest}\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:  # a full disk must not prevent the revocation
        log.warning("A restore may make token %s valid again: %s", name, error)


def reapply_revocations(session: Session) -> tuple[list[str], list[str]]:
    """Delete the restored tokens that the revocation log lists. Return their names, and those of the rest."""
    digests, revoked_names, valid_names = "", list[str](), list[str]()
    with suppress(FileNotFoundError):
        digests = get_installation(session).revocation_log.read_text(errors="replace")
    for token in session.scalars(select(Token).order_by(Token.name)).all():
        if token.digest in digests:
            session.delete(token)
            revoked_names.append(token.name)
        else:
            valid_names.append(token.name)
    return revoked_names, valid_names


def get_token(session: Session, secret: str) -> Token:
    token = session.scalar(select(Token).filter_by(digest=_hash_secret(secret)))
    if not token:
        raise Unauthorized("this token is unknown or revoked")
    return token


def _hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
