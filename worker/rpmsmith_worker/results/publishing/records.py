"""The objects that record what rpmsmith has written to a destination. Nothing else is ever deleted."""

import dataclasses
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any, ClassVar

from rpmsmith_worker.errors import PublishError
from rpmsmith_worker.results.publishing.object_store import ObjectStore

FORMAT = 1
PACKAGES, GENERATIONS = "packages", "generations"
PATH_COMPONENT = r"(?!\.\.?(?:/|$))[^/\x00]+"
RECORDED_KEY = re.compile(f"(?:{PACKAGES}|{GENERATIONS})(?:/{PATH_COMPONENT})+")


@dataclass
class DestinationRecord:
    """`keys` has the armored blocks of pubkey.gpg, by their fingerprints."""

    file_name: ClassVar[str] = "rpmsmith-destination.json.gz"
    project: str = ""
    public_url: str = ""
    chroots: list[str] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)
    retired_keys: dict[str, float] = field(
        default_factory=dict
    )  # since when no current generation needs them

    def is_valid(self) -> bool:
        return all(re.fullmatch(PATH_COMPONENT, chroot) for chroot in self.chroots)


@dataclass
class ChrootRecord:
    """Keys are relative to the chroot's directory. Each is in one of `current`, `pending` and `retired`."""

    file_name: ClassVar[str] = "rpmsmith-chroot.json.gz"
    generation: str = ""
    revision: str = ""  # of the repository that the generation was made from
    current: list[str] = field(default_factory=list)  # they exist, and the generation needs them
    pending: list[str] = field(default_factory=list)  # they may exist, and clients may be using them
    retired: dict[str, float] = field(default_factory=dict)  # since when the mirrorlist has not led to them
    statements: dict[str, str] = field(default_factory=dict)  # their versions, by result directory

    @property
    def has_objects(self) -> bool:
        return bool(self.current or self.pending or self.retired)

    def is_valid(self) -> bool:
        return all(map(RECORDED_KEY.fullmatch, (*self.current, *self.pending, *self.retired)))


class RecordFile[Record: DestinationRecord | ChrootRecord]:
    """`save` raises ConcurrentChange if another process has written the record since this one read it."""

    def __init__(self, store: ObjectStore, record_type: type[Record], directory: str = "") -> None:
        self._store, self.key = store, f"{directory}/{record_type.file_name}".removeprefix("/")
        self.stored = store.read(self.key)
        try:
            self._json = zlib.decompress(self.stored.content, wbits=31) if self.stored else b""
            fields: dict[str, Any] = json.loads(self._json or f'{{"format": {FORMAT}}}')
            is_known_format = fields.pop("format") == FORMAT
            self.record: Record = record_type(**fields)
            is_valid = is_known_format and self.record.is_valid()
        except zlib.error, ValueError, TypeError, LookupError, AttributeError:
            is_valid = False
        if not is_valid:
            raise PublishError(f"{store.location}/{self.key} is corrupt, or from a later release of rpmsmith")

    def save(self) -> None:
        fields = {each.name: getattr(self.record, each.name) for each in dataclasses.fields(self.record)}
        if (text := json.dumps({"format": FORMAT, **fields}).encode()) != self._json:
            content = zlib.compress(text, 2, wbits=31)
            self.stored, self._json = self._store.replace(self.key, content, self.stored), text
