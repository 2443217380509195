"""Reading what a kernel has stored on the head: its history, and the result of an unattended run."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable
from typing import IO

from ..errors import RayKernelsError
from ..net.blobs import PIECE
from ..wire.calls import ProtocolError, decode
from ..wire.live import Followed
from ..wire.ops import Cell
from ..wire.runs import Piece, ReadStored, Run, Stored

Ask = Callable[[ReadStored], Awaitable[Piece]]


async def read(ask: Ask, kernel: str, part: Stored, file: IO[bytes]) -> Piece:
    """Copy a stored part to `file`, and return its last piece. If it is replaced meanwhile, this begins again."""
    version = None
    while True:
        piece = await ask(ReadStored(kernel, part, file.tell()))
        if version not in (None, piece.version):
            file.truncate(file.seek(0))
            version = None
            continue
        version = piece.version
        if file.write(piece.data) < PIECE:
            return piece


async def history(ask: Ask, kernel: str) -> Followed:
    piece = await read(ask, kernel, "history", stored := io.BytesIO())
    try:
        return Followed(decode(stored.getvalue(), list[Cell]) if piece.version else [], now=piece.now)
    except ProtocolError as error:
        raise RayKernelsError(f"The kernel's stored outputs are damaged: {error}.") from None


async def run(ask: Ask, kernel: str) -> Run | None:
    piece = await read(ask, kernel, "run", stored := io.BytesIO())
    try:
        return decode(stored.getvalue(), Run) if piece.version else None
    except ProtocolError as error:
        raise RayKernelsError(f"The stored result is damaged, or is of a newer raykernels: {error}.") from None
