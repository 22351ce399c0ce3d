"""`rpmsmith serve` and `rpmsmith worker`: starting and stopping the processes of one host."""

import faulthandler
import logging
import shutil
import signal
import socket
import threading
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec

from rpmsmith_backend.config.brokers import DEFAULT_BROKER, AmqpBroker, StompBroker
from rpmsmith_backend.config.installation import Installation
from rpmsmith_backend.daemon.reloading import ConfigReloader, ConfigSource
from rpmsmith_backend.errors import ConfigError, Conflict
from rpmsmith_backend.system.daemon_lock import hold_daemon_lock, store_config_hash
from rpmsmith_backend.system.daemon_log import configure_logging
from rpmsmith_backend.system.supervisor import Child, Supervisor, define_python_child, define_worker_children
from rpmsmith_osutil.files import shorten_socket_path
from rpmsmith_osutil.signals import create_signal_event
from rpmsmith_osutil.threads import start_thread

log = logging.getLogger(__name__)

STOP_TIMEOUT = 15  # seconds, after which the daemon prints its threads to stderr and exits with status 1


def run_daemon(installation: Installation, source: ConfigSource, *, on_demand: bool) -> None:
    """Run until SIGTERM or SIGINT or, if `on_demand`, until the daemon is idle."""
    echo = not on_demand
    stop_event, reload_event = _create_signal_events()
    with ExitStack() as stack:
        try:
            stack.enter_context(hold_daemon_lock(installation, source.file, on_demand=on_demand))
        except Conflict:
            if on_demand:
                return  # exit status 0: another daemon serves the command that started this one
            raise
        define_children = partial(_define_daemon_children, on_demand=on_demand)
        children = define_children(installation)
        tcp_listener = (
            stack.enter_context(
                _listen_on_tcp(installation.config.listen, installation.config.limits.client_timeout)
            )
            if installation.config.listen
            else None
        )
        configure_logging(installation, echo=echo)
        supervisor = stack.enter_context(Supervisor(installation, children))
        reloader = ConfigReloader(
            installation, source, supervisor, define_children, partial(store_config_hash, installation)
        )
        reloader.start_signal_thread(reload_event)
        # Imported here, so that the import overlaps the start-up of the children.
        from rpmsmith_backend.daemon.server import Server

        server = Server(installation, stop_event, reloader, on_demand=on_demand)
        reloader.on_signal_handled = server.record_reload
        server.prepare_database()
        server.run(stack.enter_context(_listen_on_unix_socket(installation)), tcp_listener)
        log.info("Stopping. Running builds continue, and the next start attaches to them")


def run_workers(installation: Installation, source: ConfigSource) -> None:
    stop_event, reload_event = _create_signal_events()
    configure_logging(installation, echo=True)
    define_children = partial(define_worker_children, echo=True)
    with Supervisor(installation, define_children(installation)) as supervisor:
        ConfigReloader(installation, source, supervisor, define_children).start_signal_thread(reload_event)
        stop_event.wait()


def check_broker(broker: AmqpBroker | StompBroker) -> None:
    """Raise ConfigError if a file is unreadable: fedora-messaging would fall back to localhost."""
    for key, path in broker.list_files().items():
        try:
            text = path.read_text()
            if isinstance(broker, AmqpBroker):
                tomllib.loads(text)
        except (OSError, ValueError) as error:
            name = f"bus.{key}" if broker.name == DEFAULT_BROKER else f"{key} of broker {broker.name}"
            raise ConfigError(f"{name}: cannot read {path}: {error}") from None
    if isinstance(broker, StompBroker) and not find_spec("stomp"):
        raise ConfigError(f"broker {broker.name} needs stomp.py: install rpmsmith with the extra [stomp]")


def get_redis_command(installation: Installation) -> list[str]:
    """Return the command line of a private Redis server without persistence."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        raise ConfigError(
            "neither redis-server nor valkey-server is installed: install one, or set redis_url"
        )
    return [
        program,
        "--dir",
        str(installation.run_dir),
        "--port",
        "0",
        "--unixsocket",
        "redis.sock",
        "--save",
        "",
    ]


def _define_daemon_children(installation: Installation, on_demand: bool) -> list[Child]:
    echo = not on_demand
    children = define_worker_children(installation, echo)
    if not installation.config.redis_url:
        children.append(Child("Redis", get_redis_command(installation)))
    for broker in installation.config.bus.brokers:
        check_broker(broker)
        module = "rpmsmith_backend.daemon.bus_publisher"
        children.append(define_python_child(f"{broker.name} publisher", module, installation, echo, broker))
    if installation.config.copr and not on_demand:  # `rpmsmith status` must not start taking Copr's tasks
        children.append(
            define_python_child("Copr adapter", "rpmsmith_backend.copr.adapter", installation, echo)
        )
    return children


def _create_signal_events() -> tuple[threading.Event, threading.Event]:
    """Return the events that request a stop and a reload. A stop is forced after STOP_TIMEOUT."""
    stop_event = create_signal_event(signal.SIGTERM, signal.SIGINT)

    def enforce_stop_timeout() -> None:
        stop_event.wait()
        faulthandler.dump_traceback_later(STOP_TIMEOUT, exit=True)

    start_thread("stop-timeout", enforce_stop_timeout)
    return stop_event, create_signal_event(signal.SIGHUP)


@contextmanager
def _listen_on_unix_socket(installation: Installation) -> Iterator[socket.socket]:
    installation.api_socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with shorten_socket_path(installation.api_socket) as path:
            listener.bind(path)
        listener.listen(1024)
        try:
            yield listener
        finally:
            with suppress(OSError):
                installation.api_socket.unlink()


def _listen_on_tcp(address: str, client_timeout: float) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, int(port)), family=family, backlog=1024)
    except ValueError, OverflowError:
        raise ConfigError(f"cannot listen on {address!r}: write HOST:PORT, or :PORT for loopback") from None
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {error.strerror}") from None
    # Connections inherit these options.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(client_timeout * 1000))
    return listener
