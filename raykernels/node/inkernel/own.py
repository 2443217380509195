"""How code inside a kernel reaches that kernel's actor, and nothing else."""

from __future__ import annotations

import socket
from pathlib import Path

from ...errors import InvalidRequest, KernelDied
from ...wire.calls import Failure, Op, R, Return, call_of, decode, encode, result_of
from ...wire.checkpoints import AfterCell
from ...wire.ops import Resize
from ..protocol import ACTOR_SOCKET

_path: Path | None = None
_recalled: set[str] = set()


def connect(folder: Path) -> None:
    global _path
    _path = folder / ACTOR_SOCKET


def inside() -> bool:
    return _path is not None


def folder() -> Path:
    """The kernel's own folder, which goes when its process does."""
    assert _path
    return _path.parent


def ask(op: Op[R]) -> R:
    if _path is None:
        raise InvalidRequest("This is not a Ray kernel. Start one with `%raykernel start`.")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(_path))
        connection.sendall(encode(call_of(1, op)))
        connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as file:
            answer = file.read()
    if not answer:
        raise KernelDied("This kernel is ending.")
    result = result_of(op, decode(answer, Return | Failure))
    if isinstance(op, Resize | AfterCell):
        _recalled.update(result)  # type: ignore[arg-type]
    return result


def was_recalled(msg_id: str) -> bool:
    """Whether the actor took this queued cell back, to send it again after a resize or a checkpoint."""
    recalled = msg_id in _recalled
    _recalled.discard(msg_id)
    return recalled
