"""What mock and copr-rpmbuild need of a builder. Tasks and `rpmsmith doctor` share these probes."""

import re
import shlex
from typing import NamedTuple
from urllib.parse import urlsplit

from rpmsmith_backend.config.pools import PoolConfig
from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_worker.builders.health import CheckWarning, suggest_remedy
from rpmsmith_worker.errors import BuilderLost
from rpmsmith_worker.remote.ssh import SshConnection

# It fails without mock, the right to run it, or the chroot's configuration.
MOCK_PROBE = """\
set -o pipefail
mock -r {chroot} --debug-config 2>&1 | sed -En '/isolation|config_file|ERROR/p; $p' || exit
[[ ! -d /run/systemd/system ]] || echo systemd runs
"""
MOCK_CONFIG_FILE = re.compile(r"\['config_file'\] = '(.+)'")
MIN_COPR_VERSION = (1, 6, 1)
READY_TIMEOUT = 660  # copr-builder-ready may wait ten minutes for a subscription
CONNECT_TIMEOUT = 5


class MockSettings(NamedTuple):
    config_path: str  # of the chroot, on the builder
    has_nspawn: bool


def probe_mock(connection: SshConnection, chroot: str) -> MockSettings:
    status, settings = connection.run_unchecked(MOCK_PROBE.format(chroot=chroot))
    if status:
        output = escape_control_characters(" ".join(dict.fromkeys(settings.splitlines()))[-500:])
        raise BuilderLost(f"`mock -r {chroot} --debug-config` exited with status {status}: {output}")
    match = MOCK_CONFIG_FILE.search(settings)
    can_choose = "systemd runs" in settings and "['isolation'] = 'simple'" not in settings
    return MockSettings(
        match[1] if match else f"/etc/mock/{chroot}.cfg", can_choose or "['isolation'] = 'nspawn'" in settings
    )


def read_copr_version(connection: SshConnection) -> str:
    return connection.run('rpm -q copr-rpmbuild --qf "%{VERSION}\\n"').strip()


def check_copr_version(version: str) -> None:
    if tuple(map(int, re.findall("[0-9]{1,9}", version))) < MIN_COPR_VERSION:
        raise BuilderLost(f"its copr-rpmbuild is older than {'.'.join(map(str, MIN_COPR_VERSION))}")


def format_ready_command(chroot: str) -> str:
    return f"copr-builder-ready {shlex.quote(chroot)}"


def check_recipe(connection: SshConnection, pool: PoolConfig, config: Config) -> None:
    """Raise CheckError or CheckWarning for what would fail a task of `pool` on this builder."""
    chroots = [chroot for chroot in pool.chroots if chroot != "*"]
    if pool.recipe == "mock":
        _check_mock(connection, chroots, require_nspawn=pool.require_nspawn)
        if config.results_url:
            _check_reachable(connection, "results_url", config.results_url)
    elif pool.recipe == "copr-rpmbuild":
        with suggest_remedy("install a current copr-rpmbuild package on the builder"):
            check_copr_version(read_copr_version(connection))
        for chroot in chroots:
            with suggest_remedy(f"make `{format_ready_command(chroot)}` succeed on the builder"):
                connection.run(format_ready_command(chroot), timeout=READY_TIMEOUT)
        if config.copr:
            _check_reachable(connection, "copr.frontend_url", config.copr.frontend_url)


def _check_mock(connection: SshConnection, chroots: list[str], *, require_nspawn: bool) -> None:
    without_nspawn = []
    for chroot in chroots:
        with suggest_remedy(
            f"add the user to the group mock, and make `mock -r {chroot} --debug-config` work"
        ):
            if not probe_mock(connection, chroot).has_nspawn:
                without_nspawn.append(chroot)
    if without_nspawn and require_nspawn:
        raise CheckWarning(
            f"mock runs without systemd-nspawn for {', '.join(without_nspawn)}, "
            "so each build without --network is rejected",
            "run systemd on the builder and remove isolation = 'simple', or set require_nspawn = false",
        )


def _check_reachable(connection: SshConnection, key: str, url: str) -> None:
    """Only a warning, because the server may not have been started yet, or the builder may use a proxy."""
    parts = urlsplit(url)
    if default_port := {"http": 80, "https": 443}.get(parts.scheme):
        host, port = parts.hostname, parts.port or default_port
        script = shlex.quote(f": <{shlex.quote(f'/dev/tcp/{host}/{port}')}")
        status, _ = connection.run_unchecked(f"timeout {CONNECT_TIMEOUT} bash -c {script}")
        if status:
            raise CheckWarning(
                f"the builder cannot connect to port {port} of {host}, which is in {key}",
                f"start that server, or set {key} to an address that the builders can reach",
            )
