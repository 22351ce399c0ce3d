"""Runs a claimed action. Every handler is idempotent, because another worker repeats it after a crash."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session
from tenacity import before_sleep_log, retry, retry_if_not_exception_type, wait_exponential

from rpmsmith_backend.errors import RpmsmithError
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import action_queue, action_types
from rpmsmith_backend.states import UNFINISHED, State
from rpmsmith_backend.store import audit
from rpmsmith_backend.store.tables import Action
from rpmsmith_backend.system.daemon_log import escape_control_characters
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_osutil.files import remove_tree
from rpmsmith_worker.actions import (
    checking,
    copying,
    deleting,
    indexing,
    keys,
    moving,
    promoting,
    prune_round,
    pruning,
    publishing,
    refetching,
)
from rpmsmith_worker.actions.context import EXPECTED_ERRORS, STAGING_PREFIX, ActionContext, run_steps
from rpmsmith_worker.claims.claim import Change, Claim
from rpmsmith_worker.context.services import WorkerServices
from rpmsmith_worker.errors import ClaimLost

log = logging.getLogger(__name__)

HANDLERS: dict[type[action_types.ActionArguments], Callable[[ActionContext, Any], None]] = {
    action_types.Branch: copying.branch_chroot,
    action_types.CheckProject: checking.check_project,
    action_types.CreateKey: keys.create_key,
    action_types.DeleteBuild: deleting.delete_build,
    action_types.DeleteBuilds: deleting.delete_frontend_builds,
    action_types.DeleteChroot: deleting.delete_chroot,
    action_types.DeleteProject: deleting.delete_project,
    action_types.DeletePruned: pruning.delete_pruned_rpms,
    action_types.ExtendKeys: keys.extend_keys,
    action_types.Fork: copying.fork_project,
    action_types.MoveProject: moving.move_project,
    action_types.Promote: promoting.promote_builds,
    action_types.Prune: pruning.prune_project,
    action_types.PruneRound: prune_round.run_prune_round,
    action_types.Publish: publishing.publish_project,
    action_types.Refetch: refetching.refetch_action,
    action_types.Regenerate: indexing.regenerate_repositories,
    action_types.Resign: keys.resign_project,
    action_types.SetComps: indexing.set_comps,
    action_types.SyncDestination: publishing.sync_destination,
}


def run_action(services: WorkerServices, action_id: int, slot: str) -> None:
    """Run the action and store its final state. An outage postpones it, and any other exception fails it."""
    extra = {"task": f"action-{action_id}"}
    with suppress(ClaimLost):
        claim = Claim(services.database, Action, action_id, slot)
        kind, scope = claim.row.kind, claim.row.scope
        if not claim.row.outage:
            log.info("Starting %s on %s", kind, scope, extra=extra)
        try:
            _run_handler(ActionContext(services, claim))
            claim.write(partial(_finish_action, None))
        except ClaimLost:
            raise
        except DependencyUnavailable as error:
            outage = escape_control_characters(str(error))
            if outage != claim.row.outage:
                log.warning("%s on %s is waiting, since %s", kind, scope, outage, extra=extra)
            _store_outcome(claim, partial(action_queue.postpone_action, outage))
        except Exception as error:
            log.error(
                "%s failed: %s", kind, error, exc_info=not isinstance(error, EXPECTED_ERRORS), extra=extra
            )
            message = escape_control_characters(str(error)) or type(error).__name__
            _store_outcome(claim, partial(_finish_action, message))
        if not claim.row.outage:
            log.info("Finished %s on %s", kind, scope, extra=extra)
    services.redis_client.notify_change(f"action {action_id}")


def _run_handler(context: ActionContext) -> None:
    _delete_abandoned_staging_dirs(context)
    query = select(Action.kind, Action.arguments).filter_by(id=context.claim.row.id)
    kind, stored = context.database.read_with_retry(lambda session: session.execute(query).one())
    arguments = action_types.load_arguments(kind, stored)
    try:
        publishing.run_and_publish(context, arguments, HANDLERS[type(arguments)])
    finally:
        # A repeated handler may skip a repository that the crashed run has changed and not announced.
        if context.claim.row.owner:
            context.announcer.reconcile_project(Project.parse(context.claim.row.scope))


@retry(
    retry=retry_if_not_exception_type(ClaimLost),
    wait=wait_exponential(max=60),
    before_sleep=before_sleep_log(log, logging.ERROR),
)
def _store_outcome(claim: Claim[Action], change: Change[Action]) -> None:
    """Only this write is retried, so that the handler does not run again."""
    claim.write(change)


def _finish_action(error: str | None, session: Session, action: Action) -> None:
    action.state, action.error = State.FAILED if error else State.SUCCEEDED, error
    action.worker_id = action.slot = action.outage = None
    audit.record_action_outcome(session, action)


def _delete_abandoned_staging_dirs(context: ActionContext) -> None:
    """Every action does this, because the action that left a directory may never run again."""
    # List the directories first, so that the query sees the slot of each one that is in use.
    if directories := context.installation.list_staged_directories(f"{STAGING_PREFIX}*"):
        query = select(Action.slot).where(Action.state.in_(UNFINISHED), Action.slot.is_not(None))
        slots = context.database.read_with_retry(lambda session: set(session.scalars(query)))
        abandoned = (path for path in directories if path.name.removeprefix(STAGING_PREFIX) not in slots)
        try:
            run_steps(partial(remove_tree, path) for path in abandoned)
        except RpmsmithError as error:
            log.warning("Cannot delete the staging directory of an earlier action: %s", error)
