"""`build`, `add` and `retry`."""

import getpass
import os
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project
from rpmsmith_backend.request import BuildRequest
from rpmsmith_backend.responses import BuildInfo
from rpmsmith_backend.validation import read_toml
from rpmsmith_cli.arguments import parse_define, parse_environment, parse_labels, parse_repository
from rpmsmith_cli.client import Client
from rpmsmith_cli.connection import create_client
from rpmsmith_cli.display import print_build, track_progress
from rpmsmith_cli.exit_cancellation import cancel_on_exit, continue_on_exit
from rpmsmith_cli.polling import get_exit_status, wait_quietly, wait_with_log
from rpmsmith_cli.sources.manifest import InputTree, Manifest, ManifestVariant, is_manifest
from rpmsmith_cli.sources.package_upload import upload_packages


def submit_build(options: Namespace) -> int:
    project, manifest = Project.parse(options.project), _merge_manifests(options)
    repos, labels = list(map(parse_repository, options.repos)), parse_labels(options.labels)
    environment = parse_environment(options.variables)
    request = BuildRequest(
        project=str(project),
        upload="",
        variants=[],
        chroots=options.chroots,
        chain=manifest.chain,
        submitter=_get_user_name(),
        with_options=options.with_options,
        without_options=options.without_options,
        binary_only=manifest.binary_only,
        repos=repos,
        network=options.network,
        devel=options.devel,
        tags=options.tags,
        timeout=options.timeout,
        priority=options.priority,
        background=options.background,
        after=options.after,
        labels=labels,
        environment=environment,
        nocheck=options.nocheck,
        scratch=options.scratch,
        keep=options.keep,
        keep_time=options.keep_for,
    )
    client = create_client(options)
    request = upload_packages(options, client, manifest, request)
    with client.delete_upload_on_rejection(request.upload):
        build = client.submit(request)
    return _wait_and_report(options, client, build)


def add_rpms(options: Namespace) -> int:
    client = create_client(options)
    build = client.add(
        options.project,
        options.rpms,
        wrap_chunks=partial(track_progress, label="Uploading"),
        chroots=options.chroots,
        package=options.name,
        submitter=_get_user_name(),
        devel=options.devel,
        after=options.after,
        labels=parse_labels(options.labels),
    )
    return _wait_and_report(options, client, build)


def retry_build(options: Namespace) -> int:
    client = create_client(options)
    return _wait_and_report(options, client, client.retry(options.id, failed=options.failed))


def _wait_and_report(options: Namespace, client: Client, build: BuildInfo) -> int:
    with (cancel_on_exit if options.cancel_on_exit else continue_on_exit)(client, build["id"]):
        if options.nowait:
            pass
        elif options.json or options.quiet:
            build = wait_quietly(client, build["id"])
        else:
            print(f"Build {build['id']} is accepted", file=sys.stderr, flush=True)
            build = wait_with_log(client, build)
            print(file=sys.stderr)
    print_build(build, as_json=options.json)
    return get_exit_status(build)


def _merge_manifests(options: Namespace) -> Manifest:
    """Merge the FILE arguments into one manifest of self-contained variants. Options override manifests."""
    sources = Path(options.sources) if options.sources else None
    defines, inputs = dict(map(parse_define, options.defines)), tuple(map(_parse_input, options.inputs))
    manifests = [
        read_toml(Path(location), Manifest)
        if is_manifest(location)
        else Manifest((ManifestVariant(location),))
        for location in options.files
    ]
    variants = tuple(
        ManifestVariant(
            variant.spec,
            variant.name,
            sources or variant.sources,
            variant.defines | defines,
            variant.inputs + inputs,
        )
        for manifest in manifests
        for variant in manifest.resolve_variants()
    )
    binary_only_values = {manifest.binary_only or options.binary_only for manifest in manifests}
    if len(binary_only_values) > 1:
        raise BadRequest(
            "binary_only applies to a whole build, but only some of these files set it: add --binary-only"
        )
    name = next((manifest.name for manifest in manifests if manifest.name), None)
    chain = options.chain or any(manifest.chain for manifest in manifests)
    return Manifest(variants, options.name or name, binary_only_values.pop(), chain)


def _parse_input(text: str) -> InputTree:
    target, _, directory = text.partition("=")
    if not target or not directory:
        raise BadRequest(f"--input {text!r}: expected MACRO=DIR or /PATH=DIR")
    path = Path(os.path.expanduser(directory))
    return InputTree(path, at=target) if target.startswith("/") else InputTree(path, macro=target)


def _get_user_name() -> str | None:
    try:
        return getpass.getuser()
    except KeyError, OSError:  # a uid without a name, as in many containers
        return None
