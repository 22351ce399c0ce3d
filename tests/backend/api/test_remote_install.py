"""The commands of a project's page, on another machine, through conf/nginx.conf with TLS."""

import shlex

import pytest

from tests.backend.api.browser import find_chromium, launch_chromium
from tests.backend.api.nginx import Nginx
from tests.support.http_daemon import HttpDaemonHarness
from tests.support.network_namespaces import SERVER_ADDRESS, open_linked_namespaces
from tests.support.specs import render_spec

pytestmark = pytest.mark.slow

# The client trusts the certificate, cannot see the daemon's files, and changes no file of the host.
CLIENT_SETUP = """
mount -t tmpfs tmpfs "$OVERLAY"
mkdir "$OVERLAY"/{upper,work}
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$OVERLAY/upper,workdir=$OVERLAY/work" /etc
mkdir -p /etc/yum.repos.d
cat "$CERTIFICATE" >>/etc/ssl/certs/ca-certificates.crt
cp "$CERTIFICATE" "/etc/ssl/certs/$(openssl x509 -hash -noout -in "$CERTIFICATE").0"
for directory in "$STATE" /root /run /var/cache /var/lib /var/log; do mount -t tmpfs tmpfs "$directory"; done
"""
INSTALL_COMMANDS = {
    "dnf": 'dnf -y --installroot="$ROOT" --releasever=1 --setopt=reposdir=/etc/yum.repos.d install hello',
    "zypper": 'zypper --non-interactive --gpg-auto-import-keys --installroot "$ROOT" install hello',
}


@pytest.mark.parametrize("is_private", [False, True], ids=["public", "private"])
def test_the_copied_commands_install_a_package(tmp_path, is_private):
    with open_linked_namespaces() as (server, client), HttpDaemonHarness(tmp_path / "daemon") as daemon:
        nginx = Nginx(daemon, address=SERVER_ADDRESS, command_prefix=server.prefix)
        daemon.configure(results_url=f"{nginx.url}/results", private_by_default=is_private)
        daemon.start(prefix=server.prefix).build(render_spec(), "@acme/tools")
        token = daemon.client.create_token("reader", ["@acme"], read_only=True)["secret"]
        (chromium := tmp_path / "chromium").write_text(
            f'#!/bin/sh\nexec {shlex.join([*client.prefix, find_chromium()])} --no-proxy-server "$@"\n'
        )
        chromium.chmod(0o755)
        (overlay := tmp_path / "overlay").mkdir()
        with nginx, launch_chromium(chromium) as browser:
            client.run_script(
                CLIENT_SETUP, OVERLAY=overlay, CERTIFICATE=nginx.dir / "cert.pem", STATE=daemon.state
            )
            credentials = {"username": "token", "password": token}
            page = browser.new_page(
                ignore_https_errors=True, http_credentials=credentials, permissions=["clipboard-read"]
            )
            page.goto(f"{nginx.url}/login" if is_private else nginx.url)
            page.get_by_role("link", name="Projects").click()
            page.get_by_role("link", name="@acme/tools").click()
            page.wait_for_load_state()
            for program, install_command in INSTALL_COMMANDS.items():
                page.get_by_role("button", name=f"Copy the {program} command").click()
                client.run_script(page.evaluate("navigator.clipboard.readText()"), TOKEN=token * is_private)
                client.run_script(install_command, ROOT=tmp_path / program, HOME="/root")
                assert (tmp_path / program / "opt/hello/content").read_text() == "hello\n"
            page.get_by_role("link", name="Files").click()
            page.wait_for_load_state()
            assert page.locator("header").evaluate("header => getComputedStyle(header).display") == "flex"
