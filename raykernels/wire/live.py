"""What a front end asks in order to show a kernel, its cells and its cluster. None of it counts as activity."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from ..model import Resources, State, Usage
from . import jupyter
from .calls import Op
from .operating import QuotaUse
from .ops import Cell


class GpuUse(Struct, frozen=True):
    """The use of one whole GPU, by all that share it: the share of time that it is busy, and bytes of its memory."""

    busy: float
    memory: int
    total: int


class Live(Struct, frozen=True):
    state: State
    resources: Resources
    profile: str | None
    host: str | None
    reason: str | None
    """Why it stays awake."""
    waiting: str | None = None
    """Why its cells wait."""
    resize: tuple[str, str] | None = None
    """The token of the last resize that had to wait, and what for."""
    usage: Usage = Usage()
    gpus: tuple[GpuUse, ...] = ()


class AwaitLive(Op[Live], frozen=True):
    """Asked of a kernel's actor. It returns when the kernel is no longer as `seen`, and at the latest in a minute."""

    wire_name = "AwaitLive"
    seen: Live | None = None


class Followed(Struct):
    cells: list[Cell] = []
    """The whole history."""
    queued: list[Cell] = []
    """The cells that have been sent and have not begun."""
    messages: dict[str, list[tuple[str, dict[str, Any]]]] = {}
    """For each running cell, the type and the content of its messages so far."""
    now: float = 0
    """The time on the cluster."""


class FollowCells(Op[Followed], frozen=True):
    """Asked of a kernel's actor. A status message on iopub, with this `mark`, shows where the answer ends."""

    wire_name = "FollowCells"
    mark: str


def queued_cell(request: jupyter.Message) -> Cell:
    code = str(jupyter.loads(request[jupyter.CONTENT]).get("code", ""))
    return Cell(jupyter.header_of(request[jupyter.HEADER]).msg_id, code, cell_id=jupyter.cell_id_of(request))


class Choice(Struct, frozen=True):
    """A profile that the caller may use. Its name is empty if it stands for having none."""

    profile: str
    description: str
    resources: Resources
    max: Resources
    obstacle: str | None
    """Why the kernel that was asked about cannot change to it."""


class Overview(Struct, frozen=True):
    total: Resources
    free: Resources
    most_free: Resources
    """For each resource, the most that one node has free."""
    can_grow: bool
    quota: QuotaUse
    choices: list[Choice]
    dashboard: str | None = None


class Survey(Op[Overview], frozen=True):
    """Asked of the controller: what a namespace could have, and with `kernel` what that one could change to."""

    wire_name = "Survey"
    namespace: str
    kernel: str | None = None
