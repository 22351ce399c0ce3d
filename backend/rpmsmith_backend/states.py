"""A task's states, its stages, and the reasons for which it can end without success."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    PENDING = "pending"
    STARTING = "starting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELED = "canceled"
    SKIPPED = "skipped"


ACTIVE = (State.STARTING, State.RUNNING)
UNFINISHED = (State.PENDING, *ACTIVE)
FINAL = (State.SUCCEEDED, State.FAILED, State.CANCELED, State.SKIPPED)

COPR_STATUS = {
    State.FAILED: 0,
    State.SUCCEEDED: 1,
    State.CANCELED: 2,
    State.RUNNING: 3,
    State.PENDING: 4,
    State.SKIPPED: 5,
    State.STARTING: 6,
}

# The valid transitions. A final state has none.
TRANSITIONS: dict[State, tuple[State, ...]] = {
    State.PENDING: (State.STARTING, State.FAILED, State.CANCELED),
    State.STARTING: (State.RUNNING, State.FAILED, State.CANCELED),
    State.RUNNING: FINAL,
}


def aggregate_states(states: Collection[State]) -> State:
    """Return a build's state, given the states of its tasks."""
    if len(set(states)) == 1:
        return next(iter(states))
    if any(state in UNFINISHED for state in states):
        return State.STARTING if {*states} == {State.PENDING, State.STARTING} else State.RUNNING
    return next(state for state in (State.FAILED, State.CANCELED, State.SUCCEEDED) if state in states)


class Stage(StrEnum):
    """The step at which a slot runs or resumes a task. `tasks.stages` has each stage's properties."""

    ALLOCATE = "allocate"
    BUILD = "build"
    DOWNLOAD = "download"
    CHECK = "check"
    SIGN = "sign"
    CREATEREPO = "createrepo"
    FINISH = "finish"


class Origin(StrEnum):
    """Where a task or a project came from."""

    NATIVE = "native"
    COPR = "copr"
    EVALUATION = "evaluation"  # a client's request for what rpm makes of its specs
    PART = "part"  # a task's request for another builder, which takes some of its variants


class Blame(StrEnum):
    PACKAGE = "package"
    INFRASTRUCTURE = "infrastructure"
    USER = "user"


class Code(StrEnum):
    blame: Blame
    state: State

    def __new__(cls, value: str, blame: Blame = Blame.PACKAGE, state: State = State.FAILED) -> Code:
        code = str.__new__(cls, value)
        code._value_, code.blame, code.state = value, blame, state
        return code

    BUILD_FAILED = "build_failed"
    MISSING_DEPENDENCY = "missing_dependency"
    DEPENDENCY_CYCLE = "dependency_cycle"
    NO_PACKAGES = "no_packages"
    DUPLICATE_PACKAGE = "duplicate_package"
    BAD_PACKAGE = "bad_package"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_LIMIT = "disk_limit"
    RESULTS_TOO_LARGE = "results_too_large"
    EXCLUDED_ARCH = "excluded_arch", Blame.PACKAGE, State.SKIPPED
    CANCELED = "canceled", Blame.USER, State.CANCELED
    DEPENDENCY_FAILED = "dependency_failed", Blame.USER
    UNSUPPORTED = "unsupported", Blame.USER
    BAD_REPOSITORY = "bad_repository", Blame.USER
    BUILD_ROOT_FAILED = "build_root_failed", Blame.INFRASTRUCTURE
    BUILDER_LOST = "builder_lost", Blame.INFRASTRUCTURE
    STALLED = "stalled", Blame.INFRASTRUCTURE
    SIGNING_FAILED = "signing_failed", Blame.INFRASTRUCTURE
    PUBLISH_FAILED = "publish_failed", Blame.INFRASTRUCTURE
    DISK_FULL = "disk_full", Blame.INFRASTRUCTURE
    WORKER_CRASHED = "worker_crashed", Blame.INFRASTRUCTURE
    FRONTEND_FAILED = "frontend_failed", Blame.INFRASTRUCTURE
    INTERNAL_ERROR = "internal_error", Blame.INFRASTRUCTURE


@dataclass(frozen=True)
class Reason:
    code: Code
    message: str


CANCELED = Reason(Code.CANCELED, "Build was canceled")
