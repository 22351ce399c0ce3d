"""A client of resalloc's XML-RPC API. The server numbers its tickets consecutively, and cannot list them."""

import xmlrpc.client
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener
from xml.parsers.expat import ExpatError

from rpmsmith_osutil.errors import DependencyUnavailable

REQUEST_TIMEOUT = 10
TAKE_TICKET_TIMEOUT = 600  # after a timeout, the ticket has to be searched for
MAX_RESPONSE_SIZE = 2**20
MAX_ID_GAP = 3  # unused ids in a row; on PostgreSQL, a failed transaction consumes one
MAX_SEARCHED_TICKETS = 1000


class ResallocFault(DependencyUnavailable):
    """The server has rolled the request back. Every exception becomes a fault, even a locked database."""


@dataclass(frozen=True)
class Ticket:
    is_closed: bool
    has_failed: bool
    output: bytes | None  # of the spawn script, once the ticket has a VM


class ResallocClient:
    """Every method raises DependencyUnavailable unless the server returns a value."""

    def __init__(self, url: str) -> None:
        self._url, self._http = url, build_opener(ProxyHandler({}))
        self._newest_id = 0

    def take_ticket(self, tags: list[str], sandbox: str) -> int:
        ticket_id: int = self._call("takeTicket", tags, sandbox, timeout=TAKE_TICKET_TIMEOUT)
        self._newest_id = ticket_id
        return ticket_id

    def find_ticket(self, ticket_id: int, timeout: float = REQUEST_TIMEOUT) -> Ticket | None:
        state = self._call("collectTicket", ticket_id, timeout=timeout)
        if state["closed"] is None:
            return None
        output = (state["output"] or xmlrpc.client.Binary()).data if state["ready"] else None
        return Ticket(state["closed"], bool(state.get("failed")), output)

    def is_open(self, ticket_id: int) -> bool:
        ticket = self.find_ticket(ticket_id)
        return ticket is not None and not ticket.is_closed

    def close_ticket(self, ticket_id: int) -> None:
        try:
            self._call("closeTicket", ticket_id)
        except ResallocFault:
            if self.is_open(ticket_id):
                raise

    def find_newest_id(self) -> int:
        """Return the id of the server's last ticket, or 0, by an exponential search from the last known."""
        known_id, step = self._newest_id, 1
        while self.find_ticket(known_id + step):
            known_id, step = known_id + step, 2 * step
        later_ids = range(known_id + 1, known_id + step)
        self._newest_id = known_id + bisect_left(later_ids, True, key=lambda each: not self.find_ticket(each))
        return self._newest_id

    def list_open_ids(self, after_id: int) -> Iterator[int]:
        last_id = after_id
        for ticket_id in range(after_id + 1, after_id + 1 + MAX_SEARCHED_TICKETS):
            if ticket := self.find_ticket(ticket_id):
                last_id = ticket_id
                if not ticket.is_closed:
                    yield ticket_id
            elif ticket_id - last_id > MAX_ID_GAP:
                return

    def _call(self, method: str, *arguments: Any, timeout: float = REQUEST_TIMEOUT) -> Any:
        body = xmlrpc.client.dumps(arguments, method).encode()
        request = Request(self._url, body, {"Content-Type": "text/xml"})
        try:
            with self._http.open(request, timeout=timeout) as response:
                return xmlrpc.client.loads(response.read(MAX_RESPONSE_SIZE))[0][0]
        except xmlrpc.client.Fault as fault:
            summary = fault.faultString.partition("\n")[0][:500]  # the other lines differ with each request
            raise ResallocFault(f"the resalloc server fails in {method}: {summary}") from None
        except (OSError, HTTPException, ExpatError, xmlrpc.client.ResponseError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            raise DependencyUnavailable(f"the resalloc server does not respond: {cause}") from None
