"""Shell sessions on kept builders, and the release of those builders."""

import secrets
import shlex
import time
from contextlib import suppress

from fastapi import APIRouter, Request, WebSocket, WebSocketDisconnect
from sqlalchemy.orm import Session

from rpmsmith_backend.api.authentication import Caller, authenticate_request
from rpmsmith_backend.api.builds import get_owned_build
from rpmsmith_backend.api.context import Context, RowId, SharedContext
from rpmsmith_backend.api.shell_sessions import PendingSession, relay_session
from rpmsmith_backend.builds import submission
from rpmsmith_backend.builds.views import Views
from rpmsmith_backend.errors import BadRequest, NotFound, RpmsmithError
from rpmsmith_backend.request import ShellRequest
from rpmsmith_backend.responses import BuildInfo, ShellInfo
from rpmsmith_backend.shell_protocol import Frame
from rpmsmith_backend.states import State
from rpmsmith_backend.store.database import OUTAGE_ERRORS
from rpmsmith_backend.store.shell_relay import SessionRequest
from rpmsmith_backend.store.tables import Task
from rpmsmith_backend.tasks import kept_builders

router = APIRouter(tags=["builds"])
websocket_router = APIRouter()

MAX_COMMAND_SIZE = 16 * 2**10


@router.post("/builds/{build_id}/tasks/{chroot}/shells", status_code=201)
def open_shell(
    build_id: RowId, chroot: str, body: ShellRequest, context: SharedContext, caller: Caller
) -> ShellInfo:
    """Prepare a session on the task's kept builder. It starts with a WebSocket to `/shells/{id}`."""
    command = body.command[0] if len(body.command) == 1 else shlex.join(body.command)
    if len(command.encode()) > MAX_COMMAND_SIZE:
        raise BadRequest(f"the command is longer than {MAX_COMMAND_SIZE} bytes")
    with context.begin_change() as session:
        task = submission.get_task(get_owned_build(session, build_id, caller), chroot)
        lease = kept_builders.get_kept_lease(session, task)
        lease.changed_at = time.time()  # so that other kept builders are evicted first
        request = SessionRequest(
            id=secrets.token_hex(16),
            pool=lease.pool,
            lease=lease.id,
            variant=_select_variant(task, body.variant),
            command=command,
            terminal=(terminal.type, terminal.columns, terminal.rows)
            if (terminal := body.terminal)
            else None,
        )
        context.shell_sessions.add(PendingSession(request, task.id, caller))
        return ShellInfo(id=request["id"], variant=request["variant"])


@router.delete("/builds/{build_id}/tasks/{chroot}/builder", name="release")
def release_builder(build_id: RowId, chroot: str, context: SharedContext, caller: Caller) -> BuildInfo:
    """Release the task's kept builder now, which ends its shell sessions."""
    with context.begin_change(f"build {build_id}") as session:
        task = submission.get_task(get_owned_build(session, build_id, caller), chroot)
        lease = kept_builders.get_kept_lease(session, task)
        kept_builders.release_lease(lease, task, kept_builders.REQUESTED)
        return Views(session, caller).describe_build(task.build)


@websocket_router.websocket("/shells/{session_id}")
async def attach_shell(websocket: WebSocket, session_id: str) -> None:
    context: Context = websocket.app.state.context
    # As a write, so that neither a read-only token nor a browser's stored password is accepted.
    request = Request({**websocket.scope, "type": "http", "method": "POST"})

    def require_lease(session: Session) -> None:
        if not (task := session.get(Task, pending.task_id)):
            raise NotFound("the build was deleted")
        kept_builders.get_kept_lease(session, task)

    async def check_access() -> None:
        with suppress(*OUTAGE_ERRORS):  # during which no token is revoked and no builder released
            await authenticate_request(request)
            await context.read(require_lease)

    await websocket.accept()
    with suppress(WebSocketDisconnect):
        try:
            caller = await authenticate_request(request)
            with context.shell_sessions.attach(session_id, caller) as pending:
                await relay_session(websocket, context.redis_client.redis, pending.request, check_access)
        except RpmsmithError as error:
            await websocket.send_bytes(Frame.ERROR.encode(str(error).encode()))
        except OUTAGE_ERRORS:
            await websocket.send_bytes(Frame.ERROR.encode(b"the database is unavailable"))
        await websocket.close()


def _select_variant(task: Task, name: str | None) -> str:
    names = [str(variant.name) for variant in submission.load_request(task.build).variants]
    if name and name not in names:
        raise NotFound(f"build {task.build_id} has no variant {name}, only {', '.join(names[:20])}")
    failed_names = (each["name"] for each in task.summary if each["state"] == State.FAILED)
    return name or next(failed_names, names[0])
