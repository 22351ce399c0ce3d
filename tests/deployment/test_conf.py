"""Validate each file in conf/ with its own tool. Other tests cover those of nginx and Prometheus."""

import getpass
import grp
import os
import re
import shutil
import subprocess
import tomllib

from rpmsmith_backend.chroots.builtin import KEY_DIRECTORY
from rpmsmith_backend.config.settings import Config, load_config
from rpmsmith_backend.validation import list_keys
from tests.support.daemon import ROOT, RPMSMITH

CONF = ROOT / "conf"
EXAMPLE = (CONF / "rpmsmith.toml").read_text()


def uncomment(text):
    return re.sub(r"(?m)^#(?!#)", "", text)


def list_toml_keys(value, prefix=""):
    for table in value if isinstance(value, list) else [value]:
        for key, inner in table.items() if isinstance(table, dict) else ():
            yield prefix + key
            yield from list_toml_keys(inner, f"{prefix}{key}.")


def run_program(program, *arguments):
    path = shutil.which(program, path="/usr/sbin:/usr/bin")
    result = subprocess.run([path or program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_the_example_configuration_names_every_key_with_a_valid_value(tmp_path):
    (tmp_path / "all.toml").write_text(uncomment(EXAMPLE))
    shutil.copy(next(KEY_DIRECTORY.rglob("*fedora*")), tmp_path / "RPM-GPG-KEY-acme")
    assert len(load_config(tmp_path / "all.toml").pools) == 4
    assert set(list_keys(Config)) - set(list_toml_keys(tomllib.loads(uncomment(EXAMPLE)))) == set()


def test_the_defaults_in_the_example_are_the_real_ones(tmp_path):
    paragraphs = (each if "## Example" in each else uncomment(each) for each in EXAMPLE.split("\n\n"))
    (tmp_path / "defaults.toml").write_text("\n\n".join(paragraphs))
    assert "\nattempts = " in (tmp_path / "defaults.toml").read_text()
    assert load_config(tmp_path / "defaults.toml") == load_config(CONF / "rpmsmith.toml") == Config()


def test_systemd_accepts_the_units(tmp_path):
    for unit in (CONF / "systemd").iterdir():
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/rpmsmith/bin/rpmsmith", RPMSMITH))
    units = (
        "rpmsmith@serve.service",
        "rpmsmith@worker.service",
        "rpmsmith-backup.service",
        "rpmsmith-backup.timer",
    )
    result = run_program("systemd-analyze", "verify", "--man=no", *(tmp_path / unit for unit in units))
    assert "rpmsmith" not in result.stderr  # an unknown key is only a warning


def test_systemd_accepts_the_user(tmp_path):
    (tmp_path / "etc").mkdir()
    result = run_program("systemd-sysusers", "--dry-run", f"--root={tmp_path}", CONF / "sysusers.conf")
    assert "Creating user 'rpmsmith'" in result.stderr


def test_logging_continues_after_logrotate(create_daemon, tmp_path):
    daemon = create_daemon(workers={"slots": 0}).start()
    su_directive = f"su {getpass.getuser()} {grp.getgrgid(os.getegid()).gr_name}"
    text = (CONF / "logrotate.conf").read_text().replace("/var/lib/rpmsmith", str(daemon.state))
    (tmp_path / "logrotate.conf").write_text(text.replace("su rpmsmith rpmsmith", su_directive))
    (tmp_path / "logrotate.conf").chmod(0o644)
    follower, output = daemon.client.stream("/log", follow=True), b""
    while b"only recorded" not in output:
        output += next(follower)
    run_program("logrotate", "--force", "--state", tmp_path / "status", tmp_path / "logrotate.conf")
    daemon.list_processes("redis")[0].kill()
    while b"The Redis process ended" not in output:
        output += next(follower)
    follower.close()
    assert "The Redis process ended" in daemon.read_daemon_log()
    assert "Serving" in (daemon.state / "log/rpmsmith.log.1").read_text()


def test_the_unit_lets_sign_bind_a_reserved_port():
    lines = (CONF / "systemd/rpmsmith@.service").read_text().splitlines()
    assert {f"{key}=CAP_NET_BIND_SERVICE" for key in ("CapabilityBoundingSet", "AmbientCapabilities")} < {
        *lines
    }
