"""The signer's exceptions, by cause."""

from collections.abc import Iterator
from contextlib import contextmanager

from rpmsmith_osutil.errors import DependencyUnavailable


class SignerError(Exception):
    """A key, a backend or the disk failed. This is an infrastructure error."""


class SignerUnavailable(SignerError, DependencyUnavailable):
    """The signing host or its keygen service neither fulfilled nor rejected the request."""


class BadRpm(SignerError):
    """The RPM file is invalid. The message names the file and the cause."""


class NoKey(SignerError):
    """The project has no key yet."""


@contextmanager
def translate_os_errors(prefix: str) -> Iterator[None]:
    """Convert an OSError into a SignerError whose message begins with `prefix`."""
    try:
        yield
    except OSError as error:
        raise SignerError(f"{prefix}: {error}") from error
