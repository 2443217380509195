"""What a client asks of the kernel that it forks."""

from __future__ import annotations

from msgspec import Struct

from ..model import Request
from .calls import Op


class Forkable(Struct, frozen=True):
    """A kernel at one moment, as its forks start from it."""

    token: str
    """The name under which its launch, its files and its packages are stored. A fork's `Launch` gives this."""
    checkpoint: str
    request: Request


class SaveFork(Op[Forkable], frozen=True):
    wire_name = "SaveFork"


class DropFork(Op[None], frozen=True):
    """The forks have started, so what was stored for them can go."""

    wire_name = "DropFork"
    token: str
