"""Regenerates a project's repodata, and sets its package groups."""

from functools import partial

from rpmsmith_backend.names import Project
from rpmsmith_backend.projects.action_types import Regenerate, SetComps
from rpmsmith_worker.actions.context import ActionContext, run_steps


def regenerate_repositories(context: ActionContext, arguments: Regenerate) -> None:
    def regenerate_chroot(project: Project, chroot: str) -> None:
        repository = context.open_repository(project, chroot, appstream=arguments.appstream)
        if not arguments.keep_packages:
            repository.regenerate(devel=arguments.devel, ends_devel_mode=arguments.ends_devel_mode)
        elif repository.exists(devel=arguments.devel):
            repository.update_urls(devel=arguments.devel)

    run_steps(
        partial(regenerate_chroot, project, chroot)
        for project in arguments.directories
        for chroot in (
            context.layout.list_chroots(project) if arguments.chroots is None else arguments.chroots
        )
    )


def set_comps(context: ActionContext, arguments: SetComps) -> None:
    context.open_repository(arguments.project, arguments.chroot).set_comps(arguments.content)
