"""Creates a native task's in-toto statement, with a SLSA v1 predicate. See docs/provenance.md."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.builds.submission import load_request
from rpmsmith_backend.request import BuildRequest, Revision, Variant
from rpmsmith_backend.states import State
from rpmsmith_backend.store import uploads
from rpmsmith_backend.store.tables import Build, Task
from rpmsmith_createrepo.package import Package
from rpmsmith_osutil.urls import redact_url
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.results.provenance.build_root import RootPackage, read_root_packages
from rpmsmith_worker.results.provenance.signed_statement import Descriptor, describe_rpm
from rpmsmith_worker.results.provenance.upload_digests import UploadDigests, normalize_path

STATEMENT_TYPE, PREDICATE_TYPE = "https://in-toto.io/Statement/v1", "https://slsa.dev/provenance/v1"
BUILD_TYPE, ADD_TYPE = "urn:rpmsmith:build-type:build:v1", "urn:rpmsmith:build-type:add:v1"
MAX_LISTED_SOURCE_COUNT = 1000  # a larger directory gets one digest


def create_statement(context: TaskContext, staging_dir: Path, packages: Sequence[Package]) -> dict[str, Any]:
    """`packages` are the signed RPMs in `staging_dir`."""
    task, installation = context.task, context.services.installation
    request, internal = context.services.database.read_with_retry(lambda session: _read_rows(session, task))
    digests = UploadDigests(
        uploads.get_archive_path(installation, request.upload), context.cancellation.check
    )
    root_packages = list(_describe_root(task, staging_dir))
    if request.variants:
        listing = "clean-root" if task.record.get("has_clean_root") else "rpm-database"
        internal["buildRoot"] = listing if root_packages else "unknown"
    return {
        "_type": STATEMENT_TYPE,
        "subject": [describe_rpm(staging_dir, Path(each.href).name, each.checksum) for each in packages],
        "predicateType": PREDICATE_TYPE,
        "predicate": {
            "buildDefinition": {
                "buildType": BUILD_TYPE if request.variants else ADD_TYPE,
                "externalParameters": _describe_request(request, task),
                "internalParameters": internal,
                "resolvedDependencies": [*_describe_sources(request, task.chroot, digests), *root_packages],
            },
            "runDetails": {
                "builder": {
                    "id": installation.config.results_url or f"rpmsmith://{installation.config.host_name}",
                    "version": {"rpmsmith": _get_version()},
                },
                "metadata": {
                    "invocationId": task.key,
                    "startedOn": _format_time(task.started_at),
                    "finishedOn": _format_time(None),
                },
            },
        },
    }


def _read_rows(session: Session, task: Task) -> tuple[BuildRequest, dict[str, Any]]:
    """Return the request and the internal parameters."""
    build = session.get_one(Build, task.build_id)
    query = select(Task.builder_pool, Task.builder_host).where(Task.builder_pool.is_not(None))
    builders = session.execute(query.where(Task.id.in_([task.id, *task.record.get("part_ids", ())])))
    internal = {
        "build": build.id,
        "retryOf": build.retry_of,
        "reusesResults": "reused_task_id" in task.record,
        "token": build.token_name,
        "builders": [{"pool": pool, "host": host} for pool, host in dict.fromkeys(map(tuple, builders))],
    }
    return load_request(build), internal


def _describe_request(request: BuildRequest, task: Task) -> dict[str, Any]:
    """The values of `environment`, and the credentials in URLs, are secrets."""
    common = {
        "project": str(task.project),
        "chroot": task.chroot,
        "devel": task.devel,
        "labels": request.labels,
    }
    if not request.variants:
        return common | {"rpms": request.rpms}
    return common | {
        "variants": [
            {
                "name": variant.name,
                "file": variant.file,
                "sources": _get_sources(variant, task.chroot),
                "defines": variant.defines,
                "inputs": [
                    {"path": each.path, "macro": each.macro, "at": each.at} for each in variant.inputs
                ],
            }
            for variant in request.variants
        ],
        "defines": request.defines,
        "with": request.with_options,
        "without": request.without_options,
        "environment": sorted(request.environment),
        "repos": [redact_url(url) for url in request.repos],
        "network": request.network,
        "binaryOnly": request.binary_only,
        "nocheck": request.nocheck,
        "chain": request.chain,
        "tags": request.tags,
    }


def _describe_sources(request: BuildRequest, chroot: str, digests: UploadDigests) -> list[Descriptor]:
    described: dict[str, Descriptor] = {}  # by path: variants may share files
    revisions = defaultdict[Revision, list[str]](list)

    def add_file(path: str, role: str) -> None:
        if path in digests.files:
            descriptor = {"digest": {"sha256": digests.files[path]}, "annotations": {"role": role}}
        else:
            descriptor = {
                "annotations": {"role": role, "linkTarget": _format_path(digests.links.get(path, ""))}
            }
        described.setdefault(path, {"name": _format_path(path), **descriptor})

    def add_directory(path: str, role: str) -> None:
        if (name := f"{normalize_path(path)}/") not in described:
            digest = {"dirHash": digests.hash_directory(path)}
            described[name] = {"name": name, "digest": digest, "annotations": {"role": role}}

    for path in request.rpms:
        add_file(normalize_path(path), "rpm")
    for variant in request.variants:
        add_file(
            normalize_path(variant.file), "source-rpm" if variant.file.lower().endswith(".rpm") else "spec"
        )
        if variant.revision:
            revisions[variant.revision].append(str(variant.name))
    for directory in dict.fromkeys(filter(None, (_get_sources(each, chroot) for each in request.variants))):
        if len(paths := digests.list_paths(directory)) > MAX_LISTED_SOURCE_COUNT:
            add_directory(directory, "source")
        else:
            for path in paths:
                add_file(path, "source")
    for variant in request.variants:
        for each in variant.inputs:
            add_directory(each.path, "input")
    return [*(_describe_revision(*item) for item in revisions.items()), *described.values()]


def _describe_revision(revision: Revision, variant_names: list[str]) -> Descriptor:
    descriptor: Descriptor = {
        "digest": {"gitCommit": revision.commit},
        "annotations": {
            "role": "commit",
            "dirty": revision.dirty,
            "spec": revision.spec,
            "variants": variant_names,
        },
    }
    if revision.url:
        descriptor["uri"] = f"git+{redact_url(revision.url)}" + f"@{revision.ref}" * bool(revision.ref)
    return descriptor


def _describe_root(task: Task, staging_dir: Path) -> Iterator[Descriptor]:
    """A package has `variants` only if some variant was built without it."""
    names = [each["name"] for each in task.summary if each["state"] == State.SUCCEEDED]
    users = defaultdict[RootPackage, list[str]](list)
    for name in names:
        log_dir = staging_dir / "variants" / name if len(task.summary) > 1 else staging_dir
        for package in read_root_packages(log_dir, has_clean_root=task.record.get("has_clean_root", False)):
            users[package].append(name)
    for package in sorted(users):
        descriptor: Descriptor = {"name": package.nevra, "annotations": {"role": "build-root"}}
        if package.checksum:
            descriptor["digest"] = {package.algorithm: package.checksum}
            descriptor["annotations"]["repository"] = package.repository
        if len(users[package]) < len(names):
            descriptor["annotations"]["variants"] = users[package]
        yield descriptor


def _get_sources(variant: Variant, chroot: str) -> str | None:
    return variant.chroot_sources.get(chroot, variant.sources)


def _format_path(path: str) -> str:
    """JSON must be valid Unicode, and a file's name need not be."""
    return path.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _format_time(timestamp: float | None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(timestamp))


@cache
def _get_version() -> str:
    return version("rpmsmith")
