"""Runs libsolv in new processes, whose memory is limited."""

import pickle
import sys
from collections.abc import Callable, Iterable

from rpmsmith_osutil.fork_server import ForkServer
from rpmsmith_osutil.subprocesses import CommandError

CALL_TIMEOUT = 3600
SOLVER_MODULE = "rpmsmith_buildroot.solver"

_server = ForkServer([SOLVER_MODULE, __name__])


def run_solver(function_name: str, stdin: Iterable[bytes], check_canceled: Callable[[], None]) -> bytes:
    """Return the output of a function of SOLVER_MODULE, or raise CommandError."""
    name = f"{SOLVER_MODULE}:{function_name}"
    return _server.run_function(name, timeout=CALL_TIMEOUT, stdin=stdin, check_canceled=check_canceled)


def call_in_child[T](function: Callable[..., T], *arguments: object) -> T:
    """Raise OSError if `function` does, or if the process fails."""
    try:
        output = _server.run_function(
            f"{__name__}:main", timeout=CALL_TIMEOUT, stdin=[pickle.dumps((function, arguments))]
        )
    except CommandError as error:
        raise OSError(f"the solver {error.outcome}: {error.stderr.rpartition('\n')[2]}") from None
    result: T = pickle.loads(output)
    return result


def main() -> None:
    from rpmsmith_buildroot.package_pool import limit_memory

    limit_memory()
    function, arguments = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*arguments), sys.stdout.buffer)
