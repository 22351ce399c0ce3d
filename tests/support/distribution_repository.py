"""Builds and signs RPMs in process, and writes their repodata."""

import re
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import createrepo_c
import rpm_rs
from rpm_rs import DependencyFlags, FileOptions

COMPRESSION_TYPES = {
    "gz": createrepo_c.GZ_COMPRESSION,
    "xz": createrepo_c.XZ_COMPRESSION,
    "zst": createrepo_c.ZSTD_COMPRESSION,
}
OPERATOR_FLAGS = {"<": DependencyFlags.LESS, "=": DependencyFlags.EQUAL, ">": DependencyFlags.GREATER}
SCRIPTLET_SETTERS = {
    "pretrans": rpm_rs.PackageBuilder.pre_trans_script,
    "pre": rpm_rs.PackageBuilder.pre_install_script,
    "post": rpm_rs.PackageBuilder.post_install_script,
    "preun": rpm_rs.PackageBuilder.pre_uninstall_script,
    "postun": rpm_rs.PackageBuilder.post_uninstall_script,
    "posttrans": rpm_rs.PackageBuilder.post_trans_script,
}


@dataclass(frozen=True)
class File:
    content: str | bytes | Path = ""
    """A `Path` is a file of the host to copy."""
    mode: int = 0o644
    owner: str = "root"
    capabilities: str | None = None
    is_config: bool = False


@dataclass(frozen=True)
class Directory:
    mode: int = 0o755
    owner: str = "root"


@dataclass(frozen=True)
class Symlink:
    target: str


@dataclass
class PackageSpec:
    """A binary RPM. Dependencies have a spec's syntax: "a", "a >= 1:2-3", "/usr/bin/a" or "(a or b)"."""

    name: str
    version: str = "1"
    release: str = "1.td1"
    epoch: int | None = None
    arch: str = "noarch"
    requires: Sequence[str] = ()
    requires_pre: Sequence[str] = ()
    provides: Sequence[str] = ()
    conflicts: Sequence[str] = ()
    obsoletes: Sequence[str] = ()
    recommends: Sequence[str] = ()
    supplements: Sequence[str] = ()
    files: Mapping[str, str | File | Directory | Symlink] = field(default_factory=dict)
    """By absolute path. A string is the content of a file with mode 644."""
    scriptlets: Mapping[str, str] = field(default_factory=dict)
    """Shell scripts by section: pretrans, pre, post, preun, postun or posttrans."""
    file_triggers: Mapping[str, str] = field(default_factory=dict)
    """Shell scripts by path prefix, as in %transfiletriggerin."""

    @property
    def location(self) -> str:
        """The path relative to the repository, in Fedora's layout."""
        return f"Packages/{self.name[0].lower()}/{self.name}-{self.version}-{self.release}.{self.arch}.rpm"


def generate_key(user_id: str, public_key_file: Path, secret_key_file: Path) -> None:
    """Write an armored RSA key pair. As in Fedora, the primary key signs."""
    with tempfile.TemporaryDirectory() as gnupg_home:
        gpg = ["gpg", "--homedir", gnupg_home, "--batch", "--quiet", "--armor", "--passphrase", ""]
        try:
            generate = [*gpg, "--quick-generate-key", user_id, "rsa2048", "sign", "never"]
            subprocess.run(generate, check=True, capture_output=True)
            public_key_file.write_bytes(subprocess.check_output([*gpg, "--export"]))
            secret_key_file.write_bytes(subprocess.check_output([*gpg, "--export-secret-keys"]))
        finally:
            subprocess.run(["gpgconf", "--homedir", gnupg_home, "--kill", "all"], check=True)


def build_rpm(spec: PackageSpec, repository_directory: Path, secret_key_file: Path | None) -> Path:
    """Write the RPM to `spec.location`. It is unsigned if `secret_key_file` is None."""
    builder = rpm_rs.PackageBuilder(spec.name, spec.version, "MIT", spec.arch, f"Test package {spec.name}")
    builder.using_config(
        rpm_rs.BuildConfig(
            format=rpm_rs.RpmFormat.V4, compression=rpm_rs.CompressionType.Zstd, compression_level=3
        )
    )
    builder.release(spec.release)
    if spec.epoch is not None:
        builder.epoch(spec.epoch)
    for kind in ("requires", "provides", "conflicts", "obsoletes", "recommends", "supplements"):
        for dependency in getattr(spec, kind):
            getattr(builder, kind)(*_parse_dependency(dependency))
    for dependency in (*spec.requires_pre, *(["/bin/sh"] if spec.scriptlets else [])):
        builder.requires(*_parse_dependency(dependency, DependencyFlags.SCRIPT_PRE))
    for section, script in spec.scriptlets.items():
        SCRIPTLET_SETTERS[section](builder, script)
    for prefix, script in spec.file_triggers.items():
        builder.trans_file_trigger_in(prefix, script)
    for path, entry in spec.files.items():
        _add_file(builder, path, File(entry) if isinstance(entry, str) else entry)
    if secret_key_file:
        package = builder.build_and_sign(rpm_rs.Signer(secret_key_file.read_bytes()))
    else:
        package = builder.build()
    rpm_file = repository_directory / spec.location
    rpm_file.parent.mkdir(parents=True, exist_ok=True)
    package.write_file(str(rpm_file))
    return rpm_file


def _parse_dependency(dependency: str, flags: int = 0) -> tuple[str, str | None, int]:
    if match := re.fullmatch(r"(\S+) ([<=>]+) (\S+)", dependency):
        return match[1], match[3], flags | sum(OPERATOR_FLAGS[character] for character in match[2])
    return dependency, None, flags


def _add_file(builder: rpm_rs.PackageBuilder, path: str, entry: File | Directory | Symlink) -> None:
    match entry:
        case Symlink(target):
            builder.with_symlink(FileOptions.symlink(path, target))
        case Directory(mode, owner):
            builder.with_dir_entry(FileOptions.dir(path, user=owner, group=owner, permissions=mode))
        case File(content, mode, owner, capabilities, is_config):
            options = FileOptions.new(
                path,
                user=owner,
                group=owner,
                permissions=mode,
                caps=capabilities,
                config=is_config,
                noreplace=is_config,
            )
            if isinstance(content, Path):
                builder.with_file(str(content), options)
            else:
                builder.with_file_contents(content.encode() if isinstance(content, str) else content, options)


def write_repodata(repository_directory: Path, compression: str, comps: str | None = None) -> None:
    """Replace the repodata with that of every RPM below `repository_directory`."""
    shutil.rmtree(repository_directory / "repodata", ignore_errors=True)
    rpm_files = sorted(repository_directory.rglob("*.rpm"))
    with createrepo_c.RepositoryWriter(
        repository_directory, len(rpm_files), compression=COMPRESSION_TYPES[compression]
    ) as writer:
        for rpm_file in rpm_files:
            writer.add_pkg_from_file(str(rpm_file))
        if comps:
            comps_file = repository_directory / "comps-Everything.xml"
            comps_file.write_text(comps)
            writer.add_repomd_metadata("group", str(comps_file))
            comps_file.unlink()
