"""The stage table: each stage's properties, and the stages that each kind of task passes through."""

from typing import NamedTuple

from rpmsmith_backend.states import Stage
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.tasks.origins import POLICIES


class StageProperties(NamedTuple):
    needs_builder: bool = False
    is_cancelable: bool = True
    has_stage_timeout: bool = True  # whether limits.stage_timeout applies
    is_commit_point: bool = False  # entering it sets Task.is_committed: RPMs may be listed from then on


STAGES = {
    Stage.ALLOCATE: StageProperties(needs_builder=True),
    Stage.BUILD: StageProperties(needs_builder=True, has_stage_timeout=False),
    Stage.DOWNLOAD: StageProperties(needs_builder=True),
    Stage.CHECK: StageProperties(),
    Stage.SIGN: StageProperties(),
    Stage.CREATEREPO: StageProperties(is_cancelable=False, has_stage_timeout=False, is_commit_point=True),
    Stage.FINISH: StageProperties(is_cancelable=False, has_stage_timeout=False),
}
PUBLISHED_TASK_STAGES = tuple(STAGES)
UNPUBLISHED_TASK_STAGES = (Stage.ALLOCATE, Stage.BUILD, Stage.DOWNLOAD, Stage.CHECK, Stage.FINISH)


def list_stages(task: Task) -> tuple[Stage, ...]:
    return PUBLISHED_TASK_STAGES if POLICIES[task.origin].is_published(task) else UNPUBLISHED_TASK_STAGES


def get_next_stage(task: Task) -> Stage:
    """A task whose build has failed skips the stages after the first that needs no builder."""
    if task.reason and not STAGES[task.stage].needs_builder:
        return Stage.FINISH
    stages = list_stages(task)
    return stages[stages.index(task.stage) + 1]
