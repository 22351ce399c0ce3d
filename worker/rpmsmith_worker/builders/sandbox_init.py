"""PID 1 of a sandbox: an sshd for each connection to the socket that it inherits as standard input.

The host's own Python runs this source, so it imports only the standard library.
"""

import os
import resource
import select
import signal
import socket
import sys

sshd, process_limit = sys.argv[1], int(sys.argv[2])
hard_limit = resource.getrlimit(resource.RLIMIT_NPROC)[1]
process_limit = min(process_limit, hard_limit) if hard_limit != resource.RLIM_INFINITY else process_limit
resource.setrlimit(resource.RLIMIT_NPROC, (process_limit, process_limit))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open("/proc/self/oom_score_adj", "w") as score:
    score.write("1000")  # when the host runs out of memory, the kernel kills builds before the daemon

signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps orphans
signal.signal(signal.SIGINT, signal.SIG_DFL)  # PID 1 gets only the signals that it handles
listener = socket.socket(fileno=0)


def serve_connection() -> None:
    with listener.accept()[0] as connection:
        try:
            os.posix_spawn(
                sshd,
                [sshd, "-i", "-e", "-f", "/etc/ssh/sshd_config"],
                {},
                file_actions=[(os.POSIX_SPAWN_DUP2, connection.fileno(), fd) for fd in (0, 1)],
                setsigdef=(signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError as error:
            print("cannot start sshd:", error, file=sys.stderr, flush=True)


if sys.argv[3:]:  # a spare, which exits unless its worker writes to this pipe within this many seconds
    pipe_fd, lifetime = int(sys.argv[3]), int(sys.argv[4])
    os.set_inheritable(pipe_fd, False)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    signal.alarm(lifetime)
    if pipe_fd not in select.select([listener.fileno(), pipe_fd], [], [])[0]:
        serve_connection()
    if not os.read(pipe_fd, 1):
        sys.exit()
    signal.alarm(0)
    os.close(pipe_fd)
while True:
    serve_connection()
