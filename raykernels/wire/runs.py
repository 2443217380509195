"""A notebook that runs with no client attached, and reading what a kernel has stored on the head."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .calls import Op

Stored = Literal["history", "run", "files"]


class RunCell(Struct):
    code: str
    may_fail: bool = False
    execution_count: int | None = None
    outputs: list[dict[str, Any]] = []


class Run(Struct, kw_only=True):
    """A notebook, as far as it has run. The kernel's supervisor stores this after its cells."""

    version: Annotated[int, Meta(le=1)] = 1
    notebook: bytes
    """The notebook's JSON without outputs, which only clients read."""
    cells: list[RunCell]
    done: int = 0
    """How many cells have finished."""
    error: str | None = None
    """Why the cells after those will not run."""
    has_ended: bool = False
    before: dict[str, tuple[int, int]] | None = None
    """The size and the time of each file in the mirror when it began. It is None for a kernel without a mirror."""
    has_files: bool = False
    """Whether the files that it has written are stored beside this."""
    left: dict[str, str] = {}
    """Why each of its other files was not stored."""


class BeginRun(Op[None], frozen=True):
    """Asked of a kernel's actor: run these cells, store the outcome, and end."""

    wire_name = "BeginRun"
    run: Run


class StoreRun(Op[None], frozen=True):
    """Returns once the head has all that the kernel's run has made so far. The controller passes it to the actor."""

    wire_name = "StoreRun"
    id: str


class ReleaseRun(Op[None], frozen=True):
    """A client has fetched a run that has ended, so its files are deleted from the head."""

    wire_name = "ReleaseRun"
    id: str


class Piece(Struct, frozen=True):
    data: bytes
    version: str
    """It changes when the file is replaced, and is empty if there is no such file."""
    now: float


class ReadStored(Op[Piece], frozen=True):
    wire_name = "ReadStored"
    id: str
    part: Stored
    offset: Annotated[int, Meta(ge=0, lt=2**60)] = 0


def blob_of(kernel: str, part: Stored) -> str:
    return f"history/{kernel}" if part == "history" else f"runs/{kernel}.{part}"
