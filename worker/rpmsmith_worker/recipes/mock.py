"""mock, which installs BuildRequires in a clean chroot, from the project's own repository among others."""

import dataclasses
import re
import secrets
import shlex
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from rpmsmith_backend.projects.key_access import get_gpgkey_url
from rpmsmith_backend.projects.private_repositories import get_password, parse_private_url
from rpmsmith_backend.request import Variant
from rpmsmith_backend.states import Code
from rpmsmith_worker.builders.base import BuilderRequirements
from rpmsmith_worker.builders.recipe_checks import probe_mock
from rpmsmith_worker.errors import BuilderLost, TaskEnded
from rpmsmith_worker.recipes.base import RecipeResult, read_script
from rpmsmith_worker.recipes.spec_query import QUERY_DIRECTORY
from rpmsmith_worker.recipes.variants import VariantRecipe, quote_upload_path
from rpmsmith_worker.remote import transfer
from rpmsmith_worker.remote.job import LiveLog
from rpmsmith_worker.remote.ssh import SshConnection

INPUTS = "/rpmsmith"  # where the chroot has the input trees that a macro names
RESERVED_PATHS = re.compile(
    rf"/(s?bin|lib\w*|etc|proc|dev|sys|run|builddir|{INPUTS[1:]}|usr(?!/local/)|var/(lib|cache))(/.*)?"
    r"|/(tmp|var|var/tmp)"
)
# mock evaluates every setting as a Jinja template, outside the chroot.
TEMPLATE = re.compile(r"\{[{%#]")
# dnf 4's message, and the end of dnf5's, which has the URL before it.
MIRROR_ERROR = re.compile(
    r"""(?:Failed to download metadata for repo '|"\) for repository ")(?!rpmsmith-)([\w.:-]+)['"]"""
)

REPO = """
[rpmsmith-{number}]
name=rpmsmith-{number}
baseurl={url}
{checks}
metadata_expire=0
module_hotfixes=1
skip_if_unavailable=0
"""
# The scripts are killed first, so that they start no other mock. A mock cannot be signalled while it is root.
STOP = """\
pkill -KILL -s "$(<job/session)" -x 'bash|xargs'
while pgrep -f "$PWD/job/mock/"; do
    pkill -TERM -f "$PWD/job/mock/"
    sleep 0.1
done
"""
CLEAN = 'for config in "$PWD"/job/mock/*.cfg; do [[ -e $config ]] && mock -r "$config" --scrub=all; done\n'


class Mock(VariantRecipe):
    uses_project_repositories = True
    has_nspawn = False
    chroot_config_path = ""  # on the builder
    _shared_paths = frozenset[Path]()  # the files of the chain's repository that the builder has

    def get_requirements(self) -> BuilderRequirements:
        if not self.installation.config.results_url:
            message = "mock installs from the project's repository, so the operator has to set results_url"
            raise TaskEnded(Code.UNSUPPORTED, message)
        for variant in self.variants.values():
            _check_inputs(variant)
            for name, value in {**self.request.defines, **variant.defines}.items():
                _reject_template(f"the macro {name}", value)
        return dataclasses.replace(super().get_requirements(), network=self.request.network)

    def check_builder(self, connection: SshConnection) -> None:
        self.chroot_config_path, self.has_nspawn = probe_mock(connection, self.task.chroot)
        if self.request.network or self.has_nspawn:
            return
        error_text = (
            "The builder's mock runs without systemd-nspawn, and so cannot keep a build off the network"
        )
        if self.context.services.pools[str(self.task.pool)].config.require_nspawn:
            remedy = "Pass --network, or have the operator set require_nspawn = false"
            raise TaskEnded(Code.UNSUPPORTED, f"{error_text}. {remedy}")
        self.log.warning(error_text)

    def create_job_files(self) -> dict[str, str]:
        self._shared_paths = frozenset()
        return {
            **super().create_job_files(),
            **{
                f"job/mock/{name}.in": self._render_config(variant) for name, variant in self.variants.items()
            },
            **{f"job/{name}": read_script(name) for name in ("spec.sh", "mock.sh")},
            "job/stop": STOP,
            "job/clean": CLEAN,
        }

    def create_query_files(self, function: str) -> dict[str, str]:
        """Its root has only the distribution's packages, so mock may cache it."""
        mounts = [
            ("../job/in-root", f"{INPUTS}/.job"),
            (".", f"{INPUTS}/.in"),
            (f"../{QUERY_DIRECTORY}", f"{INPUTS}/.top"),
        ]
        mounts += [(path.removeprefix("in/"), mount_point) for mount_point, path in self.get_mounts().items()]
        return super().create_query_files(function) | {
            "job/mock/query": self._format_config("-rpmsmith-query", "", mounts),
            "job/mock_query.sh": read_script("mock_query.sh"),
        }

    def create_query_script(self, function: str) -> str:
        options = [option for option in self._build_enforced_options() if "root_cache" not in option]
        options.append(f"--uniqueext={secrets.token_hex(6)}")
        environment = f"CHROOT_CONFIG={shlex.quote(self.chroot_config_path)} INPUTS={INPUTS}"
        return f"{environment} exec bash job/mock_query.sh {function} {' '.join(options)}\n"

    def get_rpm_options(self, variant: Variant) -> list[str]:
        target = f"--target={shlex.quote(str(self.task.arch))}"
        return [target, *self.get_path_options(variant), *self.get_variant_options(variant)]

    def share_chain_repository(self, connection: SshConnection) -> None:
        if not self.chain:
            return
        directory, target = self.chain.repository_dir, "job/chain-repository"
        paths = {*directory.glob("variants/*/*.rpm"), *directory.glob("repodata/*-*")} - self._shared_paths
        files = {f"{target}/{path.relative_to(directory)}": path for path in paths}
        files[f"{target}/repomd.xml"] = directory / "repodata/repomd.xml"
        transfer.send_files(connection, files, then=f"mv {target}/repomd.xml {target}/repodata")
        self._shared_paths |= paths

    def describe_command(self) -> str:
        return f"mock -r {self.task.chroot} for {', '.join(self.variants)}"[:500]

    def create_variant_script(self, variant: Variant) -> str:
        macros = [f"--define '{tree.macro} {INPUTS}/{tree.macro}'" for tree in variant.inputs if tree.macro]
        sources = quote_upload_path(variant.sources) if variant.sources else "''"
        words = [
            shlex.quote(str(variant.name)),
            quote_upload_path(variant.file),
            sources,
            *self._build_enforced_options(),
            *macros,
            *self.get_variant_options(variant),
        ]
        source_rpm = "" if self.request.binary_only else "yes"
        environment = f"SOURCE_RPM={source_rpm} CHROOT_CONFIG={shlex.quote(self.chroot_config_path)}"
        return f"{environment} exec bash job/mock.sh {' '.join(words)}\n"

    def create_shell_script(self, variant: Variant) -> str:
        command = f"bash {INPUTS}/.job/build_directory.sh /builddir/build /var/tmp"
        options = " ".join(self._build_enforced_options())
        mock = f'mock -q -r "$PWD"/job/mock/{shlex.quote(str(variant.name))}.cfg {options}'
        return f'exec {mock} --unpriv --shell "{command} ${{1@Q}}"\n'

    def _build_enforced_options(self) -> list[str]:
        """Options, since the SSH user's ~/.config/mock.cfg would override these in a file."""
        return [
            f"--config-opts=rpmbuild_networking={self.request.network}",
            f"--config-opts=use_host_resolv={self.request.network}",
            *(["--isolation=nspawn"] if self.has_nspawn else []),  # only nspawn disables the network
            "--config-opts=print_main_output=True",
            "--disable-plugin=root_cache",
            "--enable-plugin=bind_mount",
        ]

    def collect_results(
        self, download_dir: Path, staging_dir: Path, status: int, live_log: LiveLog
    ) -> RecipeResult:
        result = super().collect_results(download_dir, staging_dir, status, live_log)
        for variant in result.summary:
            if not variant["phases"] and (repo := MIRROR_ERROR.search("\n".join(variant["explanation"]))):
                raise BuilderLost(f"mock cannot read the distribution's repository {repo[1]}")
        return result

    def find_output(self, directory: Path) -> Path | None:
        variant_log = directory / "rpmbuild.log"
        return variant_log if variant_log.is_file() else super().find_output(directory)

    def is_package(self, name: str, path: PurePosixPath) -> bool:
        return path.parent.match("build/RPMS") or path.parent.match("build/SRPMS")

    def _render_config(self, variant: Variant) -> str:
        mounts = [("../job/in-root", f"{INPUTS}/.job")]
        mounts += [(tree.path, f"{INPUTS}/{tree.macro}") for tree in variant.inputs if tree.macro]
        mounts += [(tree.path, str(PurePosixPath(tree.at))) for tree in variant.inputs if tree.at]
        return self._format_config(f"-rpmsmith{secrets.token_hex(6)}", self._render_repos(), mounts)

    def _format_config(self, root_suffix: str, repos: str, mounts: list[tuple[str, str]]) -> str:
        job = {
            "suffix": root_suffix,
            "chroot": self.task.chroot,
            "is_chain": bool(self.chain and repos),
            "repos": repos,
            "mounts": list(dict.fromkeys(mounts)),
        }
        return f"job = {job!a}\n{read_script('mock.cfg')}"

    def _render_repos(self) -> str:
        repos = dict.fromkeys(self.request.repos, "gpgcheck=0")
        layout = self.installation.layout
        for project in (self.context.project.main, self.context.project):
            gpgkey = get_gpgkey_url(self.installation, layout.get_pubkey_file(project))
            for devel in sorted({False, self.task.devel}):
                url = self.installation.get_url(
                    layout.get_repository_dir(project, self.task.chroot, devel=devel)
                )
                repos[url] = f"gpgcheck=1\ngpgkey={gpgkey}"
        for url in repos:
            if parse_private_url(self.installation, url):
                repos[url] += f"\nusername=task\npassword={get_password(self.task)}"
        return "".join(
            REPO.format(number=number, url=quote(url, safe="%/:@?&=+$[]~"), checks=checks)
            for number, (url, checks) in enumerate(repos.items())
        )


def _check_inputs(variant: Variant) -> None:
    for tree in variant.inputs:
        _reject_template(f"the input {tree.path}", f"{tree.path} {tree.at}")
        if tree.at and RESERVED_PATHS.fullmatch(str(PurePosixPath(tree.at))):
            raise TaskEnded(Code.UNSUPPORTED, f"An input cannot appear at {tree.at}, which mock itself uses")


def _reject_template(subject: str, text: str) -> None:
    if found := TEMPLATE.search(text):
        raise TaskEnded(
            Code.UNSUPPORTED, f"mock would take the {found[0]} in {subject} for the start of a template"
        )
