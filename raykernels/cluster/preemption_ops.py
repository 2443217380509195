"""What the controller and kernel actors ask of a node's preemptor."""

from __future__ import annotations

from msgspec import Struct

from ..model import Resources
from ..policy.eviction import Step
from ..policy.holders import Holder
from ..wire.calls import Op


class Preemptible(Struct, frozen=True):
    """The CPUs that may be borrowed on a node, and what would be free if all that may be evicted were."""

    cpus: float = 0
    evictable: Resources = {}
    holders: list[Holder] = []
    """The jobs that keep the rest."""


class MeasurePreemptible(Op[Preemptible], frozen=True):
    wire_name = "MeasurePreemptible"


class Borrow(Op[None], frozen=True):
    """Run this kernel ahead of batch work, and pause batch work whenever that is not enough."""

    wire_name = "Borrow"
    id: str
    label: str
    pid: int
    cpus: float


class EndLoan(Op[list[str]], frozen=True):
    """Returns sentences about who made room for the kernel."""

    wire_name = "EndLoan"
    id: str


class PlanEviction(Op[Step], frozen=True):
    """Returns the next step of an eviction, or raises why there can be none."""

    wire_name = "PlanEviction"
    need: Resources


class Evict(Op[list[str]], frozen=True):
    """Kill those of the step's victims that still run what they ran. Returns a sentence about each."""

    wire_name = "Evict"
    step: Step
    label: str


class WasOutrun(Op[bool], frozen=True):
    """Whether other work has got what a placeholder task waits for. If not, its worker is only slow to start."""

    wire_name = "WasOutrun"
    token: str
    resources: Resources
