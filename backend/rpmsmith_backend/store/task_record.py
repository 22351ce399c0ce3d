"""The JSON of `Task.record`: data that only the task's origin, its recipe and its stages use."""

from typing import TypedDict

from rpmsmith_backend.responses import SpecInfo, UninstallablePackage


class SourcePackage(TypedDict):
    name: str
    epoch: int | None
    version: str
    release: str
    architecture_specific_tags: dict[str, dict[str, list[str]]]


class CopySource(TypedDict):
    project: str
    build: int  # 0 if its result directory has no id


class TaskRecord(TypedDict, total=False):
    # The attempts that failed while the builders' disk was full.
    full_disk_count: int

    # A native task: whether its `repos` need not be among build_roots.allowed_repos.
    trusted_repos: bool
    # A native task: the private projects among its `repos`, and the secret part of its builder's password.
    private_scopes: list[str]
    secret: str
    # A native task, once it has been built: whether the worker resolved its build root.
    has_clean_root: bool
    # A native task: whether it publishes nothing.
    scratch: bool
    # A native task: the seconds for which its builder is kept after a failure, and why that has ended.
    keep_time: int
    release_cause: str
    # A native task that publishes the RPMs of its build's upload. It starts in `check`.
    has_ready_rpms: bool
    # A native task, once its packages have been checked against its repositories.
    uninstallable: list[UninstallablePackage]

    # A task of `retry --failed`: the task whose variants it starts with.
    reused_task_id: int
    # Such a task, or a part. See `Task.release_build_id`.
    release_build_id: int
    # A task whose variants may spread over builders, and each of its parts.
    part_ids: list[int]
    parent_task_id: int

    # A task that a fork or a promotion has copied.
    copied_from: CopySource

    # An evaluation, once it has ended.
    specs: list[SpecInfo]

    # A Copr task, once it has started: also the other fields of `rpmsmith_worker.origins.copr.CoprRecord`.
    appstream: bool

    # A Copr source task, once it has been built.
    source: SourcePackage
    srpm: str
