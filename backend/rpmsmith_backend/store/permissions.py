"""What the sender of a request may read and change."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, SQLColumnExpression, select, true
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import Forbidden
from rpmsmith_backend.store.tables import ProjectRow


@dataclass(frozen=True)
class Permissions:
    owners: tuple[str, ...] | None  # None: every owner
    token_name: str | None = None
    is_read_only: bool = False

    @property
    def is_local(self) -> bool:
        """Whether the request came over the private socket, without a token."""
        return self == LOCAL

    @property
    def is_operator(self) -> bool:
        return self.owners is None

    def has_owner(self, owner: str) -> bool:
        return self.owners is None or owner in self.owners

    def require_owner(self, owner: str) -> None:
        if not self.has_owner(owner):
            raise Forbidden(f"this token is for {', '.join(self.owners or ())}, not for {owner}")

    def require_operator(self, operation: str = "this request") -> None:
        if not self.is_operator:
            raise Forbidden(f"{operation} needs a token that is not limited to owners")

    def can_read(self, session: Session, scope: str) -> bool:
        """Whether the project `scope`, which is OWNER/NAME without a suffix, is visible."""
        return self.has_owner(scope.partition("/")[0]) or is_public(session, scope)

    def filter_readable(self, scope: SQLColumnExpression[str]) -> ColumnElement[bool]:
        """Return `can_read` as an SQL condition on the column `scope`."""
        if self.owners is None:
            return true()
        names = select(ProjectRow.owner + "/" + ProjectRow.name)
        return scope.not_in(names.where(ProjectRow.is_private, ProjectRow.owner.not_in(self.owners)))


def is_public(session: Session, scope: str) -> bool:
    owner, _, name = scope.partition("/")
    return not ((row := session.get(ProjectRow, (owner, name))) and row.is_private)


LOCAL = Permissions(None)
ANONYMOUS = Permissions((), is_read_only=True)
