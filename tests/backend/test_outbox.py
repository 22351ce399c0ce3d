import time

from sqlalchemy import select

from rpmsmith_backend.store.tables import Delivery, Message
from rpmsmith_backend.tasks import outbox
from tests.support.scheduler import SchedulerHarness

DAY = 86_400


def test_only_old_delivered_messages_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr("rpmsmith_backend.store.expiry.BATCH_SIZE", 1)
    database = SchedulerHarness(tmp_path).database
    with database.begin_write() as session:
        for age in (91, 89):
            for delivery in (Delivery.WAITING, Delivery.PARKED, Delivery.SENT, Delivery.RECORDED):
                fields = {"uuid": "", "destination": outbox.BUS, "build_id": 1, "task_key": "", "body": {}}
                session.add(
                    Message(
                        **fields,
                        topic=f"{delivery} {age}",
                        delivery=delivery,
                        created_at=time.time() - age * DAY,
                    )
                )
    assert [database.write_with_retry(outbox.delete_expired_messages) for _ in range(3)] == [1, 1, 0]
    with database.begin_read() as session:
        assert set(session.scalars(select(Message.topic))) == {
            "waiting 91",
            "parked 91",
            *(f"{delivery} 89" for delivery in Delivery),
        }
