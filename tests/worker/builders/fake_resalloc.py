"""A fake resalloc server with the same XML-RPC methods. Neither Debian nor PyPI packages the real one."""

import threading
from dataclasses import dataclass
from socketserver import ThreadingMixIn
from xmlrpc.server import SimpleXMLRPCServer

from tests.support.polling import find_free_port


class Server(ThreadingMixIn, SimpleXMLRPCServer):
    daemon_threads = True


@dataclass
class Ticket:
    tags: list
    sandbox: str
    output: bytes | None = None
    closed: bool = False
    failed: bool = False


class FakeResalloc:
    """`takeTicket` blocks while `is_responsive` is clear.

    A new ticket gets the first of `vms` that no open ticket has, as the real server prefers the VM that the
    sandbox has used, whether it works or not. Without `vms`, it gets the current `output`.
    """

    def __init__(self):
        self.port, self.tickets, self.output, self.is_responsive = (
            find_free_port(),
            [],
            None,
            threading.Event(),
        )
        self.url = f"http://127.0.0.1:{self.port}"
        self.vms, self.is_locked, self.request_count = [], False, 0
        self.is_responsive.set()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self.server = Server(("127.0.0.1", self.port), logRequests=False, allow_none=True)
        for function in (self.takeTicket, self.collectTicket, self.closeTicket):
            self.server.register_function(function)
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self.server.shutdown()
        self.server.server_close()

    def takeTicket(self, tags, sandbox=None):
        self._use_database()
        taken_vms = [ticket.output for ticket in self.tickets if not ticket.closed]
        output = next((vm for vm in self.vms if vm not in taken_vms), self.output)
        self.tickets.append(Ticket(tags, sandbox, output))
        ticket_id = len(self.tickets)
        self.is_responsive.wait()
        return ticket_id

    def collectTicket(self, ticket_id):
        self._use_database()
        if not 0 < ticket_id <= len(self.tickets):
            return dict.fromkeys(("ready", "closed", "failed", "output"))
        ticket = self.tickets[ticket_id - 1]
        state = {"closed": ticket.closed, "failed": ticket.failed, "output": ticket.output}
        return {"ready": ticket.output is not None, **state}

    def closeTicket(self, ticket_id):
        self._use_database()
        self.tickets[ticket_id - 1].closed = True

    def _use_database(self):
        self.request_count += 1
        if self.is_locked:
            raise RuntimeError(f"(sqlite3.OperationalError) database is locked\n[{self.request_count}]")
