"""The outbox: bus messages, and updates for a Copr frontend."""

import os
import time
import uuid
from typing import Any

from sqlalchemy import bindparam, func, select, text, update
from sqlalchemy.orm import Session

from rpmsmith_backend.errors import BadRequest, Conflict
from rpmsmith_backend.names import SOURCE_BUILDS, Project
from rpmsmith_backend.responses import Event, ReasonInfo
from rpmsmith_backend.states import COPR_STATUS, Origin, State
from rpmsmith_backend.store.database import get_installation
from rpmsmith_backend.store.expiry import delete_expired_rows
from rpmsmith_backend.store.permissions import ANONYMOUS, Permissions, is_public
from rpmsmith_backend.store.tables import Delivery, Message, PendingDelivery, Task, Worker
from rpmsmith_backend.tasks import deliveries
from rpmsmith_backend.tasks.origins import POLICIES

BUS, FRONTEND = "bus", "frontend"
BUILD_START, CHROOT_START, BUILD_END = "copr.build.start", "copr.chroot.start", "copr.build.end"
BUILD_FINISHED = "rpmsmith.build.finished"
REPOSITORY_CHANGED, KEY_CHANGED = "rpmsmith.repository.changed", "rpmsmith.key.changed"
# Topics of updates: a canceled task's, before and after the frontend's cancel request has been seen.
CANCELED_UPDATE, CANCEL_ACKNOWLEDGEMENT = f"update {State.CANCELED}", "acknowledgement of a cancel"
REPOSITORY_PUBLISHED = "rpmsmith.repository.published"

MAX_PAGE_PACKAGES = 10_000  # a page of events ends once their bodies name this many packages
SELECT_WORKER_PID = select(Worker.pid).where(Worker.id == bindparam("id"))
SUMMARY_TEMPLATES = {
    BUILD_START: "build start: user:{user} copr:{copr} pkg:{pkg} build:{build} ip:{ip} pid:{pid}",
    CHROOT_START: "chroot start: chroot:{chroot} user:{user} copr:{copr} pkg:{pkg} build:{build} "
    "ip:{ip} pid:{pid}",
    BUILD_END: "build end: user:{user} copr:{copr} build:{build} pkg:{pkg} version:{version} "
    "ip:{ip} pid:{pid} status:{status}",
}


def enqueue_bus_message(session: Session, task: Task, topic: str) -> None:
    pid = session.connection().scalar(SELECT_WORKER_PID, {"id": task.worker_id})
    body = {
        "build": task.build_id,
        "chroot": task.chroot,
        "owner": task.owner,
        "copr": task.build.target.name,
        "user": task.build.submitter,
        "pkg": task.build.package,
        "version": task.build.version,
        "status": COPR_STATUS[task.state],
        "ip": task.builder_address,
        "who": f"backend.worker-rpm_build_worker:{task.key}",
        "pid": pid or os.getpid(),
    }
    delivery = select_delivery(session, task.project)
    _add_message(
        session, task, BUS, topic, {**body, "what": SUMMARY_TEMPLATES[topic].format(**body)}, delivery
    )


def select_delivery(session: Session, project: Project) -> Delivery:
    """Return the initial state of a bus message about `project`."""
    bus = get_installation(session).config.bus
    is_sent = bus.brokers and (bus.private_projects or is_public(session, str(project.main)))
    return Delivery.WAITING if is_sent else Delivery.RECORDED


def select_native_delivery(session: Session, project: Project, origin: str) -> Delivery | None:
    """As `select_delivery`, for rpmsmith's own topics. Return None if `project` does not send them."""
    if origin == Origin.COPR and not get_installation(session).config.bus.frontend_projects:
        return None
    has_broker = any(broker.topics == "all" for broker in get_installation(session).config.bus.brokers)
    return select_delivery(session, project) if has_broker else Delivery.RECORDED


def enqueue_project_message(
    session: Session, project: Project, topic: str, body: dict[str, Any], delivery: Delivery
) -> Message:
    message = Message(
        destination=BUS, topic=topic, body={"project": str(project), **body}, delivery=delivery, task_key=""
    )
    message.build_id, message.scope = body.get("build") or 0, str(project.main)
    _store_message(session, message)
    return message


def enqueue_build_finished(session: Session, last_task: Task) -> None:
    build, delivery = last_task.build, select_native_delivery(session, last_task.project, last_task.origin)
    # A frontend adds a build's other tasks once its source task has succeeded.
    if not delivery or (last_task.chroot == SOURCE_BUILDS and build.state is State.SUCCEEDED):
        return
    ended_tasks = [task for task in build.tasks if task.chroot != SOURCE_BUILDS] or [last_task]
    if not any(map(POLICIES[last_task.origin].is_end_announced, ended_tasks)):
        return
    body = {
        "build": build.id,
        "package": build.package,
        "version": build.version,
        "state": build.state,
        "devel": any(task.devel for task in build.tasks),
        "scratch": any(task.record.get("scratch") for task in build.tasks),
        "labels": build.labels,
        "tasks": [_describe_outcome(task) for task in build.tasks],
        "what": f"build {build.id} {build.state} in {build.project}",
    }
    enqueue_project_message(session, build.target, BUILD_FINISHED, body, delivery).task_key = last_task.key


def _describe_outcome(task: Task) -> dict[str, Any]:
    reason = task.reason
    details = reason and ReasonInfo(code=reason.code, blame=reason.code.blame, message=reason.message)
    return {"chroot": task.chroot, "state": task.state, "reason": details}


def enqueue_frontend_update(session: Session, task: Task) -> None:
    if body := POLICIES[task.origin].create_update(session, task):
        # A canceled task was usually canceled by the frontend, which must not be told that it failed.
        # The next listings of its queue and of its cancel requests decide whether the update is sent.
        uncertain_since = time.time() if task.state is State.CANCELED else None
        _add_message(session, task, FRONTEND, f"update {task.state}", body, Delivery.WAITING, uncertain_since)


def _add_message(
    session: Session,
    task: Task,
    destination: str,
    topic: str,
    body: dict[str, Any],
    delivery: Delivery,
    uncertain_since: float | None = None,
) -> None:
    message = Message(
        destination=destination, topic=topic, body=body, delivery=delivery, uncertain_since=uncertain_since
    )
    message.build_id, message.task_key, message.scope = task.build_id, task.key, task.scope
    _store_message(session, message)


def _store_message(session: Session, message: Message) -> None:
    message.uuid, message.created_at = str(uuid.uuid4()), time.time()
    if message.destination == BUS and message.delivery is Delivery.WAITING:
        deliveries.queue_new_message(session, message)
    session.add(message)


def delete_expired_messages(session: Session) -> int:
    """Delete a batch of delivered messages older than bus.retention_days, and return their number."""
    # The concatenation keeps the query on the primary key.
    is_delivered = Message.delivery.concat("").in_((Delivery.SENT, Delivery.RECORDED))
    return delete_expired_rows(
        session, Message, get_installation(session).config.bus.retention_days, is_delivered
    )


def list_events(
    session: Session, reader: Permissions, after: int, limit: int, build_id: int | None = None
) -> list[Event]:
    query = select(Message).where(Message.destination == BUS, Message.id > after)
    query = query.where(reader.filter_readable(Message.scope))
    if build_id is not None:
        query = query.where(Message.build_id == build_id)
    events, package_count = [], 0
    with session.scalars(query.order_by(Message.id).limit(limit).execution_options(yield_per=50)) as messages:
        for message in messages:
            events.append(
                Event(
                    id=message.uuid,
                    sequence=message.id,
                    topic=message.topic,
                    body=message.body,
                    created_at=message.created_at,
                    delivery=message.delivery,
                    waiting_for=[],
                )
            )
            package_count += len(message.body.get("added", ())) + len(message.body.get("removed", ()))
            if package_count >= MAX_PAGE_PACKAGES:
                break
    unsent_by_id = {
        each["sequence"]: each for each in events if each["delivery"] in (Delivery.WAITING, Delivery.PARKED)
    }
    pending_query = select(PendingDelivery.message_id, PendingDelivery.broker).where(
        PendingDelivery.message_id.in_(unsent_by_id)
    )
    for message_id, broker in sorted(session.execute(pending_query)) if unsent_by_id else ():
        unsent_by_id[message_id]["waiting_for"].append(broker)
    return events


def skip_lost_sequence_numbers(session: Session) -> None:
    """After a restore, continue above every sequence number that a reader may have seen since the backup.

    The time in milliseconds is such a number, even if the same backup has been restored before.
    """
    sequence = max(time.time_ns() // 10**6, (session.scalar(select(func.max(Message.id))) or 0) + 10**9)
    if session.get_bind().dialect.name == "postgresql":
        session.execute(select(func.setval(func.pg_get_serial_sequence("outbox", "id"), sequence)))
    else:
        session.execute(text("DELETE FROM sqlite_sequence WHERE name = 'outbox'"))
        session.execute(text("INSERT INTO sqlite_sequence VALUES ('outbox', :value)"), {"value": sequence})


def resend_messages(
    session: Session, after: int, build_id: int | None, broker_name: str | None = None
) -> int:
    """Queue bus messages again under their original ids, and parked updates too. Return their number.

    With `broker_name`, only for that broker.
    """
    config = get_installation(session).config
    brokers = [broker for broker in config.bus.brokers if broker_name in (None, broker.name)]
    if broker_name is not None and not brokers:
        names = ", ".join(broker.name for broker in config.bus.brokers) or "none"
        raise BadRequest(f"there is no broker {broker_name!r}; the configuration has: {names}")
    if not brokers and not config.copr:
        raise Conflict("there is no broker to send to: set bus.config")
    is_selected = Message.id > after
    if not config.bus.private_projects:
        is_selected &= ANONYMOUS.filter_readable(Message.scope)
    if build_id is not None:
        is_selected &= Message.build_id == build_id
    for broker in brokers:
        deliveries.queue_again(session, is_selected & (Message.destination == BUS), broker)
    is_queued = Message.pending_deliveries.any(PendingDelivery.broker.in_([each.name for each in brokers]))
    if broker_name is None:
        is_queued |= (Message.destination == FRONTEND) & (Message.delivery == Delivery.PARKED)
    statement = update(Message).where(is_selected, is_queued)
    return (
        session.connection()
        .execute(statement.values(delivery=Delivery.WAITING, error=None, tries=0))
        .rowcount
    )
