"""The errors that interrupt a task. An error's class determines the pipeline's next step.

So does `rpmsmith_osutil.errors.DependencyUnavailable`: the task or the action waits, and repeats its step.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rpmsmith_backend.errors import BadRequest, Conflict, is_disk_full
from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_createrepo.errors import BadPackage, RepoError
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_signer.errors import BadRpm, SignerError

MAX_MESSAGE_LENGTH = 8000
STAGING_PREFIX = re.compile(r"^/.*?/[0-9]+-[0-9]+/")


class TaskEnded(Exception):
    """End the task with `reason`."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.reason = Reason(code, escape_control_characters(message)[:MAX_MESSAGE_LENGTH])

    def __str__(self) -> str:
        return self.reason.message


class BuilderLost(Exception):
    """The builder is unavailable or unusable: start another attempt on a new one."""

    code = Code.BUILDER_LOST  # of the task's reason, if this was its last attempt


class BuilderUnfit(BuilderLost):
    """The builder responds, but no build can succeed on it until the operator applies `remedy`."""

    def __init__(self, problem: str, remedy: str, code: Code = Code.BUILDER_LOST) -> None:
        super().__init__(problem)
        self.remedy, self.code = remedy, code


class ConnectionLost(BuilderLost):
    """The builder may still be running: connect again."""


class ClaimLost(Exception):
    """Another slot holds the task or the action: stop, and write nothing more."""


class PublishError(BadRequest):
    """Publishing to a destination cannot succeed until a person changes it, its settings or the project."""


@contextmanager
def translate_errors(code: Code) -> Iterator[None]:
    """Raise TaskEnded for the errors of the signer and createrepo. `code` is for a repository's error."""
    try:
        yield
    except (BadRpm, BadPackage) as error:
        raise TaskEnded(Code.BAD_PACKAGE, STAGING_PREFIX.sub("", str(error))) from None
    except (SignerError, RepoError, Conflict, PublishError) as error:
        if isinstance(error, DependencyUnavailable) or is_disk_full(error):
            raise
        raise TaskEnded(Code.SIGNING_FAILED if isinstance(error, SignerError) else code, str(error)) from None
