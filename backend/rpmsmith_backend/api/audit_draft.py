"""The audit entry of the current request, which its handler completes."""

from contextvars import ContextVar
from dataclasses import dataclass

from sqlalchemy.orm import Session
from starlette.types import Scope

from rpmsmith_backend.names import Project
from rpmsmith_backend.states import UNFINISHED
from rpmsmith_backend.store import audit
from rpmsmith_backend.store.tables import Action


@dataclass
class AuditDraft:
    request_scope: Scope
    token_name: str | None
    target: str
    project: Project | None = None
    pending_action_id: int | None = None
    is_stored: bool = False

    def store(self, session: Session, error_status: int | None = None) -> None:
        target, action_id = self.target, None if error_status else self.pending_action_id
        if error_status:
            outcome = audit.REJECTED if error_status < 500 else audit.FAILED
        else:
            outcome = audit.PENDING if action_id else audit.SUCCEEDED
            if query := self.request_scope["query_string"].decode("latin-1"):  # it has only known parameters
                target += f"?{query}"
        audit.add_entry(
            session,
            route.name if (route := self.request_scope.get("route")) else self.request_scope["method"],
            target,
            outcome,
            token_name=self.token_name,
            scope=str(self.project.main) if self.project else None,
            status=error_status,
            action_id=action_id,
        )


CURRENT_DRAFT = ContextVar[AuditDraft | None]("audit draft", default=None)


def describe_change(
    *, project: Project | None = None, target: str | None = None, action: Action | None = None
) -> None:
    """`target` replaces the request's path. The outcome of `action` becomes that of the entry."""
    if draft := CURRENT_DRAFT.get():
        draft.project, draft.target = project or draft.project, target or draft.target
        if action and action.state in UNFINISHED:
            draft.pending_action_id = action.id
