"""Creates, extends and replaces a project's key, and signs its repositories again."""

import time
from contextlib import suppress
from functools import partial

from sqlalchemy.orm import Session

from rpmsmith_backend.errors import Conflict
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog, key_messages
from rpmsmith_backend.projects.action_types import CreateKey, ExtendKeys, Resign
from rpmsmith_backend.store.tables import Action
from rpmsmith_signer.errors import NoKey
from rpmsmith_worker.actions.context import ActionContext, run_steps
from rpmsmith_worker.results.chroot_repository import ResignResult

ACTIVATION_DELAY = 3  # seconds for a client that has just fetched `pubkey.gpg` to fetch the repodata too


def create_key(context: ActionContext, arguments: CreateKey) -> None:
    context.update_result(fingerprint=context.tree.get_key(arguments.project).fingerprint)


def resign_project(context: ActionContext, arguments: Resign) -> None:
    """Sign everything with the pending key, if there is one, or else with the current key.

    `pubkey.gpg` contains both keys from before the new key's first signature until no client can get a file
    that the old key signed. Until then the project `is_resigning`, and `KeyChangeResumer` repeats the action.
    """
    tree, project = context.tree, arguments.project
    directories = context.layout.list_project_directories(project)
    # A pending key whose fingerprint was not stored has not been published either, so it can be replaced.
    if arguments.rotate and "fingerprint" not in context.result:
        with suppress(NoKey):  # an unsigned tree, which gets its first key below
            tree.signer.create_pending_key(str(project))
    pending_key = tree.find_pending_key(project)
    key = pending_key or tree.get_key(project, create=bool(directories))
    results: list[ResignResult] = []

    def store_progress(is_complete: bool, session: Session, action: Action) -> None:
        signed_count = sum(result.rpm_count for result in results)
        action.result = {"fingerprint": key.fingerprint, "signed": signed_count, "complete": is_complete}
        if directories or catalog.find_row(session, project):
            catalog.ensure_row(session, project).is_resigning = not is_complete

    def resign_chroot(directory: Project, chroot: str) -> None:
        with context.create_staging_dir() as staging_dir:
            repository = context.open_repository(directory, chroot)
            results.append(repository.resign(key, staging_dir, check_all=not arguments.is_resumed))

    if pending_key:
        replaced = tree.find_replaced_fingerprint(project, pending_key)
        context.claim.write(lambda session, _: key_messages.store_previous_key(session, project, replaced))
    context.claim.write(partial(store_progress, False))
    for directory in directories:
        tree.write_pubkey(directory, key)
    if pending_key:
        if directories:
            time.sleep(min(ACTIVATION_DELAY, context.installation.config.signing.grace_period))
        context.claim.verify()
        tree.signer.activate_pending_key(pending_key)
    context.claim.write(lambda session, _: key_messages.announce_key(session, project, key.fingerprint))
    context.redis_client.notify_progress("events")
    run_steps(
        partial(resign_chroot, directory, chroot)
        for directory in directories
        for chroot in context.layout.list_chroots(directory)
    )
    if is_complete := all(result.is_complete for result in results):
        context.claim.verify()
        for directory in directories:
            tree.write_pubkey(directory, keep_other_keys=False)
    context.claim.write(partial(store_progress, is_complete))
    if rejections := [message for result in results for message in result.rejections]:
        raise Conflict(
            f"{len(rejections)} RPMs could not be signed, and are no longer listed: {rejections[0]}"
        )


def extend_keys(context: ActionContext, _: ExtendKeys) -> None:
    tree = context.tree
    context.update_result(extended=[key.project for key in tree.signer.extend_expiring()])
    # Refresh every project: signing also extends a key, but refreshes only one directory's pubkey.gpg.
    keys = tree.signer.keys()
    run_steps(partial(tree.refresh_pubkeys, Project.parse(key.project)) for key in keys)
