"""A fake of Copr's signing host: the keygen service, and signd as the `sign` client presents it."""

import getopt
import json
import marshal
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer

from pysequoia import ArmorKind, SignatureMode, Tsk, armor, sign

from tests.signer.reference_tools import generate_secret_key

OUTAGES = (
    "127.0.0.1: Connection refused\n",
    "empty reply from server\n",
    "bindresvport: Permission denied\n",
)


class SigningHost:
    def __init__(self):
        self.keys = {}
        self.requests = []
        self.keygen_statuses = []
        self.outage = None  # what `sign` prints while signd is unavailable: one of OUTAGES
        self.on_sign = lambda email, data: None  # may block, or return a replacement response

    def add_key(self, name, email, **options):
        self.keys[email] = Tsk.from_bytes(generate_secret_key(f"{name} (None) <{email}>", **options))
        return self.keys[email].extract_certificate()

    def gen_key(self, request):
        self.requests.append(request)
        if self.keygen_statuses:
            return self.keygen_statuses.pop()
        if request["name_email"] in self.keys:
            return 200
        self.add_key(request["name_real"], request["name_email"])
        return 201

    def run(self, arguments, data):
        options = dict(getopt.getopt(arguments, "4h:u:pd")[0])
        email = options["-u"]
        if self.outage:
            return 1, b"", self.outage
        if email not in self.keys:
            return 1, b"", f"unknown key: {email}\n"
        if "-p" in options:
            # signd runs `gpg --export ADDRESS`, which gives every key whose address contains this one.
            certs = [bytes(key.extract_certificate()) for other, key in self.keys.items() if email in other]
            return 0, armor(b"".join(certs), ArmorKind.PublicKey).encode(), ""
        if "-4" not in options or options.get("-h") != "sha256":
            return 1, b"", "the defaults, version 3 and SHA-1, are not imitated\n"
        return self.on_sign(email, data) or self.create_signature(email, data)

    def create_signature(self, email, data):
        signature = sign(self.keys[email].signer(), data, mode=SignatureMode.DETACHED)
        return 0, signature.replace(b"-----\n", b"-----\nVersion: GnuPG v2.4.4 (GNU/Linux)\n", 1), ""

    @contextmanager
    def serve(self):
        """Start both servers, and yield the arguments for `open_signer`."""
        host = self

        class Keygen(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                is_valid = self.path == "/gen_key" and self.headers["Content-Type"] == "application/json"
                self.send_response(host.gen_key(request) if is_valid else 400)
                self.end_headers()

        class Signd(StreamRequestHandler):
            def handle(self):
                with suppress(ConnectionError):
                    self.wfile.write(marshal.dumps(host.run(*marshal.loads(self.rfile.read()))))

        with _run_server(Keygen) as keygen, _run_server(Signd) as signd:
            client = [sys.executable, "-IS", str(Path(__file__).with_name("sign_client.py")), str(signd)]
            yield {"backend": "obs-sign", "keygen_url": f"http://127.0.0.1:{keygen}", "sign_command": client}


class _Server(ThreadingTCPServer):
    request_queue_size = 512


@contextmanager
def _run_server(handler):
    with _Server(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()
