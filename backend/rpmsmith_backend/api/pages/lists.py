"""The front page, the list of builds, and the builders."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from rpmsmith_backend.api.authentication import Caller, Reader
from rpmsmith_backend.api.context import BeforeId, Search, SharedContext
from rpmsmith_backend.api.pages.rendering import render_page
from rpmsmith_backend.builds import task_lists
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.errors import BadRequest
from rpmsmith_backend.names import Project
from rpmsmith_backend.scheduling import hosts
from rpmsmith_backend.states import State

router = APIRouter()

RUNNING_ROWS, WAITING_ROWS, FINISHED_ROWS, BUILDS_PER_PAGE = 50, 10, 15, 50


@router.get("/")
def show_front_page(request: Request, context: SharedContext, reader: Reader) -> Response:
    next_ids = context.scheduler.predict_order(WAITING_ROWS)
    has_redis = context.redis_client.is_available()
    with context.database.begin_read() as session:
        views = Views(session, reader)
        return render_page(
            request,
            "overview.html",
            has_redis=has_redis,
            RUNNING_ROWS=RUNNING_ROWS,
            WAITING_ROWS=WAITING_ROWS,
            overview=views.get_overview(),
            running=views.describe_tasks(task_lists.list_running(session, reader, RUNNING_ROWS)),
            waiting=views.describe_tasks(task_lists.list_waiting(session, reader, next_ids, WAITING_ROWS)),
            finished=views.describe_tasks(task_lists.list_finished(session, reader, FINISHED_ROWS)),
        )


@router.get("/builds")
def show_builds_page(
    request: Request,
    context: SharedContext,
    reader: Reader,
    search: Search = "",
    project: Annotated[str, Query(max_length=1000)] = "",
    state: str = "",
    before: BeforeId = None,
    after: BeforeId = None,
) -> Response:
    if state and state not in State:
        raise BadRequest(f"{state[:100]!r} is not a state; the states are: {', '.join(State)}")
    task_filter = task_lists.TaskFilter(
        search.strip(), project and str(Project.parse(project.strip())), State(state) if state else None
    )
    with context.database.begin_read() as session:
        page = task_lists.list_page(session, reader, task_filter, BUILDS_PER_PAGE, before=before, after=after)
        builds = Views(session, reader).describe_tasks(page.tasks)
    return render_page(request, "builds.html", builds=builds, page=page, filter=task_filter)


@router.get("/builders")
def show_builders_page(request: Request, context: SharedContext, caller: Caller) -> Response:
    caller.require_operator("the page of the builders")
    with context.database.begin_read() as session:
        return render_page(request, "builders.html", builders=hosts.list_builders(session))
