"""What the pipeline needs from a task's origin."""

from abc import ABC, abstractmethod

from rpmsmith_backend.store.tables import Task
from rpmsmith_worker.context.task_context import TaskContext


class TaskOrigin(ABC):
    running_message: str
    """The line of backend.log that marks the start of the build."""

    def __init__(self, context: TaskContext) -> None:
        self.context = context

    @property
    @abstractmethod
    def is_prepared(self) -> bool:
        """Until this is true, the task has no result directory and no backend.log."""

    @abstractmethod
    def prepare_task(self) -> None:
        """Make `is_prepared` true, or raise TaskEnded."""

    @abstractmethod
    def wait_until_available(self) -> None:
        """Return once the builder can get what it needs from the origin. Called just before the build."""

    @abstractmethod
    def update_build(self, task: Task) -> None:
        """Update the build's row from `task.packages`, in the transaction of the commit point."""
