"""Each project's public keys, in one JSON file that is replaced atomically, so that readers need no lock."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from rpmsmith_osutil.files import create_directory, write_atomically
from rpmsmith_osutil.locks import lock_file
from rpmsmith_signer.errors import SignerError, translate_os_errors
from rpmsmith_signer.keys import Key, read_key, split_project


@dataclass(frozen=True)
class KeyRecord:
    key: Key
    retired: dict[str, str]
    """The project's earlier public keys, by fingerprint."""
    pending: Key | None = None
    """The next key. It signs nothing until it is activated, so that it can be published first."""

    @property
    def fingerprints(self) -> set[str]:
        return {*self.retired, *(key.fingerprint for key in (self.key, self.pending) if key)}


class KeyStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._projects_directory = directory / "projects"

    def read_record(self, project: str) -> KeyRecord | None:
        return _load_record(self._get_record_path(project))

    def list_records(self) -> list[KeyRecord]:
        key_records = (
            record for path in self._projects_directory.glob("*.json") if (record := _load_record(path))
        )
        return sorted(key_records, key=lambda record: record.key.project)

    @contextmanager
    def lock_project(self, project: str) -> Iterator[KeyRecord | None]:
        """Lock the project, and yield its record as read under the lock."""
        lock_path = self._get_record_path(project).with_suffix(".lock")
        with translate_os_errors(f"cannot store the key of {project}"):
            create_directory(self._directory, 0o700)
            create_directory(self._projects_directory, 0o700)
            with lock_file(lock_path):
                yield self.read_record(project)

    def save_key(self, key: Key, old: KeyRecord | None, pending: Key | None = None) -> KeyRecord:
        """Store `key` as the current key and retire the key of `old`. The caller must hold `lock_project`."""
        retired = old.retired | {old.key.fingerprint: old.key.armored} if old else {}
        retired.pop(key.fingerprint, None)
        record = KeyRecord(key, retired, pending)
        with write_atomically(self._get_record_path(key.project), 0o600) as file:
            file.write(json.dumps(asdict(record), indent=2, default=datetime.isoformat).encode())
        return record

    def _get_record_path(self, project: str) -> Path:
        owner, name = split_project(project)
        return self._projects_directory / f"{owner}#{name}.json"


def _load_record(path: Path) -> KeyRecord | None:
    try:
        stored = json.loads(path.read_bytes())
        pending = stored.get("pending")  # earlier releases did not write it
        return KeyRecord(_parse_key(stored["key"]), stored["retired"], pending and _parse_key(pending))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SignerError(f"cannot read the key store: {error}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SignerError(f"{path} is corrupt ({error!r}); restore it from a backup") from error


def _parse_key(fields: dict[str, Any]) -> Key:
    expires, offline_keys = fields.pop("expires"), fields.pop("offline_keys", None)
    key = Key(
        **fields, expires=expires and datetime.fromisoformat(expires), offline_keys=tuple(offline_keys or ())
    )
    return _upgrade_key(key) if offline_keys is None else key


@lru_cache(maxsize=1024)
def _upgrade_key(key: Key) -> Key:
    """Select the signing key of a record that an earlier release wrote."""
    try:
        return read_key(key.project, key.armored)
    except SignerError:  # reported when it signs, and it must remain possible to rotate it
        return key
