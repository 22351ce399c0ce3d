"""Why a root cannot be created. A full disk is an OSError with errno ENOSPC."""

from rpmsmith_buildroot.definition import Repository


class BuildRootError(Exception):
    pass


class RepositoryError(BuildRootError):
    """`repository` is unreachable, or serves a file that is corrupt or lacks a trusted signature."""

    def __init__(self, repository: Repository, message: str) -> None:
        super().__init__(f"repository {repository.name}: {message}")
        self.repository = repository


class OutdatedMetadataError(RepositoryError):
    """A file that the metadata lists is missing or has other content. Newer metadata may be right."""


class UnresolvableError(BuildRootError):
    """No set of packages satisfies the dependencies. `problems` is the solver's explanation."""

    def __init__(self, problems: list[str]) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class UnresolvableBaseError(UnresolvableError):
    """The fault is in the base or its repositories, whatever the dependencies are."""


class InstallError(BuildRootError):
    """rpm did not install the packages."""


class CanceledError(BuildRootError):
    """`Session.cancel` was called."""
