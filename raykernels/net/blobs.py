"""Uploads files to the service's state_dir through the relay, and downloads them, in pieces."""

from __future__ import annotations

import asyncio
import uuid
from typing import IO

from ..wire.ops import GetBlob, PutBlob
from .rpc import Remote

PIECE = 512 * 1024


async def upload(relay: Remote, name: str, file: IO[bytes], *, actor: str = "") -> None:
    """Store a file, which appears whole or not at all. An `actor`'s unfinished upload is removed after its death."""
    attempt, offset, last = f"{actor}.{uuid.uuid4().hex}".lstrip("."), 0, False
    while not last:
        data = await asyncio.to_thread(file.read, PIECE)
        last = len(data) < PIECE
        await relay.call(PutBlob(name, attempt, offset, data, last))
        offset += len(data)


async def read(relay: Remote, name: str, size: int) -> bytes:
    """Return the first `size` bytes of a small file. All of its pieces are asked for at once."""
    return b"".join(await asyncio.gather(*(relay.call(GetBlob(name, start)) for start in range(0, size, PIECE))))


async def download(relay: Remote, name: str, file: IO[bytes]) -> None:
    offset = 0
    while data := await relay.call(GetBlob(name, offset)):
        offset += await asyncio.to_thread(file.write, data)
