"""The stages after the builder is released: check, sign and createrepo."""

import dataclasses
import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

from sqlalchemy.orm import Session

from rpmsmith_backend.layout import RESULTS_JSON, SUCCESS_FILE
from rpmsmith_backend.responses import PackageInfo
from rpmsmith_backend.states import Code, Origin, Stage
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.tasks.copr_updates import format_built_packages
from rpmsmith_backend.tasks.stages import list_stages
from rpmsmith_createrepo.errors import RepoError
from rpmsmith_createrepo.package import Package
from rpmsmith_osutil.files import copy_tree, ensure_text, sync_tree
from rpmsmith_osutil.threads import start_thread
from rpmsmith_worker.claims.claim import Change
from rpmsmith_worker.context.task_context import TaskContext
from rpmsmith_worker.errors import ClaimLost, TaskEnded, translate_errors
from rpmsmith_worker.origins.base import TaskOrigin
from rpmsmith_worker.pipeline import result_files
from rpmsmith_worker.pipeline.own_dependencies import find_uninstallable
from rpmsmith_worker.pipeline.provenance import create_statement
from rpmsmith_worker.pipeline.rpm_inspection import RpmInspection, has_checked_rpms
from rpmsmith_worker.pipeline.uploaded_rpms import stage_uploaded_rpms
from rpmsmith_worker.results.provenance.signed_statement import create_statement_files
from rpmsmith_worker.results.publishing.automatic import publish_automatically


def start_key_preparation(context: TaskContext) -> None:
    """Create and load the project's key during the build. An error recurs in the sign stage."""
    tree, project = context.services.tree, context.project

    def prepare_key() -> None:
        with suppress(Exception):
            tree.signer.preload_key(tree.get_key(project))

    if Stage.SIGN in list_stages(context.task):
        start_thread("key preparation", prepare_key)


class PublishStages:
    def __init__(
        self, context: TaskContext, origin: TaskOrigin, inspection: RpmInspection | None = None
    ) -> None:
        self._inspection = inspection or RpmInspection(context.services.rpm_parsers)
        self.context, self.origin, self.log = context, origin, context.log
        self.claim, self.cancellation = context.claim, context.cancellation
        self.tree, self.rpm_parsers = context.services.tree, context.services.rpm_parsers
        self.result_dir, task = context.result_dir, context.task
        with translate_errors(Code.PUBLISH_FAILED):
            self.repository = context.open_repository(
                context.project, appstream=task.record.get("appstream", False)
            )
        self._signed_packages: list[Package] | None = None

    def check_packages(self) -> Change[Task] | None:
        if self.context.task.record.get("has_ready_rpms") and not self.context.staging_dir:
            stage_uploaded_rpms(self.context)
        task, staging_dir = self.context.task, self.context.staging_dir
        self.log.info("Searching for 'success' file in resultdir")
        if not task.reason and not (staging_dir and (staging_dir / SUCCESS_FILE).is_file()):
            raise TaskEnded(Code.BUILD_FAILED, "No success file => build failure")
        if task.reason or not has_checked_rpms(task):
            return None
        if not (rpms := self._take_staged_rpms()):
            raise TaskEnded(Code.NO_PACKAGES, "The build wrote no RPM")
        with translate_errors(Code.INTERNAL_ERROR):
            infos = self.cancellation.run(lambda: self._inspection.get_result(rpms))
        empty_names = {rpm.name for rpm, info in zip(rpms, infos, strict=True) if not info.has_files}
        if empty_names:
            self.log.warning(f"These RPMs have no files: {', '.join(sorted(empty_names))}")

        def store_packages(_: Session, task: Task) -> None:
            task.packages = [cast(PackageInfo, dataclasses.asdict(info.nevra)) for info in infos]
            task.summary = [
                {
                    **variant,
                    "warnings": variant["warnings"]
                    + [f"{name} has no files" for name in variant["rpms"] if name in empty_names],
                }
                for variant in self.context.task.summary
            ]
            if task.record.get("scratch"):
                self.origin.update_build(task)

        return store_packages

    def sign_packages(self) -> Change[Task]:
        rpms, task = self._take_staged_rpms(), self.context.task
        self.log.info(f"Going to sign pkgs from source: {task.key} in chroot: {self.result_dir.parent}")
        with translate_errors(Code.SIGNING_FAILED):
            key = self.cancellation.run(lambda: self.tree.get_key(self.context.project))
            errors = self.cancellation.run(lambda: self.tree.signer.sign_rpms(key, rpms, check=False))
            for error in errors.values():
                raise error
            self.log.write_details(f"signed rpm: {self.result_dir}/{rpm.name}" for rpm in rpms)
            self.log.info("Sign done")
            self._signed_packages = self.cancellation.run(lambda: self._describe_rpms(rpms))
            if task.origin == Origin.NATIVE:
                statement = create_statement(self.context, rpms[0].parent, self._signed_packages)
                self.cancellation.run(
                    lambda: create_statement_files(rpms[0].parent, statement, self.tree.signer, key)
                )
        ensure_text(rpms[0].parent / RESULTS_JSON, json.dumps({"packages": task.packages}, indent=4))
        uninstallable = find_uninstallable(self.context, self._signed_packages)

        def store_result(_: Session, task: Task) -> None:
            self.origin.update_build(task)
            if uninstallable is not None:
                task.record = task.record | {"uninstallable": uninstallable}

        return store_result

    def publish_packages(self) -> None:
        task, installation = self.context.task, self.context.services.installation
        self.log.info(
            f"Incremental createrepo run, adding {task.directory_name} "
            f"into {installation.get_url(self.result_dir.parent)}, (auto-create-repo={not task.devel})"
        )
        result_files.move_results(self.context, include_packages=True)
        with translate_errors(Code.PUBLISH_FAILED):
            packages = self._signed_packages or self._describe_rpms(sorted(self.result_dir.glob("*.rpm")))
            if len(packages) != len(task.packages):
                raise RepoError(
                    f"{len(task.packages)} RPMs were signed, but {len(packages)} are in {task.directory_name}"
                )
            self.repository.add_packages(task.directory_name, packages, devel=task.devel)
            self._log_details()
            self.log.info("Retrieving pubkey")
            project = self.context.project
            pubkey = installation.layout.get_pubkey_file(project)
            self.log.info(f"Added pubkey for user {project.owner} project {project.name} into: {pubkey}")
            self._update_destinations()

    def unlist_packages(self) -> None:
        """Undo `publish_packages`. Raise only if a package may still be listed."""
        directory_name = self.context.task.directory_name
        try:
            self.repository.unlist([directory_name])
        except ClaimLost:
            raise
        except Exception:
            if self.repository.may_list(directory_name):
                raise
        try:
            self._update_destinations()  # one of them may have received the packages
        except ClaimLost:
            raise
        except Exception as error:  # the task has to end, and the daemon's schedule tries again
            self.log.warning(f"A destination may list the packages until its next update: {error}")

    def _update_destinations(self) -> None:
        """An outage repeats only this step."""
        context = self.context
        publish = partial(
            publish_automatically, self.tree, context.services.announcer, context.project, self.log.warning
        )
        for result in (
            () if context.task.devel else context.retry_during_outage(lambda: publish(context.task.chroot))
        ):
            for chroot in result["chroots"]:
                self.log.info(f"Published to {result['destination']}: {chroot['repo_file_url']}")

    def _take_staged_rpms(self) -> list[Path]:
        """Return the RPMs, copied if another slot staged them: it may still be signing them in place."""
        source, target = self.context.staging_dir, self.context.own_staging_dir
        assert source
        if source != target:
            copy_tree(source, target)
            sync_tree(target)
            self.claim.set_staging(target.name)
            shutil.rmtree(source, ignore_errors=True)
        return sorted(target.glob("*.rpm"))

    def _describe_rpms(self, rpms: list[Path]) -> list[Package]:
        return self.rpm_parsers.describe_all(
            [(rpm, f"{self.context.task.directory_name}/{rpm.name}") for rpm in rpms]
        )

    def _log_details(self) -> None:
        built_packages = format_built_packages(self.context.task.packages)
        self.log.info("Getting build details")
        self.log.info(f"Listing built binary packages in {self.result_dir}")
        self.log.info(f"Built packages:\n{built_packages}")
        self.log.info(f"build details: { {'built_packages': built_packages} }")
