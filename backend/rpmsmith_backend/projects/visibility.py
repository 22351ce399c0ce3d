"""Makes a project private or public.

`ProjectRow.is_private` hides a project from the API at once. Its files follow, by an action that moves them
and then switches the project's marker in the private tree. No task of the project starts in between.
"""

from sqlalchemy import select
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project
from rpmsmith_backend.projects import catalog, ownership
from rpmsmith_backend.projects.action_queue import enqueue_action
from rpmsmith_backend.projects.action_types import MoveProject
from rpmsmith_backend.states import UNFINISHED, Origin, State
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.tables import Action, ProjectRow


def set_visibility(session: Session, project: Project, is_private: bool) -> Action:
    if project.suffix:
        raise BadRequest(f"{project} has the visibility of its project: set that of {project.main}")
    ownership.claim_native(session, project, is_private=is_private).is_private = is_private
    is_moving = project in _list_moving_projects(session)
    action = _enqueue_move(session, project)
    if not is_moving and _is_in_tree(session, project, is_private):
        action.state = State.SUCCEEDED  # it would wait for the project's builds, and then do nothing
    return action


def reconcile_projects(session: Session) -> None:
    """After a restore, the database or a tree may be out of date. A project is private if either says so."""
    marked = set(get_installation(session).layout.list_private_projects())
    stored = {row.project for row in session.scalars(select(ProjectRow).filter_by(is_private=True))}
    complete = {project for project in stored if _is_in_tree(session, project, True)}
    for project in (marked | stored) - complete - _list_moving_projects(session):
        row = catalog.ensure_row(session, project)
        row.origin, row.is_private = Origin.NATIVE, True
        _enqueue_move(session, project)


def _is_in_tree(session: Session, project: Project, is_private: bool) -> bool:
    """Whether the marker selects that tree, and the other tree has nothing of `project`."""
    layout = get_installation(session).layout
    leftovers = layout.list_project_directories(project, root=layout.get_root(not is_private))
    return layout.is_private(project) == is_private and not leftovers


def _enqueue_move(session: Session, project: Project) -> Action:
    return enqueue_action(session, MoveProject(project), project, exclusive=True)


def _list_moving_projects(session: Session) -> set[Project]:
    query = select(Action.scope).where(Action.state.in_(UNFINISHED), Action.kind == MoveProject.kind)
    return set(map(Project.parse, session.scalars(query)))
