"""Asking a chroot's rpm which sources a spec names."""

from fastapi import APIRouter

from rpmsmith_backend.api.audit_draft import describe_change
from rpmsmith_backend.api.authentication import Caller
from rpmsmith_backend.api.context import RowId, SharedContext, WaitSeconds
from rpmsmith_backend.builds import evaluations, internal_builds
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.names import Project
from rpmsmith_backend.request import BuildRequest
from rpmsmith_backend.responses import EvaluationInfo
from rpmsmith_backend.states import FINAL
from rpmsmith_backend.store import uploads

router = APIRouter(tags=["builds"])


@router.post("/evaluations", status_code=201)
def submit_evaluation(request: BuildRequest, context: SharedContext, caller: Caller) -> EvaluationInfo:
    """Parse the request's specs on a builder of each of its chroots, as its build would. Nothing is built."""
    project = Project.parse(request.project)
    describe_change(project=project)
    caller.require_owner(project.owner)
    uploads.check_upload(context.installation, request)
    with context.begin_change() as session:
        uploads.require_upload(context.installation, request.upload)
        build = evaluations.submit_evaluation(session, request, caller)
        describe_change(target=f"/evaluations/{-build.id}")
        return evaluations.describe_evaluation(Views(session, caller), build)


@router.get("/evaluations/{evaluation_id}")
async def get_evaluation(
    evaluation_id: RowId, context: SharedContext, caller: Caller, wait: WaitSeconds = 0
) -> EvaluationInfo:
    return await context.poll_until(
        f"build {-evaluation_id}",
        lambda session: evaluations.describe_evaluation(
            Views(session, caller), evaluations.get_evaluation(session, evaluation_id, caller)
        ),
        lambda evaluation: evaluation["state"] in FINAL,
        wait,
    )


@router.delete("/evaluations/{evaluation_id}", status_code=204)
def delete_evaluation(evaluation_id: RowId, context: SharedContext, caller: Caller) -> None:
    """Cancel or delete an evaluation, which otherwise expires after an hour."""
    with context.begin_change(f"build {-evaluation_id}") as session:
        build = evaluations.get_evaluation(session, evaluation_id, caller)
        describe_change(project=build.target)
        internal_builds.delete_internal_build(session, build)
