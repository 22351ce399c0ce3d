"""Sending files so that a slow reader holds only one small chunk in the daemon's memory.

uvicorn's `send` waits for the client before it writes, not afterwards. So each chunk is followed by an empty
one, which blocks until the socket has taken the chunk, and only then is the next chunk read.
"""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from io import BufferedIOBase

from fastapi.concurrency import run_in_threadpool
from starlette.types import Message, Send

SMALL_CHUNK_SIZE, LARGE_CHUNK_SIZE = 32 * 2**10, 2**20

_large_chunk_semaphore = threading.BoundedSemaphore(4)


@contextmanager
def reserve_chunk_size() -> Iterator[int]:
    """Yield the chunk size for one response. Large chunks are faster, so a few responses at once get them."""
    is_large = _large_chunk_semaphore.acquire(blocking=False)
    try:
        yield LARGE_CHUNK_SIZE if is_large else SMALL_CHUNK_SIZE
    finally:
        if is_large:
            _large_chunk_semaphore.release()


async def read_chunks(file: BufferedIOBase) -> AsyncIterator[bytes]:
    """Yield the rest of `file`, for a StreamingResponse."""
    with reserve_chunk_size() as chunk_size:
        while chunk := await run_in_threadpool(file.read1, chunk_size):  # bypasses the file's buffer
            yield chunk
            yield b""


async def send_and_drain(send: Send, message: Message) -> None:
    if message.get("body"):
        await send({**message, "more_body": True})
        message = {**message, "body": b""}
    await send(message)
