"""A real Pulp on loopback: its API, its content app and a worker, on a PostgreSQL of its own."""

import os
import secrets
import signal
import subprocess
from contextlib import suppress

import requests
from cryptography.fernet import Fernet

from tests.support.daemon import ROOT
from tests.support.polling import find_free_port, is_listening, wait_until
from tests.support.services import PostgreSQL, Service

PROGRAMS = ROOT / ".venv-pulp/bin"
# With Python 3.14's default start method, the worker's task processes lack its state.
WORKER = """import multiprocessing
multiprocessing.set_start_method("fork")
from pulpcore.tasking.entrypoint import worker
worker()"""


class Pulp(Service):
    api_path = "/pulp/api/v3/"
    extra_settings = ()

    def __init__(self):
        super().__init__()
        self.database, self.content_port = PostgreSQL(), find_free_port()
        self.password, self.processes = secrets.token_hex(12), {}
        self.url = f"http://127.0.0.1:{self.port}"
        self.content_url = f"http://127.0.0.1:{self.content_port}/pulp/content"
        self.session = requests.Session()
        self.env = {"PATH": os.environ["PATH"], "HOME": self.dir, "PULP_SETTINGS": self.dir / "settings.py"}

    def __enter__(self):
        assert PROGRAMS.exists(), "`make test-pulp` installs Pulp"
        self.database.start()
        try:
            self._write_settings()
            for arguments in (["migrate", "--no-input"], ["reset-admin-password", "-p", self.password]):
                process = self.start_process([PROGRAMS / "pulpcore-manager", *arguments], env=self.env)
                assert process.wait() == 0, (self.dir / "output").read_text()
            self.start()
            self.session.post(f"{self.url}{self.api_path}login/", auth=("admin", self.password))
            self.session.headers["X-CSRFToken"] = self.session.cookies["csrftoken"]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        super().__exit__()
        self.database.__exit__()

    def _write_settings(self):
        (self.dir / "key").write_bytes(Fernet.generate_key())
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres"}
        settings = {
            "ANALYTICS": False,  # the default sends reports to the Pulp project
            "SECRET_KEY": secrets.token_hex(25),
            "DB_ENCRYPTION_KEY": str(self.dir / "key"),
            "DATABASES": {"default": {**database, "HOST": "127.0.0.1", "PORT": self.database.port}},
            "CONTENT_ORIGIN": f"http://127.0.0.1:{self.content_port}",
            **dict(self.extra_settings),
        }
        for name in ("MEDIA_ROOT", "STATIC_ROOT", "WORKING_DIRECTORY", "FILE_UPLOAD_TEMP_DIR"):
            (directory := self.dir / name.lower()).mkdir()
            settings[name] = str(directory)
        self.env["PULP_SETTINGS"].write_text("".join(f"{key} = {settings[key]!r}\n" for key in settings))

    def start(self):
        """Start the components that are not running."""
        commands = {
            "api": [PROGRAMS / "pulpcore-api", "--bind", f"127.0.0.1:{self.port}", "--workers", "2"],
            "content": [PROGRAMS / "pulpcore-content", "--bind", f"127.0.0.1:{self.content_port}"],
            "worker": [PROGRAMS / "python", "-c", WORKER],
        }
        for name in commands.keys() - self.processes.keys():
            self.process = self.processes[name] = self.start_process(commands[name], env=self.env)
        self.wait_until_ready(self._is_ready)

    def _is_ready(self):
        with suppress(requests.RequestException):
            workers = self.call("GET", self.api_path.replace("default/", "") + "status/")["online_workers"]
            prefix = f"{self.processes['worker'].pid}@"
            return any(each["name"].startswith(prefix) for each in workers) and is_listening(
                self.content_port
            )

    def stop(self, *names):
        """Stop the named components, by default all."""
        for process in [self.processes.pop(name) for name in names or list(self.processes)]:
            os.killpg(process.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def render_config(self, **more):
        """The `pulp` table of a daemon's configuration."""
        credentials = {"username": "admin", "password": self.password}
        return {"url": self.url, "content_url": self.content_url, **credentials, **more}

    def call(self, method, path, **options):
        """Return the response's JSON. For a task, return the task once it has completed."""
        url = self.url + (path if path.startswith("/") else self.api_path + path)
        response = self.session.request(method, url, **options)
        assert response.ok, response.text
        if response.status_code != 202:
            return response.json() if response.content else None
        href = response.json()["task"]
        wait_until(lambda: self.call("GET", href)["finished_at"])
        task = self.call("GET", href)
        assert task["state"] == "completed", task
        return task

    def list_objects(self, path, **query):
        return self.call("GET", path, params={"limit": 1000, **query})["results"]
