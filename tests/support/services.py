"""Real servers on loopback, each in its own directory."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pika
import psycopg
import tomli_w

from tests.support.polling import find_free_port, is_listening, wait_until

CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem "
    "-subj /CN=test -addext subjectAltName=IP:{address}"
)


class Service:
    stop_signal = signal.SIGTERM

    def __init__(self):
        # Not below pytest's directory, which only the current user can enter.
        self.dir = Path(tempfile.mkdtemp(prefix="rpmsmith-test-"))
        self.port, self.process = find_free_port(), None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.dir)

    def start_process(self, argv, **options):
        with (self.dir / "output").open("ab") as output:
            return subprocess.Popen(
                argv, stdout=output, stderr=output, cwd=self.dir, start_new_session=True, **options
            )

    def create_certificate(self, address="127.0.0.1"):
        """Write `cert.pem` and `key.pem`, self-signed for `address`."""
        subprocess.run(
            CERTIFICATE_COMMAND.format(address=address).split(), cwd=self.dir, check=True, capture_output=True
        )

    def wait_until_ready(self, is_ready):
        def is_running_and_ready():
            assert self.process.poll() is None, (self.dir / "output").read_text()
            return is_ready()

        wait_until(is_running_and_ready, 120)

    def stop(self, signal_number=None):
        if self.process:
            os.killpg(self.process.pid, signal_number or self.stop_signal)
            self.process.wait(60)
            wait_until(lambda: not is_listening(self.port))
            self.process = None


class Redis(Service):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}"

    def start(self):
        program = shutil.which("redis-server") or "valkey-server"
        self.process = self.start_process(
            [program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        )
        self.wait_until_ready(lambda: is_listening(self.port))


class PostgreSQL(Service):
    stop_signal = signal.SIGQUIT

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def start(self):
        programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=Path("/usr/bin"))
        user = {}
        if os.geteuid() == 0:  # it refuses to run as root
            nobody = pwd.getpwnam("nobody")
            os.chown(self.dir, nobody.pw_uid, nobody.pw_gid)
            user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        if not (self.dir / "data").exists():
            setup = [
                programs / "initdb",
                "-D",
                "data",
                "-U",
                "postgres",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "-N",
                "--no-locale",
            ]
            assert self.start_process(setup, **user).wait() == 0, (self.dir / "output").read_text()
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = self.start_process([programs / "postgres", *options], **user)
        self.wait_until_ready(self._is_accepting_connections)

    def _is_accepting_connections(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True


class RabbitMQ(Service):
    stop_signal = signal.SIGKILL

    def __enter__(self):
        self.epmd_port, self.stomp_port, self.stomp_tls_port = (find_free_port() for _ in range(3))
        self.create_certificate()
        self.epmd = self.start_process(["epmd", "-port", str(self.epmd_port), "-address", "127.0.0.1"])
        wait_until(lambda: is_listening(self.epmd_port))
        return super().__enter__()

    def __exit__(self, *_):
        self.stop()
        self.epmd.kill()
        self.epmd.wait()
        super().__exit__()

    @property
    def url(self):
        return f"amqp://guest:guest@127.0.0.1:{self.port}/"

    def start(self):
        (self.dir / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\n"
            f"stomp.listeners.tcp.1 = 127.0.0.1:{self.stomp_port}\n"
            f"stomp.listeners.ssl.1 = 127.0.0.1:{self.stomp_tls_port}\n"
            f"ssl_options.certfile = {self.dir}/cert.pem\nssl_options.keyfile = {self.dir}/key.pem\n"
        )
        (self.dir / "plugins").write_text("[rabbitmq_stomp].")
        settings = {
            "CONF_ENV_FILE": "/dev/null",
            "CONFIG_FILE": self.dir / "rabbitmq.conf",
            "ENABLED_PLUGINS_FILE": self.dir / "plugins",
            "MNESIA_BASE": self.dir / "data",
            "LOG_BASE": self.dir / "log",
            "DIST_PORT": find_free_port(),
            "NODENAME": "test@localhost",
        }
        env = {f"RABBITMQ_{name}": str(value) for name, value in settings.items()}
        env |= {"PATH": os.environ["PATH"], "HOME": str(self.dir), "ERL_EPMD_PORT": str(self.epmd_port)}
        env["ERL_AFLAGS"] = (
            "-kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none"
        )
        self.process = self.start_process(["/usr/lib/rabbitmq/bin/rabbitmq-server"], env=env)
        self.wait_until_ready(
            lambda: all(map(is_listening, (self.port, self.stomp_port, self.stomp_tls_port)))
        )

    def configure_stomp(self, name, **keys):
        """Return a table of `bus.stomp`, whose messages go to the durable queue `name`."""
        with self.open_channel() as channel:
            channel.queue_declare(name, durable=True)
        table = {"name": name, "hosts": [f"127.0.0.1:{self.stomp_port}"], "destination": f"/amq/queue/{name}"}
        return {**table, "username": "guest", "password": "guest", **keys}

    def write_config(self, path, prefix="test", **settings):
        """Write a configuration for fedora-messaging."""
        Path(path).write_text(tomli_w.dumps({"amqp_url": self.url, "topic_prefix": prefix, **settings}))
        return str(path)

    @contextmanager
    def open_channel(self):
        with pika.Connection(pika.URLParameters(self.url)) as connection:
            yield connection.channel()

    def bind_queue(self, prefix):
        """Declare a durable queue named `prefix`, bound to every topic with that prefix."""
        with self.open_channel() as channel:
            channel.queue_declare(prefix, durable=True)
            channel.queue_bind(prefix, "amq.topic", f"{prefix}.#")

    def drain_queue(self, queue):
        """Remove the queued messages, and return the id, topic and body of each."""
        return [
            (properties.message_id, method.routing_key, json.loads(body))
            for method, properties, body in self.take_deliveries(queue)
        ]

    def take_deliveries(self, queue):
        deliveries = []
        with self.open_channel() as channel:
            while (delivery := channel.basic_get(queue, auto_ack=True))[0]:
                deliveries.append(delivery)
        return deliveries

    def start_consumer(self, directory, prefix, callback, **options):
        """Start a real `fedora-messaging consume`."""
        self.bind_queue(prefix)
        queue = {"durable": True, "auto_delete": False, "exclusive": False, "arguments": {}}
        binding = {"queue": prefix, "exchange": "amq.topic", "routing_keys": [f"{prefix}.#"]}
        config = self.write_config(directory / "consumer.toml", queues={prefix: queue}, bindings=[binding])
        program = Path(sys.executable).with_name("fedora-messaging")
        return subprocess.Popen(
            [program, "--conf", config, "consume", "--callback-file", callback], **options
        )
