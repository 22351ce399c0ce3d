"""Tasks that were submitted through the API. Their rows are complete from the start."""

from rpmsmith_backend.names import format_evr
from rpmsmith_backend.store.tables import Task
from rpmsmith_worker.origins.base import TaskOrigin


class NativeOrigin(TaskOrigin):
    running_message = "Marking build as running"

    @property
    def is_prepared(self) -> bool:
        return True

    def prepare_task(self) -> None:
        pass

    def wait_until_available(self) -> None:
        pass

    def update_build(self, task: Task) -> None:
        """Replace the client's version, which lacks macros such as %dist that only the builder defines."""
        package = min(
            task.packages, key=lambda each: (each["name"] != task.build.package, each["arch"] != "src")
        )
        task.build.version = format_evr(package["epoch"], package["version"], package["release"])
