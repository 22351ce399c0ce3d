"""One check of `rpmsmith doctor`."""

from collections.abc import Callable
from typing import NamedTuple

CONNECT_TIMEOUT = 10


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # describes what works, or raises
    remedy: str  # for an exception other than CheckError
