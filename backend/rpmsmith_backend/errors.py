"""Errors that reach a user as one message, without a traceback."""

import errno

SQLITE_FULL, POSTGRESQL_DISK_FULL = 13, "53100"


class RpmsmithError(Exception):
    status = 500


class BadRequest(RpmsmithError):
    """The request is invalid, so retrying it unchanged fails again."""

    status = 400


class ConfigError(BadRequest):
    pass


class Unauthorized(BadRequest):
    status = 401


class Forbidden(BadRequest):
    status = 403


class NotFound(BadRequest):
    status = 404


class Conflict(BadRequest):
    status = 409


class TooLarge(BadRequest):
    status = 413


class Unavailable(RpmsmithError):
    """A temporary failure: a later retry may succeed."""

    status = 503


def is_disk_full(error: BaseException | None) -> bool:
    """Whether `error`, or an exception in its chain, has the OS's or a database's code for a full disk."""
    while error:
        if (
            getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            or getattr(error, "sqlite_errorcode", None) == SQLITE_FULL
            or getattr(error, "sqlstate", None) == POSTGRESQL_DISK_FULL
        ):
            return True
        error = error.__cause__ or error.__context__
    return False
