"""Redis carries row ids to free slots, and change notifications. It may lose its data at any time."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

from redis import ConnectionError as RedisConnectionError
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry
from rq import Queue
from rq.serializers import JSONSerializer

from rpmsmith_backend.config.installation import Installation
from rpmsmith_osutil.threads import start_thread

JobKind = Literal["task", "action"]
JOB_FUNCTION = "rpmsmith_worker.runtime.slots.run_job"
CHANGE_CHANNEL = "rpmsmith:bell"
PROGRESS_PREFIX = "progress: "


def connect_redis(installation: Installation) -> Redis:
    url = installation.config.redis_url or f"unix://{_get_socket_address(installation.run_dir)}"
    # Fail fast: subscribers also poll SQL, and the scheduler enqueues an unclaimed job again.
    retry = Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError,))
    return Redis.from_url(url, socket_timeout=1, socket_connect_timeout=1, retry=retry)


@cache
def _get_socket_address(run_dir: Path) -> str:
    # The descriptor is never closed: it keeps the address short, and each reconnection needs it.
    return f"/proc/self/fd/{os.open(run_dir, os.O_PATH)}/redis.sock"


def get_queue(redis: Redis, kind: JobKind, worker_id: str) -> Queue:
    return Queue(f"rpmsmith-{kind}s-{worker_id}", connection=redis, serializer=JSONSerializer)


class RedisClient:
    def __init__(self, installation: Installation) -> None:
        self.redis = connect_redis(installation)

    def is_available(self) -> bool:
        try:
            return bool(self.redis.ping())
        except RedisError:
            return False

    def enqueue_job(self, kind: JobKind, worker_id: str, row_id: int, token: int) -> bool:
        """Enqueue a row for a worker's slots, and return whether Redis accepted it. Safe to repeat."""
        try:
            get_queue(self.redis, kind, worker_id).enqueue(
                JOB_FUNCTION, kind, row_id, token, job_timeout=-1, ttl=60, result_ttl=0, failure_ttl=60
            )
        except RedisError:
            return False
        return True

    def delete_queues(self, worker_id: str) -> None:
        with suppress(RedisError):
            get_queue(self.redis, "task", worker_id).delete()
            get_queue(self.redis, "action", worker_id).delete()

    def notify_change(self, subject: str = "") -> None:
        """Notify subscribers that SQL has changed. They also poll, so a lost notification is harmless."""
        with suppress(RedisError):
            self.redis.publish(CHANGE_CHANNEL, subject)

    def notify_progress(self, subject: str) -> None:
        """As `notify_change`, but the scheduler is not woken."""
        self.notify_change(PROGRESS_PREFIX + subject)

    def subscribe(self, callback: Callable[[str], None], channel: str = CHANGE_CHANNEL) -> None:
        """Call `callback` in a thread with each subject, and with "" after each (re)connection."""
        start_thread("redis-subscriber", lambda: self._receive_notifications(callback, channel))

    def _receive_notifications(self, callback: Callable[[str], None], channel: str) -> None:
        while True:
            with suppress(RedisError, OSError), self.redis.pubsub() as subscription:
                subscription.subscribe(channel)
                while True:
                    message = subscription.get_message(timeout=60)
                    is_notification = message and message["type"] == "message"
                    callback(message["data"].decode(errors="replace") if is_notification else "")
            time.sleep(0.2)
