"""A hosted Pulp, as Fedora's Copr uses: a domain, another API root, TLS and a client certificate."""

import base64
import subprocess
from contextlib import closing

import pytest

from rpmsmith_backend.names import Project
from rpmsmith_cli.doctor.pulp import check_pulp
from rpmsmith_osutil.errors import DependencyUnavailable
from tests.backend.copr.frontend import CHROOT
from tests.pulp.harness import StorageHarness
from tests.pulp.served import list_served
from tests.pulp.server import Pulp
from tests.support.polling import is_listening
from tests.support.results_trees import build_rpms
from tests.support.services import Service

NGINX_CONFIG = """daemon off; master_process off; pid pid; events {{}}
http {{
    access_log off; client_body_temp_path .; proxy_temp_path .;
    fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    map $ssl_client_verify $authorization {{ SUCCESS "Basic {credentials}"; default $http_authorization; }}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate server.crt; ssl_certificate_key server.key;
        ssl_client_certificate client.crt; ssl_verify_client optional;
        location /api/ {{
            proxy_pass {pulp.url};
            proxy_set_header Authorization $authorization;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-Proto https;
        }}
        location /pulp/content/ {{ proxy_pass http://127.0.0.1:{pulp.content_port}; }}
    }}
}}
"""


class HostedPulp(Pulp):
    api_path = "/api/pulp/default/api/v3/"
    extra_settings = (("DOMAIN_ENABLED", True), ("API_ROOT", "/api/pulp/"))


class Gateway(Service):
    """Terminates TLS, and authenticates the holder of the client certificate as Pulp's administrator."""

    def __init__(self, pulp):
        super().__init__()
        self.pulp, self.url = pulp, f"https://127.0.0.1:{self.port}"

    def start(self):
        for name in ("server", "client"):
            command = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.crt"
            subject = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
            subprocess.run([*command.split(), *subject], cwd=self.dir, check=True, capture_output=True)
        credentials = base64.b64encode(f"admin:{self.pulp.password}".encode()).decode()
        text = NGINX_CONFIG.format(port=self.port, pulp=self.pulp, credentials=credentials)
        (self.dir / "nginx.conf").write_text(text)
        self.process = self.start_process(["nginx", "-e", "stderr", "-p", self.dir, "-c", "nginx.conf"])
        self.wait_until_ready(lambda: is_listening(self.port))

    def render_config(self, **more):
        urls = {"url": self.url, "content_url": f"{self.url}/pulp/content/copr"}
        return {**urls, "api_root": "/api/pulp/", "domain": "copr", **more}


@pytest.fixture(scope="module")
def gateway():
    with HostedPulp() as pulp, Gateway(pulp) as gateway:
        storage = {"storage_class": "pulpcore.app.models.storage.FileSystem"}
        storage["storage_settings"] = {"MEDIA_ROOT": str(pulp.dir / "media_root")}
        pulp.call("POST", "domains/", json={"name": "copr", **storage})
        yield gateway


@pytest.mark.parametrize("has_certificate", [True, False])
def test_a_build_is_published_and_deleted_in_a_domain(gateway, tmp_path, project, has_certificate):
    certificate = {"cert": str(gateway.dir / "client.crt"), "key": str(gateway.dir / "client.key")}
    credentials = certificate if has_certificate else {"username": "admin", "password": gateway.pulp.password}
    config = gateway.render_config(ca_file=str(gateway.dir / "server.crt"), **credentials)
    with closing(StorageHarness(tmp_path, config)) as harness:
        repository, name = harness.open_repository(Project.parse(project)), f"copr/{project}/{CHROOT}"
        repository.add_packages(*(build := harness.write_build(repository, build_rpms("hello"))), devel=False)
        assert "pulp-rpm" in check_pulp(harness.installation.config.pulp)
        repository.create(devel=True)
        assert list_served(gateway.pulp, name) == ["hello-1"]
        repository.remove([build[0]])
        assert list_served(gateway.pulp, name) == []
        assert bool(harness.storage._connection.client.transport._session_auth) != has_certificate


@pytest.mark.parametrize(("ca_file", "cause"), [("client.crt", "verify failed"), ("absent", "invalid path")])
def test_a_server_that_cannot_be_verified_is_unavailable(gateway, tmp_path, project, ca_file, cause):
    config = gateway.render_config(ca_file=str(gateway.dir / ca_file))
    with (
        closing(StorageHarness(tmp_path, config)) as harness,
        pytest.raises(DependencyUnavailable, match=cause),
    ):
        harness.open_repository(Project.parse(project)).create()
