"""Converting Copr's `copr-be.conf` to the equivalent rpmsmith configuration."""

import configparser
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rpmsmith_backend.config.settings import Config
from rpmsmith_backend.copr.bus_config import convert_buses, read_text
from rpmsmith_backend.copr.pulp_config import convert_pulp_config
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.validation import format_validation_error, validate_table

# Why a key is not imported, by a regular expression for its name.
UNSUPPORTED_KEYS = {
    r"build_groups|vm_\w+|group\d+_\w+|num_workers|consecutive_failure_threshold": "Copr ignores it too",
    r"gently_gpg_sha256": "new signatures always use SHA-256",
    r"redis_\w+": "rpmsmith starts a private Redis, unless you set redis_url",
    r"log_\w+": "the log goes to standard error, and to log/rpmsmith.log in the state directory",
    r"fedmsg_enabled": "only fedora-messaging and STOMP are supported",
    r"sentry_dsn": "errors are not reported to Sentry",
    r"statsdir|stats_templates_dir": "Copr's own scripts still read them",
    r"aws_cloudfront_distribution": "no CDN is invalidated",
    r"rpmeta_\w+": "build times are not predicted",
}


class CoprConfigReader:
    """Reads the file's values, and records the keys that were read so that the others can be reported."""

    def __init__(self, path: Path) -> None:
        self.path, self.notes = path, list[str]()
        self._parser, self._used_keys = configparser.ConfigParser(), set[tuple[str, str]]()
        try:
            self._parser.read_string(read_text(path), path.name)
        except configparser.MissingSectionHeaderError as error:
            raise BadRequest(f"{path}: line {error.lineno} comes before [backend]") from None
        except configparser.ParsingError as error:  # its message quotes the line, which may be the password
            raise BadRequest(f"{path}: line {error.errors[0][0]} is not `key = value`") from None
        except configparser.Error as error:
            raise BadRequest(str(error)) from None

    def get_value[T](self, key: str, default: T, convert: Callable[[str], T], section: str = "backend") -> T:
        self._used_keys.add((section, key))
        try:
            text = self._parser.get(section, key, fallback="").strip()
            if re.search(r"\s[#;]|^[\"'].*[\"']$", text):
                self.notes.append(f"{key} has quotes or a comment, which are part of its value, as for Copr")
            return convert(text) if text else default
        except configparser.InterpolationError:
            raise BadRequest(f"{self.path}: {key}: write a % as %%") from None
        except ValueError as error:
            raise BadRequest(f"{self.path}: {key}: {error}") from None

    def get_required_value(self, key: str, default: str) -> str:
        """Read a key whose `default` in Copr is only a placeholder, and add a note if it is unset."""
        if not (value := self.get_value(key, "", str)):
            self.notes.append(f"{key} is not set, so Copr's placeholder {default} is used")
        return value or default

    def report_unused_keys(self) -> None:
        keys_by_reason: dict[str, list[str]] = {}
        for section in self._parser.sections():
            for key in self._parser.options(section):
                if (section, key) not in self._used_keys and key not in self._parser.defaults():
                    reasons = (
                        text for pattern, text in UNSUPPORTED_KEYS.items() if re.fullmatch(pattern, key)
                    )
                    reason = next(reasons, f"Copr reads no such key in [{section}]")
                    keys_by_reason.setdefault(reason, []).append(key)
        self.notes += [
            f"not imported: {', '.join(keys)} ({reason})" for reason, keys in keys_by_reason.items()
        ]


def convert_config(
    path: Path, bus_directory: Path | None, pulp_config: Path | None = None
) -> tuple[dict[str, Any], list[str]]:
    """Return the configuration's tables, and notes for the operator."""
    reader = CoprConfigReader(path)
    if not (results := reader.get_value("destdir", "", str)):
        raise BadRequest(f"{path}: [backend] has no destdir; is this a copr-be.conf?")
    if not results.startswith("/"):
        reader.notes.append(f"destdir is not an absolute path: check results_dir, which is {results}")
    prune_workers = reader.get_value("prune_workers", None, _parse_count)
    # Copr prunes outside its action workers.
    action_slots = reader.get_value("actions_max_workers", 10, _parse_count) + (prune_workers or 0)
    tables = {
        "results_dir": results,
        "results_url": reader.get_required_value("results_baseurl", "http://copr-be"),
        "copr": {
            "frontend_url": reader.get_required_value("frontend_base_url", "http://copr-fe"),
            "password": reader.get_required_value("frontend_auth", "PASSWORDHERE"),
            "poll_seconds": reader.get_value("sleeptime", None, _parse_count),
        },
        "limits": {"timeout": reader.get_value("timeout", 21_600, _parse_count, "builder")},
        "scheduling": _convert_scheduling(reader),
        "workers": {"action_slots": action_slots},
        "signing": _convert_signing(reader),
        "bus": convert_buses(bus_directory, path.with_name("msgbuses"), reader.notes),
        "prune": {"days": reader.get_value("prune_days", None, _parse_integer), "workers": prune_workers},
        "pulp": _convert_pulp(reader, pulp_config),
        "pools": [_convert_pool(reader)],
    }
    reader.report_unused_keys()
    tables = _remove_empty_values(tables)
    try:
        validate_table(tables, Config, path.absolute().parent)
    except ValidationError as error:
        raise BadRequest(
            f"{path} converts to an invalid configuration: {format_validation_error(error)}"
        ) from None
    return tables, [*reader.notes, "the output holds the frontend's password: keep it private"]


def _convert_scheduling(reader: CoprConfigReader) -> dict[str, Any]:
    return {
        "total": reader.get_value("builds_max_workers", 60, _parse_count),
        "per_owner": reader.get_value("builds_max_workers_owner", 20, _parse_count),
        "per_sandbox": reader.get_value("builds_max_workers_sandbox", 10, _parse_count),
        "user_ssh_per_owner": reader.get_value("builds_max_userssh", 2, _parse_count),
        "blocked_owners": reader.get_value("blocked_owners", None, lambda text: re.findall(r"[^,\s]+", text)),
        "per_arch": reader.get_value("builds_max_workers_arch", None, _parse_counts),
        "per_arch_and_owner": reader.get_value("builds_max_workers_arch_per_owner", None, _parse_counts),
        "per_tag": reader.get_value("builds_max_workers_tag", None, _parse_counts),
    }


def _convert_signing(reader: CoprConfigReader) -> dict[str, Any]:
    domain, keygen = (
        reader.get_value("sign_domain", "fedorahosted.org", str),
        reader.get_value("keygen_host", "", str),
    )
    if not reader.get_value("do_sign", False, _parse_boolean):
        reader.notes.append(
            "do_sign is off, but rpmsmith always signs: with keys of its own, in the state directory. "
            "`rpmsmith key rotate` signs what a project has already published"
        )
        return {"domain": domain}
    if not keygen:
        reader.notes.append(
            "keygen_host is not set, and its default is Fedora's host: set signing.keygen_url"
        )
    reader.notes.append("rpmsmith always signs, repodata too: here through /bin/sign and /etc/sign.conf")
    return {"backend": "obs-sign", "domain": domain, "keygen_url": f"http://{keygen}" if keygen else None}


def _convert_pulp(reader: CoprConfigReader, pulp_config: Path | None) -> dict[str, Any]:
    content_url, content_guard = (
        reader.get_value(f"pulp_content_{name}", None, str) for name in ("url", "guard")
    )
    table = convert_pulp_config(pulp_config, content_url, reader.notes)
    return table and {**table, "content_guard": content_guard}


def _convert_pool(reader: CoprConfigReader) -> dict[str, Any]:
    return {
        "name": "resalloc",
        "driver": "resalloc",
        "recipe": "copr-rpmbuild",
        "chroots": ["*"],
        "tags": ["*"],
        "url": reader.get_value("resalloc_connection", "http://localhost:49100", str),
        "ssh_config": reader.get_value("builder_config", "/home/copr/.ssh/builder_config", str, "ssh"),
        "user": reader.get_value("build_user", "mockbuilder", str),
        "capacity": reader.get_value("builds_max_workers", 60, _parse_count),
    }


def _remove_empty_values(table: dict[str, Any]) -> dict[str, Any]:
    cleaned = {
        key: _remove_empty_values(value) if isinstance(value, dict) else value for key, value in table.items()
    }
    return {key: value for key, value in cleaned.items() if value not in (None, {}, [])}


def _parse_integer(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise ValueError(f"{text!r} is not a non-negative integer")
    return int(text)


def _parse_count(text: str) -> int:
    if not (number := _parse_integer(text)):
        raise ValueError("should be at least 1")
    return number


def _parse_counts(text: str) -> dict[str, int]:
    counts = {}
    for entry in text.split(","):
        name, _, number = (part.strip() for part in entry.partition("="))
        if not name or not number or name in counts:
            raise ValueError(f"write NAME=COUNT,NAME=COUNT with each name once, not {entry.strip()!r}")
        counts[name] = _parse_count(number)
    return counts


def _parse_boolean(text: str) -> bool:
    if (value := configparser.ConfigParser.BOOLEAN_STATES.get(text.lower())) is None:
        raise ValueError(f"{text!r} is neither true nor false")
    return value
