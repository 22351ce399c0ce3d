"""Plain rpmbuild, with the tools that the builder has."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from rpmsmith_backend.request import Variant
from rpmsmith_backend.responses import VariantSummary
from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_worker.builders.base import BuilderRequirements
from rpmsmith_worker.errors import TaskEnded
from rpmsmith_worker.recipes.base import read_script
from rpmsmith_worker.recipes.variants import VariantRecipe, quote_upload_path
from rpmsmith_worker.remote.ssh import SshConnection
from rpmsmith_worker.results.provenance.build_root import INSTALLED_LOG

TEMPLATE = """\
. job/spec.sh {file} {sources}
launcher=$PWD/job/in-root/run_rpm.sh
run_rpm() (. "$launcher" "$sources" "$1" "${{options[@]}}" "${{@:2}}")
cd "$TOP"
options=({options})
{list_dependencies}
run_rpm rpmbuild {mode} --noclean {nodeps} "$spec" || exit
wait
"""
LIST_INSTALLED = f"""\
rpm -qa --nodigest --nosignature --qf '%{{nevra}}\\n' >"$OUT/{INSTALLED_LOG}" 2>/dev/null &
"""
LIST_UNCHECKED = """\
IFS= read -rd '' text <"$spec"
if [[ ${text,,} =~ build(requires|prereq)|%include ]]; then
    run_rpm rpmspec -q --srpm --qf '\\n[BuildRequires: %{REQUIRENEVRS}\\n]' "$spec" 2>/dev/null
    grep -q '^%generate_buildrequires' "$spec" && echo 'BuildRequires: those of %generate_buildrequires'
fi >"$OUT/unchecked"
"""
# A spec may choose where its packages go, also by a path relative to $sources.
MOVE_PACKAGES = """\
cd "$sources" && tail -c 8M "$LOG" | tac | LC_ALL=C sed -n '/^Processing files: /q; /\\.rpm$/s/^Wrote: //p' |
    xargs -rd '\\n' mv -t "$OUT" --
"""
# The source RPM of CPack has no %files section. Its %install section makes the package, in %_rpmdir.
MOVE_PACKAGES += """\
(($? == 0)) || exit
for rpm in "$OUT"/*.rpm ''; do [[ ! -e $rpm || $rpm == *.src.rpm || $rpm == *.nosrc.rpm ]] || break; done
[[ $rpm ]] || find "$TOP/RPMS" -maxdepth 2 -type f -name '*.rpm' -exec mv -t "$OUT" {} + 2>/dev/null
true
"""
MAX_UNCHECKED_SIZE = 2**16
CLEAN_ROOT_HINT = "`-r CHROOT` installs them in a clean root; `rpmsmith chroot list` shows the chroots"
# Specs expect /bin/sh to be bash.
BASH = "--define '_buildshell /bin/bash'"
# Where the system is not made of RPMs, this macro of the distributions would end up in file names.
NON_RPM_SYSTEM_OPTIONS = ("--define 'dist %{nil}'",)
# The brp-compress of rpm 4.18 needs bash but names sh. Under dash, man pages stay uncompressed.
# Definitions stack, so without --undefine a spec's %undefine would only uncover rpm's own definition.
BRP_COMPRESS_OPTIONS = (
    "--undefine __brp_compress",
    "--define '__brp_compress bash /usr/lib/rpm/brp-compress %{?_prefix}'",
)
HAS_DATABASE, HAS_SH_BRP_COMPRESS = "has an rpm database", "has a brp-compress for sh"
PROBE = f"""rpmbuild --version || exit
echo "runs $(uname -m)"
if rpm -q --quiet rpm 2>/dev/null; then echo {HAS_DATABASE}; fi
if grep -qsx '#!/bin/sh' /usr/lib/rpm/brp-compress; then echo {HAS_SH_BRP_COMPRESS}; fi"""


class Rpmbuild(VariantRecipe):
    _probe_lines: Sequence[str] = ()  # the output of PROBE

    @property
    def checks_dependencies(self) -> bool:
        return HAS_DATABASE in self._probe_lines

    def get_requirements(self) -> BuilderRequirements:
        if self.request.repos:
            message = (
                "Extra repositories need a chroot with a clean root (-r), or a pool whose recipe is mock"
            )
            raise TaskEnded(Code.UNSUPPORTED, message)
        if self.chain:
            raise TaskEnded(Code.UNSUPPORTED, f"A chain's members have to be installed. {CLEAN_ROOT_HINT}")
        return self.get_builder_requirements()

    def get_builder_requirements(self) -> BuilderRequirements:
        return dataclasses.replace(
            super().get_requirements(), mounts=self.get_mounts(), network=self.request.network
        )

    def check_builder(self, connection: SshConnection) -> None:
        self._probe_lines = self.context.pool.run_probe(connection, PROBE).splitlines()
        self.log.info(f"The builder has {''.join(self._probe_lines[:1])}")
        if not self.checks_dependencies:
            self.log.warning("BuildRequires are not checked, since the builder has no rpm database")

    def create_job_files(self) -> dict[str, str]:
        return {**super().create_job_files(), "job/spec.sh": read_script("spec.sh")}

    def describe_command(self) -> str:
        count = len(self.variants)
        return f"rpmbuild {self.mode} " + (
            f"for {count} variants" if count > 1 else f"for {self._get_file_name()}"
        )

    def create_variant_script(self, variant: Variant) -> str:
        build = TEMPLATE.format(
            file=quote_upload_path(variant.file),
            sources=quote_upload_path(variant.sources) if variant.sources else "''",
            options=" ".join(self.get_rpm_options(variant)),
            list_dependencies=LIST_INSTALLED if self.checks_dependencies else LIST_UNCHECKED,
            mode=self.mode,
            nodeps="" if self.checks_dependencies else "--nodeps",
        )
        return build + MOVE_PACKAGES

    def create_query_script(self, function: str) -> str:
        return f'exec bash "$PWD/job/in-root/query.sh" {function}\n'

    def create_shell_script(self, variant: Variant) -> str:
        return 'exec bash "$PWD/job/in-root/build_directory.sh" "$TOP" "$TOP/tmp" "$1"\n'

    def get_rpm_options(self, variant: Variant) -> list[str]:
        return [
            *self.get_system_options(),
            *self.get_path_options(variant),
            *self.get_variant_options(variant),
        ]

    def get_system_options(self) -> list[str]:
        arch = str(self.task.arch)
        return [
            *(BRP_COMPRESS_OPTIONS if HAS_SH_BRP_COMPRESS in self._probe_lines else ()),
            *(() if self.checks_dependencies else NON_RPM_SYSTEM_OPTIONS),
            *(() if f"runs {arch}" in self._probe_lines else (f"--target={shlex.quote(arch)}",)),
            BASH,
        ]

    def evaluate_variant(
        self, name: str, directory: Path, log: Path, start: int
    ) -> tuple[VariantSummary, Reason | None]:
        summary, reason = super().evaluate_variant(name, directory, log, start)
        if (directory / "unchecked").is_file():
            with (directory / "unchecked").open(errors="replace") as file:
                names = re.findall(r"(?m)^BuildRequires: (?!rpmlib\()(.+)$", file.read(MAX_UNCHECKED_SIZE))
            if names:
                listed = escape_control_characters(", ".join(names))
                warning = (
                    f"These BuildRequires were not checked, since the builder has no rpm database: {listed}"
                )
                summary["warnings"] = [f"{warning}. {CLEAN_ROOT_HINT}", *summary["warnings"]]
        if reason and reason.code is Code.MISSING_DEPENDENCY and not (directory / "root.log").exists():
            reason = Reason(reason.code, f"{reason.message}\n{CLEAN_ROOT_HINT}")
        return summary, reason

    @property
    def mode(self) -> str:
        return "-bb" if self.request.binary_only else "-ba"

    def _get_file_name(self) -> str:
        return self.request.variants[0].file.rpartition("/")[2]
