"""Resolve the packages of a `build` command, collect their sources, and upload them."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rpmsmith_backend.request import MAX_LABEL_COUNT, BuildRequest, Variant
from rpmsmith_cli.client import Client
from rpmsmith_cli.connection import get_state_dir, list_private_paths
from rpmsmith_cli.display import track_progress
from rpmsmith_cli.sources.evaluation import evaluate_specs
from rpmsmith_cli.sources.locator import SourceLocator
from rpmsmith_cli.sources.manifest import Manifest, ManifestVariant
from rpmsmith_cli.sources.package_resolver import PackageResolver
from rpmsmith_cli.sources.source_collector import SourceCollector
from rpmsmith_cli.sources.spec import Spec
from rpmsmith_cli.sources.upload_archive import UploadArchive
from rpmsmith_cli.sources.workspace import Workspace


def upload_packages(
    options: Namespace, client: Client, manifest: Manifest, request: BuildRequest
) -> BuildRequest:
    """Return `request` with its upload, variants, package and version."""

    def upload_variants(create_variants: Callable[[UploadArchive], list[Variant]]) -> BuildRequest:
        archive = UploadArchive(get_state_dir(options), list_private_paths(options))
        variants = create_variants(archive)
        upload = client.upload(track_progress(archive.generate_chunks(), archive.size, "Uploading"))
        return replace(request, upload=upload["id"], variants=variants)

    def evaluate_revisions(variant: ManifestVariant, locators: Sequence[SourceLocator]) -> list[Spec]:
        revisions = [
            SourceCollector(replace(variant, name=None), each, index) for index, each in enumerate(locators)
        ]
        evaluate_specs(client, revisions, upload_variants)
        return [next(iter(each.specs_by_chroot.values())) for each in revisions]

    with Workspace(_get_lookaside(options)) as workspace:
        resolver = PackageResolver(workspace, options.spec, options.archive, options.keep_release)
        collectors = [
            SourceCollector(
                variant, resolver.resolve(str(variant.spec), partial(evaluate_revisions, variant)), index
            )
            for index, variant in enumerate(manifest.variants)
        ]
        first = collectors[0]
        first.needs_evaluation |= not (manifest.name or first.spec.name)
        if pending := [each for each in collectors if each.needs_evaluation]:
            evaluate_specs(client, pending, upload_variants)
        request = upload_variants(lambda archive: [each.create_variant(archive) for each in collectors])
    return replace(
        _add_commit_label(request), package=manifest.name or first.spec.name, version=first.spec.evr
    )


def _get_lookaside(options: Namespace) -> str | None:
    if not (text := options.lookaside or os.environ.get("RPMSMITH_LOOKASIDE")):
        return None
    from rpmsmith_cli.sources.distgit import parse_lookaside

    return parse_lookaside(text)


def _add_commit_label(request: BuildRequest) -> BuildRequest:
    """Uncommitted changes make the label differ from the commit's, so that a search for that omits them."""
    revisions = [variant.revision for variant in request.variants if variant.revision]
    if len({revision.commit for revision in revisions}) != 1 or len(request.labels) >= MAX_LABEL_COUNT:
        return request
    label = revisions[0].commit + "-dirty" * any(revision.dirty for revision in revisions)
    return replace(request, labels={"commit": label} | request.labels)
