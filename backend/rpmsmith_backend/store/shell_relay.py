"""Carries a shell session's frames through Redis, between the API and the worker that reaches the builder.

Nothing is durable: if Redis or either process restarts, the session ends and the builder stays kept.
"""

import json
import time
from contextlib import suppress
from typing import Literal, TypedDict, cast

from redis import Redis, RedisError

REQUEST_CHANNEL = "rpmsmith:shells"
MAX_QUEUED_FRAME_COUNT = 32  # of each direction
PRESENCE_TIMEOUT = 15  # seconds without `refresh`, after which an end counts as gone
RECEIVE_TIMEOUT = 0.5  # below the connection's own timeout

type End = Literal["api", "worker"]


class SessionRequest(TypedDict):
    id: str
    pool: str
    lease: str
    variant: str
    command: str  # for bash; if empty, an interactive shell
    terminal: tuple[str, int, int] | None  # its type, columns and rows


class PeerGoneError(Exception):
    pass


class ShellRelay:
    """One end of a session. Its methods raise RedisError, and different threads may send and receive."""

    def __init__(self, redis: Redis, session_id: str, end: End) -> None:
        self._redis = redis
        self._own_key = f"rpmsmith:shell:{session_id}:{end}"
        self._peer_key = f"rpmsmith:shell:{session_id}:{'worker' if end == 'api' else 'api'}"
        self._is_closed = False

    def claim(self) -> bool:
        """Become this end. Return False if another process has."""
        return bool(self._redis.set(self._own_key, 1, nx=True, ex=PRESENCE_TIMEOUT))

    def publish_request(self, request: SessionRequest) -> None:
        self._redis.publish(REQUEST_CHANNEL, json.dumps(request))

    def refresh(self) -> None:
        for key in (self._own_key, f"{self._own_key}:frames", f"{self._peer_key}:frames"):
            self._redis.expire(key, PRESENCE_TIMEOUT)

    def has_peer(self) -> bool:
        return not self._is_closed and bool(self._redis.exists(self._peer_key))

    def send(self, frame: bytes) -> None:
        """Block while the peer is behind, so that a slow reader bounds Redis's memory."""
        key = f"{self._peer_key}:frames"
        with self._redis.pipeline() as pipeline:
            pipeline.rpush(key, frame)
            pipeline.expire(key, PRESENCE_TIMEOUT)
            count, _ = pipeline.execute()
        while count >= MAX_QUEUED_FRAME_COUNT:
            if not self.has_peer():
                raise PeerGoneError
            time.sleep(0.01)
            count = self._redis.llen(key)

    def receive(self) -> bytes:
        """Block for the next frame. Raise PeerGoneError once the peer is gone and has left none."""
        has_peer = True
        while not (item := self._redis.blpop([f"{self._own_key}:frames"], RECEIVE_TIMEOUT)):
            if not has_peer:
                raise PeerGoneError
            has_peer = self.has_peer()
        return cast(bytes, item[1])

    def close(self) -> None:
        self._is_closed = True
        with suppress(RedisError):
            self._redis.delete(self._own_key, f"{self._own_key}:frames")
