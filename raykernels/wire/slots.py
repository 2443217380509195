"""The operations on a kernel actor as a whole. Each of its slots holds one supervisor, or waits for one."""

from __future__ import annotations

from msgspec import Raw, Struct

from .calls import Call, Op
from .service import Status

SEPARATOR = "_"
"""A slot's name is its actor's, this, and a random word. An actor of release 0.1 has no slots."""


def actor_of(slot: str) -> str:
    return slot.partition(SEPARATOR)[0]


class Answer(Struct, frozen=True):
    exchange: Raw
    """The slot's encoded answer."""


class InSlot(Op[Answer | None], frozen=True):
    """Pass a call to a slot. `Join` makes that slot. Returns None if it has been closed."""

    wire_name = "InSlot"
    slot: str
    call: Call


class AwaitSlot(Op[bool], frozen=True):
    """Returns once the slot is closed, and says whether the actor is fit to serve other kernels."""

    wire_name = "AwaitSlot"
    slot: str


class CloseSlot(Op[None], frozen=True):
    """Free all that the slot holds, at once, as the death of its actor would."""

    wire_name = "CloseSlot"
    slot: str


class InspectSlots(Op[dict[str, Status | None]], frozen=True):
    """Returns the status of each slot's kernel, as `Inspect` does."""

    wire_name = "InspectSlots"
