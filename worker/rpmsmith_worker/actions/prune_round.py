"""The daily pruning of all projects.

Each project is an action of its own, so that it is ordered with that project's other actions. A step that
ends enqueues the next project's, which keeps `prune.workers` of them in the queue.
"""

from functools import partial
from typing import TypedDict

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from rpmsmith_backend.copr.frontend import FrontendClient
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import action_queue, catalog
from rpmsmith_backend.projects.action_types import Prune, PruneRound
from rpmsmith_backend.states import UNFINISHED, State
from rpmsmith_backend.store.database import get_installation, get_value, set_value
from rpmsmith_backend.store.tables import Action, ProjectRow
from rpmsmith_osutil.errors import DependencyUnavailable
from rpmsmith_worker.actions import copr_retention
from rpmsmith_worker.actions.context import ActionContext
from rpmsmith_worker.actions.pruning import prune_project
from rpmsmith_worker.errors import ClaimLost

PROGRESS_KEY = "prune round"


class Progress(TypedDict):
    first_id: int  # of the round's actions
    last_project: str | None  # the last that has been enqueued
    has_failed: bool


def run_prune_round(context: ActionContext, arguments: PruneRound) -> None:
    config = context.installation.config
    if config.prune.days is None:
        return
    frontend = FrontendClient(config.copr) if config.copr else None
    if frontend and not arguments.project:
        status = copr_retention.fetch_chroot_status(frontend)
        arguments = PruneRound(None, list(status), [name for name in status if not status[name].active])
    try:
        if project := arguments.project:
            prune_project(context, Prune(project, config.prune.days, dry_run=False), arguments.chroots or [])
    except DependencyUnavailable, ClaimLost:
        raise
    except Exception:
        context.claim.write(partial(_end_step, arguments, True))
        raise
    context.claim.write(partial(_end_step, arguments, False))
    if frontend and arguments.retired and context.result.get("completes_round"):
        with frontend.detect_outage():
            frontend.post("final-prunerepo-done", arguments.retired)


def _end_step(arguments: PruneRound, has_failed: bool, session: Session, action: Action) -> None:
    """Refill the queue. The last step to end gets `completes_round`, unless one of the round has failed."""
    if action.result.get("has_ended"):
        return
    config = get_installation(session).config
    steps = select(Action.result).where(Action.kind == action.kind, Action.id != action.id)
    session.execute(delete(Action).filter_by(state=State.SUCCEEDED, kind=action.kind))
    progress = _load_progress(session, arguments, action)
    progress["has_failed"] |= has_failed
    open_count = sum(
        not result.get("has_ended") for result in session.scalars(steps.where(Action.state.in_(UNFINISHED)))
    )
    worker_count = config.prune.workers or max(1, config.workers.action_slots // 2)
    after = Project.parse(progress["last_project"]) if progress["last_project"] else None
    query = catalog.select_rows(after=after).where(ProjectRow.owner.not_in(config.scheduling.blocked_owners))
    rows = session.scalars(query.limit(max(0, worker_count - open_count))).all()
    for row in rows:
        step = PruneRound(row.project, arguments.chroots, arguments.retired)
        action_queue.enqueue_action(session, step, row.project, rank=action_queue.BACKGROUND_RANK)
        progress["last_project"] = str(row.project)
    set_value(session, PROGRESS_KEY, progress)
    # A step whose worker kept dying has failed without ending here.
    failed_steps = steps.where(Action.state == State.FAILED, Action.id >= progress["first_id"])
    is_complete = not (
        rows or open_count or progress["has_failed"] or session.scalars(failed_steps).first() is not None
    )
    action.result = {**action.result, "has_ended": True, "completes_round": is_complete}


def _load_progress(session: Session, arguments: PruneRound, action: Action) -> Progress:
    """The first step starts anew, and so does one that a release without `prune.workers` has enqueued."""
    stored: Progress | None = get_value(session, PROGRESS_KEY)
    if arguments.project and stored:
        return stored.copy()
    last_project = str(arguments.project) if arguments.project else None
    return Progress(first_id=action.id, last_project=last_project, has_failed=False)
