"""The exceptions of a repository update."""


class RepoError(Exception):
    """The change was not published. Clients still see the repository as it was."""

    errno: int | None = None  # of the system call that failed, such as ENOSPC


class BadPackage(RepoError):
    """A file cannot be indexed. The message names it, and the header tag where there is one."""


class CorruptRepodataError(RepoError):
    """The published metadata or its cache is corrupt or stale, and must be read again or rebuilt."""
