"""Checks RPM files, and adds them to an upload. They are only read."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from rpmsmith_backend.errors import BadRequest
from rpmsmith_cli.sources.upload_archive import UploadArchive
from rpmsmith_signer.digests import check_sizes
from rpmsmith_signer.errors import BadRpm
from rpmsmith_signer.header import SOURCE_RPM, open_package


def add_rpms(archive: UploadArchive, paths: Iterable[Path]) -> tuple[list[str], str]:
    """Return the files' paths in `archive`, and the name of the source package that most of them have.

    A directory stands for the RPMs below it. Raise BadRequest for a file that is no complete RPM.
    """
    members, source_names, name_counts = [], Counter[str](), Counter[str]()
    for path in dict.fromkeys(file for each in paths for file in _list_files(each)):
        try:
            with open_package(path) as package:
                check_sizes(package)
                source_rpm = package.header.get_string(SOURCE_RPM) if SOURCE_RPM in package.header else ""
                has_source_name = source_rpm.count("-") > 1
                source_names[
                    source_rpm.rsplit("-", 2)[0] if has_source_name else package.get_nevra().name
                ] += 1
        except BadRpm as error:
            raise BadRequest(str(error)) from None
        name = _replace_unprintable(path.name)
        members.append(f"{name_counts[name] + 1}/{name}" if name_counts[name] else name)
        name_counts[name] += 1
        archive.add_file(path, members[-1], linkable=False)
    if not members:
        raise BadRequest("no RPM is given")
    return members, _replace_unprintable(source_names.most_common(1)[0][0])[:100] or "package"


def _list_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if not (files := sorted(path.rglob("*.rpm"))):
        raise BadRequest(f"{path} has no .rpm file")
    return files


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else "_" for character in text)
