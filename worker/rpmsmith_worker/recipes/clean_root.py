"""rpmbuild in a clean root of the task's chroot, with its BuildRequires installed.

The worker resolves and downloads, since a builder has no network. The job asks for each root through files
(see clean_root.sh), so any slot that attaches to it can respond.
"""

import dataclasses
import re
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from pathlib import Path

from rpmsmith_backend.chroots.definition import ChrootDefinition
from rpmsmith_backend.errors import is_disk_full
from rpmsmith_backend.request import Variant
from rpmsmith_backend.responses import VariantSummary
from rpmsmith_backend.states import Code, Reason
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_buildroot.definition import Dependencies, Package, RootDefinition
from rpmsmith_buildroot.errors import (
    BuildRootError,
    RepositoryError,
    UnresolvableBaseError,
    UnresolvableError,
)
from rpmsmith_buildroot.roots import Root, RootFactory
from rpmsmith_buildroot.script import get_root_script
from rpmsmith_buildroot.session import Session
from rpmsmith_worker.builders.base import BuilderRequirements
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import BuilderLost, ClaimLost, TaskEnded
from rpmsmith_worker.recipes.base import JobRequest, RecipeResult, read_script
from rpmsmith_worker.recipes.chain import PostponedError
from rpmsmith_worker.recipes.root_definition import create_session, define_root
from rpmsmith_worker.recipes.rpmbuild import MOVE_PACKAGES, Rpmbuild
from rpmsmith_worker.recipes.spec_query import list_capability_names
from rpmsmith_worker.recipes.variant_results import DISK_FULL_MESSAGE
from rpmsmith_worker.recipes.variants import quote_upload_path
from rpmsmith_worker.remote import transfer
from rpmsmith_worker.remote.job import LiveLog
from rpmsmith_worker.remote.ssh import SshConnection
from rpmsmith_worker.results.provenance.build_root import RootPackage, format_root_log

REQUEST_MARKER = b"==> resolving BuildRequires"
MAX_REQUEST_SIZE = 2**20
POLL_INTERVAL = 0.1
READ_REQUEST = f"""
for request in job/roots/*/request; do
    [ -e "$request" ] && [ ! -e "${{request%/*}}/response" ] || continue
    echo "${{request%/*}}" && head -c {MAX_REQUEST_SIZE + 1} "$request"
    break
done"""
IN_ROOT_TEMPLATE = """\
file={file} sources={sources} mode={mode}
run_rpm() (. "${{0%/*/*}}/run_rpm.sh" "$sources" "$1" {options} "${{@:2}}")
. "${{0%/*/*}}/in_root.sh"
"""


class CleanRootRpmbuild(Rpmbuild):
    def __init__(self, context: TaskContext, chroot: ChrootDefinition) -> None:
        super().__init__(context)
        self.chroot = chroot
        self._log_tail = b""
        self._factory: tuple[Session, RootFactory] | None = None

    def get_requirements(self) -> BuilderRequirements:
        self._factory = None  # its pins are those of the previous lease
        return dataclasses.replace(self.get_builder_requirements(), has_clean_root=True)

    def check_builder(self, connection: SshConnection) -> None:
        status, arch = connection.run_unchecked("uname -m && command -v bwrap >/dev/null")
        if arch.strip() != self.task.arch:
            message = f"The builder runs {arch.strip()}, and not the architecture of {self.chroot.name}"
            raise TaskEnded(Code.UNSUPPORTED, message)
        if status:
            message = (
                "The builder has no bwrap, which a clean root needs: run `rpmsmith image` again, "
                "or set the pool's clean_roots = false"
            )
            raise TaskEnded(Code.BUILD_ROOT_FAILED, message)

    def create_job_files(self) -> dict[str, str]:
        files = super().create_job_files()
        self.log.info(f"Preparing a clean root of {self.chroot.name}")
        root, layers = self._prepare_root(Dependencies(), lambda: None)
        return {
            **files,
            "job/root.sh": get_root_script(str(self.task.arch)),
            "job/clean_root.sh": read_script("clean_root.sh"),
            "job/roots/base.layers": layers,
            # The private layer comes only with a response, so the job has to request it.
            "job/roots/base.log": "" if root.private_files else _format_root_log(root),
            **{f"job/in-root/{name}": read_script(name) for name in ("spec.sh", "in_root.sh")},
            **{
                f"job/in-root/variants/{name}": self._format_in_root_script(each)
                for name, each in self.variants.items()
            },
        }

    def get_system_options(self) -> list[str]:
        return [f"--define {shlex.quote(f'{name} {value}')}" for name, value in self.chroot.defines.items()]

    def create_query_script(self, function: str) -> str:
        return f"QUERY={function} exec bash job/clean_root.sh .query {shlex.join(self._sandbox_options)}\n"

    @cached_property
    def _sandbox_options(self) -> list[str]:
        options = [word for path in self.get_mounts() for word in ("--bind", path, path)]
        if self.request.network:
            options += ["--share-net", "--ro-bind", "/etc/resolv.conf", "/etc/resolv.conf"]
        return options

    def create_variant_script(self, variant: Variant) -> str:
        has_own_sources = variant.sources and not variant.file.lower().endswith(".rpm")  # as in spec.sh
        sources = quote_upload_path(str(variant.sources)) if has_own_sources else '"$TOP"/SOURCES'
        return f"{self._format_root_command(variant)} || exit\nsources={sources}\n{MOVE_PACKAGES}"

    def create_shell_script(self, variant: Variant) -> str:
        return f"SHELL_COMMAND=$1 exec {self._format_root_command(variant)}\n"

    def process_output(self, data: bytes) -> JobRequest:
        text = self._log_tail + data
        self._log_tail = text[1 - len(REQUEST_MARKER) :]
        return super().process_output(data) | (JobRequest.ROOT if REQUEST_MARKER in text else JobRequest.NONE)

    def serve_requests(
        self, connection: SshConnection, poll: Callable[[], None], requests: JobRequest
    ) -> None:
        super().serve_requests(connection, poll, requests)
        while JobRequest.ROOT in requests and (request := self._read_request(connection)):
            directory, name, dependencies = request
            files: dict[str, str | Path] = {}
            try:
                root, layers = self._prepare_root(dependencies, poll, name)
            except (UnresolvableError, PostponedError) as error:
                files[f"{directory}/problems"] = f"{error}\n"
            else:
                self.log.info(f"The root has {len(root.packages)} packages, which root.log lists")
                files |= {f"{directory}/layers": layers, f"{directory}/root.log": _format_root_log(root)}
                if root.private_files:
                    self.log.info(
                        "The builder installs the private layer, with the project's or --repo packages"
                    )
                    # A member's layers are removed when it ends.
                    prefix = f"{name}/" if self.chain and name in self.variants else ""
                    private = files[f"{directory}/private"] = f"job/private-layers/{prefix}{root.key}"
                    # Without a prefix, another variant may have the same root.
                    if prefix or connection.run_unchecked(f"test -e {private}/sent")[0]:
                        files |= {
                            f"{private}/{path}": content for path, content in root.private_files.items()
                        }
                        files[f"{private}/sent"] = ""
            transfer.send_files(
                connection, files, then=f": >{directory}/response && echo 1<>{directory}/wakeup"
            )

    def collect_results(
        self, download_dir: Path, staging_dir: Path, status: int, live_log: LiveLog
    ) -> RecipeResult:
        result = super().collect_results(download_dir, staging_dir, status, live_log)
        result.record["has_clean_root"] = True
        return result

    def evaluate_variant(
        self, name: str, directory: Path, log: Path, start: int
    ) -> tuple[VariantSummary, Reason | None]:
        summary, reason = super().evaluate_variant(name, directory, log, start)
        if not reason or not (directory / "root.error").is_file():
            return summary, reason
        with (directory / "root.error").open(errors="replace") as file:
            code, *lines = file.read(8000).splitlines() or [""]
        lines = list(map(escape_control_characters, lines))
        summary["failed_in"], summary["explanation"] = "dependencies", lines
        text, subject = "".join(f"\n    {line}" for line in lines), self.describe_variant(name)
        if re.search(f"{DISK_FULL_MESSAGE}|needs .* on the .* filesystem", text):
            return summary, Reason(Code.DISK_FULL, f"{subject} found the builder's disk full:{text}")
        if code == Code.MISSING_DEPENDENCY:
            message = f"{subject} has BuildRequires that cannot be installed in {self.chroot.name}:{text}"
            return summary, Reason(Code.MISSING_DEPENDENCY, message)
        return summary, Reason(
            Code.BUILD_ROOT_FAILED, f"The clean root cannot be entered (see `rpmsmith doctor`):{text}"
        )

    def _format_root_command(self, variant: Variant) -> str:
        return f"bash job/clean_root.sh {shlex.join([str(variant.name), *self._sandbox_options])}"

    def _format_in_root_script(self, variant: Variant) -> str:
        return IN_ROOT_TEMPLATE.format(
            file=quote_upload_path(variant.file),
            sources=quote_upload_path(variant.sources) if variant.sources else "''",
            mode=self.mode,
            options=" ".join(self.get_rpm_options(variant)),
        )

    def _read_request(self, connection: SshConnection) -> tuple[str, str, Dependencies] | None:
        """Return the directory, the variant and the dependencies of a request that has no response yet."""
        data = b""
        with connection.start(READ_REQUEST) as process:
            while len(data) <= 2 * MAX_REQUEST_SIZE and (chunk := process.read()):
                data += chunk
        if not data:
            return None
        directory, _, text = data.decode(errors="replace").partition("\n")
        if not re.fullmatch(r"job/roots/[\w.+-]+", directory, re.ASCII):
            raise BuilderLost(f"it requests a root for the invalid directory {directory[:200]!r}")
        if len(text.encode()) > MAX_REQUEST_SIZE:
            message = f"The BuildRequires are longer than the limit of {MAX_REQUEST_SIZE} bytes"
            raise TaskEnded(Code.MISSING_DEPENDENCY, message)
        requires, conflicts = (re.findall(rf"(?m)^{tag}: (.+)$", text) for tag in ("Requires", "Conflicts"))
        return directory, directory.partition(".")[2], Dependencies(tuple(requires), tuple(conflicts))

    def _prepare_root(
        self, dependencies: Dependencies, poll: Callable[[], None], variant_name: str = ""
    ) -> tuple[Root, str]:
        """Return the root, and its shared layers as a list of the builder's paths."""
        if not (lease := self.context.claim.find_lease()):
            raise ClaimLost
        pool, cancellation = self.context.services.pools[lease.pool], self.context.cancellation
        if not self._factory:
            session = create_session(self.installation, lease, self.log.info)
            self._factory = session, RootFactory(session, self._root_definition)
        session, factory = self._factory
        if chain := self.chain:
            chain.check_root(variant_name, list_capability_names(" ".join(dependencies.requires)))
            factory.reload_repository(chain.build_root_repository)

        def check_packages(packages: list[Package]) -> None:
            if chain:
                chain.check_root(variant_name, (package.name for package in packages))

        def prepare() -> tuple[Root, str]:
            root = factory.prepare_root(dependencies, check_packages)
            return root, ":".join(pool.mount_layers(lease, session, root.layers, cancellation))

        executor = ThreadPoolExecutor(1, "root")
        future = executor.submit(prepare)
        executor.shutdown(wait=False)
        try:
            while not wait([future], POLL_INTERVAL).done:
                cancellation.check()
                poll()
        except BaseException:
            session.cancel()
            self._factory = None
            raise
        try:
            return future.result()
        except (BuildRootError, OSError) as error:
            raise self._translate_error(error) from None

    @cached_property
    def _root_definition(self) -> RootDefinition:
        definition = define_root(self.context, self.chroot, self.request.repos)
        own_repositories = (self.chain.build_root_repository,) if self.chain else ()
        return dataclasses.replace(
            definition, local_repositories=definition.local_repositories + own_repositories
        )

    def _translate_error(self, error: Exception) -> Exception:
        prefix = f"Cannot create the root for {self.chroot.name}"
        match error:
            case UnresolvableBaseError():
                return TaskEnded(Code.BUILD_ROOT_FAILED, f"{prefix}: its base cannot be installed:\n{error}")
            case UnresolvableError():
                return error
            case RepositoryError() if error.repository in self._root_definition.extra_repositories:
                return TaskEnded(Code.BAD_REPOSITORY, f"Cannot use --repo: {error}")
            case _ if is_disk_full(error):
                return TaskEnded(Code.DISK_FULL, f"{prefix}: the disk of the root cache is full")
        return TaskEnded(Code.BUILD_ROOT_FAILED, f"{prefix}: {error}")


def _format_root_log(root: Root) -> str:
    return format_root_log(
        [
            RootPackage(each.nevra, repository, each.checksum_type, each.checksum)
            for each, repository in root.packages
        ]
    )
