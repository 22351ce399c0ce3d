"""Convert local files into the variants of a request, and add them to the upload archive."""

import dataclasses
import re
from contextlib import nullcontext, suppress
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import RPM_MAGIC, get_source_file_name
from rpmsmith_backend.request import Input, Variant
from rpmsmith_cli.sources.locator import SourceLocator
from rpmsmith_cli.sources.manifest import ManifestVariant
from rpmsmith_cli.sources.spec import Spec, read_spec
from rpmsmith_cli.sources.upload_archive import UploadArchive

ABSENT_INPUT = "/absent-input"  # the value of an input's macro in an evaluation that is sent no inputs


class SourceCollector:
    """The files of one variant. `index` is its position in the request."""

    def __init__(self, variant: ManifestVariant, locator: SourceLocator, index: int) -> None:
        self.variant, self.locator, self._directory = variant, locator, f"variants/{index}"
        path = locator.spec
        if not path.is_file():
            raise BadRequest(f"{path}: {'not a file' if path.exists() else 'no such file'}")
        with path.open("rb") as file:
            is_source_rpm = file.read(len(RPM_MAGIC)) == RPM_MAGIC or path.suffix.lower() == ".rpm"
        try:
            self.literal_spec = _read_source_rpm(path) if is_source_rpm else read_spec(path)
        except BadRequest as error:  # `path` may be a temporary copy
            raise BadRequest(str(error).replace(str(path), locator.label)) from None
        self._file_name = re.sub(r"[^ -~]", "_", path.name)
        if is_source_rpm and not path.name.lower().endswith("src.rpm"):
            self._file_name = f"{Path(self._file_name).stem}.src.rpm"
        self.needs_evaluation = not (is_source_rpm or variant.sources) and (
            not self.literal_spec.lists_all_files or locator.requires_evaluation
        )
        self.specs_by_chroot: dict[str, Spec] = {}
        self.included_files: dict[str, Path] = {}  # those that rpm reads while it parses the spec
        self.reads_inputs = False  # while it is parsed

    @property
    def spec(self) -> Spec:
        return next((spec for spec in self.specs_by_chroot.values() if spec.name), self.literal_spec)

    def create_evaluated_variant(self, archive: UploadArchive) -> Variant:
        """Add only what rpm has been found to need in order to parse the spec."""
        variant = self._add_spec(archive, self._add_files(archive, "sources", self.included_files))
        if self.reads_inputs:
            return self._add_inputs(archive, variant)
        macros = {tree.macro: ABSENT_INPUT for tree in self.variant.inputs if tree.macro}
        return dataclasses.replace(variant, defines=macros | variant.defines)

    def create_variant(self, archive: UploadArchive) -> Variant:
        if self.variant.sources:  # for a source RPM, the sources that a .nosrc.rpm omits
            variant = self._add_spec(archive, archive.add_tree(self.variant.sources, as_sources=True))
            return self._add_inputs(archive, variant)
        files = {chroot: self._locate_files(spec) for chroot, spec in self.specs_by_chroot.items()}
        first_files = next(iter(files.values())) if files else self._locate_files(self.literal_spec)
        if all(each == first_files for each in files.values()):
            variant = self._add_spec(archive, self._add_files(archive, "sources", first_files))
        else:
            directories = {
                chroot: directory
                for chroot, each in files.items()
                if (directory := self._add_files(archive, f"sources-{chroot}", each))
            }
            variant = dataclasses.replace(self._add_spec(archive, None), chroot_sources=directories)
        return self._add_inputs(archive, variant)

    def _locate_files(self, spec: Spec) -> dict[str, Path]:
        files = dict(self.included_files)
        for source in (*spec.sources, *spec.patches):
            # A spec need not have sources for an architecture that it excludes.
            with suppress(BadRequest) if spec.is_excluded else nullcontext():
                files[get_source_file_name(source)] = self.locator.locate_source(source, spec)
        return files

    def _add_files(self, archive: UploadArchive, directory: str, files: dict[str, Path]) -> str | None:
        for name, path in files.items():
            archive.add_file(path, f"{self._directory}/{directory}/{name}", linkable=True)
        return f"{self._directory}/{directory}" if files else None

    def _add_spec(self, archive: UploadArchive, sources: str | None) -> Variant:
        locator = self.locator
        file = archive.add_file(locator.spec, f"{self._directory}/spec/{self._file_name}", linkable=False)
        defines = locator.defines | self.variant.defines
        return Variant(file, self.variant.name, sources, defines, revision=locator.revision)

    def _add_inputs(self, archive: UploadArchive, variant: Variant) -> Variant:
        inputs = [
            Input(archive.add_tree(tree.path, as_sources=False), tree.macro, tree.at)
            for tree in self.variant.inputs
        ]
        return dataclasses.replace(variant, inputs=inputs)


def _read_source_rpm(path: Path) -> Spec:
    from rpmsmith_signer.errors import BadRpm
    from rpmsmith_signer.header import read_nevra

    try:
        nevra = read_nevra(path)
    except BadRpm as error:
        raise BadRequest(str(error)) from None
    if nevra.arch != "src":
        raise BadRequest(f"{path} is a binary RPM, not a source RPM")
    return Spec(nevra.name, nevra.epoch, nevra.version, nevra.release)
