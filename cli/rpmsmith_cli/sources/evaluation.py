"""Ask each chroot's rpm which files the specs name, and supply those that it reads while parsing them."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

from rpmsmith_backend.errors import BadRequest, RpmsmithError
from rpmsmith_backend.request import BuildRequest, Variant
from rpmsmith_backend.responses import ChrootEvaluation, SpecInfo
from rpmsmith_backend.states import FINAL
from rpmsmith_cli.client import Client
from rpmsmith_cli.display import StatusLine
from rpmsmith_cli.sources.source_collector import SourceCollector
from rpmsmith_cli.sources.spec import Spec
from rpmsmith_cli.sources.upload_archive import UploadArchive

MAX_ROUND_COUNT = 50

type Upload = Callable[[Callable[[UploadArchive], list[Variant]]], BuildRequest]


def evaluate_specs(client: Client, collectors: Sequence[SourceCollector], upload: Upload) -> None:
    """Fill in each collector's `specs_by_chroot`. A spec that rpm rejects is left to its build."""
    for _ in range(MAX_ROUND_COUNT):
        chroots = _run_evaluation(client, upload(partial(_create_variants, collectors)))
        collectors = [
            collector
            for index, collector in enumerate(collectors)
            if _apply_results(collector, {each["chroot"]: each["specs"][index] for each in chroots})
        ]
        if not collectors:
            return
    raise BadRequest(
        f"{collectors[0].locator.label} still reads more files after {MAX_ROUND_COUNT} evaluations: "
        "put its sources in a directory and pass --sources"
    )


def _create_variants(collectors: Sequence[SourceCollector], archive: UploadArchive) -> list[Variant]:
    return [collector.create_evaluated_variant(archive) for collector in collectors]


def _run_evaluation(client: Client, request: BuildRequest) -> list[ChrootEvaluation]:
    evaluation, line = None, StatusLine()
    try:
        evaluation = client.submit_evaluation(request)
        while (evaluation := client.get_evaluation(evaluation["id"], wait=2))["state"] not in FINAL:
            waiting = next(filter(None, (each["waiting"] for each in evaluation["chroots"])), None)
            line.show("Evaluating the spec on a builder" + (f": {waiting}" if waiting else ""))
    finally:
        line.clear()
        with suppress(RpmsmithError):
            if evaluation:
                client.delete_evaluation(evaluation["id"])
            client.delete_upload(request.upload)
    for each in evaluation["chroots"]:
        if each["reason"]:
            raise RpmsmithError(f"cannot evaluate the spec for {each['chroot']}: {each['reason']['message']}")
    return evaluation["chroots"]


def _apply_results(collector: SourceCollector, results: dict[str, SpecInfo]) -> bool:
    """Return whether the spec has to be evaluated again, with more files."""
    collector.specs_by_chroot = {
        chroot: Spec(
            info["name"],
            info["epoch"],
            info["version"],
            info["release"],
            info["sources"],
            info["patches"],
            info["prep"],
            info["is_excluded"],
        )
        for chroot, info in results.items()
    }
    if collector.variant.sources:
        return False
    paths = {path for info in results.values() for path in info["missing_files"]} - {
        *collector.included_files
    }
    relative_paths = sorted(path for path in paths if {"/", ".."}.isdisjoint(PurePosixPath(path).parts))
    files = {path: file for path in relative_paths if (file := collector.locator.find_local_file(path))}
    collector.included_files |= files
    if len(paths) > len(relative_paths) and collector.variant.inputs and not collector.reads_inputs:
        collector.reads_inputs = True
        return True
    for path in () if files else relative_paths:
        message = f"{collector.locator.label} reads {path!r}, which is not a file among its sources"
        print(f"Warning: {message}. --sources DIR sends a whole directory", file=sys.stderr)
    return bool(files)
