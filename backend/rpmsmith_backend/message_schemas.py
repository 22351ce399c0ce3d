"""The fedora-messaging schemas of rpmsmith's own topics.

Every consumer on a host loads this module through its entry points, so it imports nothing else of rpmsmith.
A version may gain keys and values of `cause`. Any other change needs a new version.
"""

from typing import Any

from fedora_messaging.message import Message

STRING, BOOLEAN, INTEGER = {"type": "string"}, {"type": "boolean"}, {"type": "integer"}
OPTIONAL_STRING = {"type": ["string", "null"]}
LABELS = {"type": "object", "additionalProperties": STRING}


def _define_object(**properties: object) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _define_body(description: str, **properties: object) -> dict[str, Any]:
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "description": description}
    return header | _define_object(project=STRING, what=STRING, **properties)


REASON = _define_object(code=STRING, blame=STRING, message=STRING) | {"type": ["object", "null"]}
PACKAGES = {
    "type": "array",
    "items": _define_object(
        name=STRING,
        epoch=INTEGER,
        version=STRING,
        release=STRING,
        arch=STRING,
        url=STRING,
        sha256=OPTIONAL_STRING,
    ),
}


class ProjectMessage(Message):
    @property
    def app_name(self) -> str:
        return "rpmsmith"

    @property
    def summary(self) -> str:
        return str(self.body["what"])

    def __str__(self) -> str:
        return self.summary


class BuildFinishedV1(ProjectMessage):
    topic = "rpmsmith.build.finished"
    body_schema = _define_body(
        "The last task of a build has ended",
        build=INTEGER,
        package=OPTIONAL_STRING,
        version=OPTIONAL_STRING,
        state=STRING,
        devel=BOOLEAN,
        labels=LABELS,
        tasks={"type": "array", "items": _define_object(chroot=STRING, state=STRING, reason=REASON)},
    )


class RepositoryChangedV1(ProjectMessage):
    topic = "rpmsmith.repository.changed"
    body_schema = _define_body(
        "A repository lists other packages",
        chroot=STRING,
        devel=BOOLEAN,
        repository_url=STRING,
        cause=STRING,
        build={"type": ["integer", "null"]},
        labels=LABELS,
        reset=BOOLEAN,
        removed=PACKAGES,
        added=PACKAGES,
        part=INTEGER,
        parts=INTEGER,
    )


class RepositoryPublishedV1(ProjectMessage):
    topic = "rpmsmith.repository.published"
    body_schema = _define_body(
        "A directory or a bucket serves another state of a repository",
        chroot=STRING,
        repository_url=OPTIONAL_STRING,
        mirrorlist_url=STRING,
        repo_file_url=STRING,
    )


class KeyChangedV1(ProjectMessage):
    topic = "rpmsmith.key.changed"
    body_schema = _define_body(
        "A project has a new signing key", fingerprint=STRING, previous_fingerprint=STRING
    )
