"""How the backend treats a task of each origin. The worker's side is in `rpmsmith_worker.origins`."""

from typing import Any

from sqlalchemy.orm import Session

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.names import SOURCE_BUILDS
from rpmsmith_backend.states import Origin
from rpmsmith_backend.store.database import get_installation, get_value
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.tasks import copr_updates

FRONTEND_ERROR = "frontend trouble"  # the key of the last poll's error, or of None
INTERACTIVE_CAPACITY = 1  # the builders of a pool, and the slots of a worker, that only interactive tasks use


class OriginPolicy:
    """The policy for tasks that were submitted through the API."""

    recipes: tuple[str, ...] = ("rpmbuild", "mock")
    """A pool serves the origin if it has one of these recipes."""
    is_interactive = False
    """Whether a client waits for the task before it can submit a build. Such a task takes seconds, and starts
    even if the queue is draining or its limits are reached, and may use INTERACTIVE_CAPACITY."""

    def is_published(self, task: Task) -> bool:
        """Whether the task's RPMs are signed and listed in a repository."""
        return not task.record.get("scratch")

    def get_blocking_reason(self, session: Session) -> str | None:
        """Return why no task of this origin may start now."""
        return None

    def check_deletable(self, task: Task) -> None:
        """Raise Conflict if the task's build cannot be deleted through the API."""

    def is_end_announced(self, task: Task) -> bool:
        """Whether the end of the task is a message on the bus."""
        return True

    def create_update(self, session: Session, task: Task) -> dict[str, Any] | None:
        """Return the body of the update that reports the task's state to its origin."""
        return None


class CoprPolicy(OriginPolicy):
    recipes = ("copr-rpmbuild",)

    def is_published(self, task: Task) -> bool:
        return task.chroot != SOURCE_BUILDS and not task.user_ssh

    def get_blocking_reason(self, session: Session) -> str | None:
        error: str | None = get_value(session, FRONTEND_ERROR)
        return error

    def check_deletable(self, task: Task) -> None:
        raise Conflict(f"build {task.build_id} is the Copr frontend's: delete it there")

    def is_end_announced(self, task: Task) -> bool:
        """Of a task that never started here, only the id is known, and another backend may have built it."""
        return task.started_at is not None

    def create_update(self, session: Session, task: Task) -> dict[str, Any] | None:
        return copr_updates.create_update(get_installation(session), task)


class InternalPolicy(OriginPolicy):
    def is_published(self, task: Task) -> bool:
        return False


class EvaluationPolicy(InternalPolicy):
    is_interactive = True


POLICIES: dict[str, OriginPolicy] = {
    Origin.NATIVE: OriginPolicy(),
    Origin.COPR: CoprPolicy(),
    Origin.EVALUATION: EvaluationPolicy(),
    Origin.PART: InternalPolicy(),
}
