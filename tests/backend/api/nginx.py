"""nginx with conf/nginx.conf, in which only addresses and paths are changed."""

import http.client
import os
import shutil
import ssl

from rpmsmith_cli.client import Client
from tests.support.daemon import ROOT
from tests.support.http_daemon import send_request
from tests.support.services import Service


class Nginx(Service):
    def __init__(self, http_daemon, prefix="", *, address="127.0.0.1", command_prefix=()):
        super().__init__()
        self.http_daemon, self.prefix = http_daemon, prefix
        self.address, self.command_prefix = address, command_prefix
        self.url = f"https://{address}:{self.port}{prefix}"

    def start(self):
        self.create_certificate(self.address)
        server_config = (ROOT / "conf/nginx.conf").read_text()
        for example, replacement in {
            "listen 443": f"listen {self.address}:{self.port}",
            "/etc/ssl/certs/builds.example.org.pem": "cert.pem",
            "/etc/ssl/private/builds.example.org.key": "key.pem",
            "127.0.0.1:8080": f"127.0.0.1:{self.http_daemon.port}",
            "/var/lib/rpmsmith": str(self.http_daemon.state),
            "location / {": f"location {self.prefix}/ {{",
        }.items():
            assert example in server_config
            server_config = server_config.replace(example, replacement)
        temp_paths = "".join(
            f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        user = "user root;" if os.geteuid() == 0 else ""  # pytest's directories are private
        http_block = f"http {{ access_log off; {temp_paths}\n{server_config} }}"
        main_config = f"{user} daemon off; pid pid; events {{}} {http_block}"
        (self.dir / "nginx.conf").write_text(main_config)
        program = shutil.which("nginx", path="/usr/sbin:/usr/bin")
        self.process = self.start_process(
            [*self.command_prefix, program, "-p", self.dir, "-c", "nginx.conf", "-e", "stderr"]
        )
        self.wait_until_ready((self.dir / "pid").exists)  # written once it listens

    def get(self, path, **headers):
        context = ssl.create_default_context(cafile=self.dir / "cert.pem")
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=context)
        return send_request(connection, "GET", path, **headers)

    def create_client(self, token):
        return Client(self.url, token)
