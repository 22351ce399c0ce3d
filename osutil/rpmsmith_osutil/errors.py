"""The exception for an outage, and descriptions of errors that libraries wrap in one another."""


class DependencyUnavailable(Exception):
    """A service gave no definite response. The work is repeated until it does, and never fails for this.

    The request may have taken effect. The message is shown to users, so it must hold no credentials.
    """


def find_root_cause(error: BaseException) -> BaseException:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def describe_root_cause(error: BaseException) -> str:
    """The outer exceptions of an HTTP client repeat the URL, which may hold a token, and object addresses."""
    cause = find_root_cause(error)
    return getattr(cause, "strerror", None) or str(cause)
