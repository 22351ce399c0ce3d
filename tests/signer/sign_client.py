"""A fake of obs-sign's `sign`, which sends its arguments and input to the fake signing host."""

import marshal
import socket
import sys

port, *arguments = sys.argv[1:]
with socket.create_connection(("127.0.0.1", int(port))) as connection:
    connection.sendall(marshal.dumps((arguments, sys.stdin.buffer.read() if "-d" in arguments else b"")))
    connection.shutdown(socket.SHUT_WR)
    status, stdout, stderr = marshal.loads(connection.makefile("rb").read())
sys.stdout.buffer.write(stdout)
sys.stderr.write(stderr)
sys.exit(status)
