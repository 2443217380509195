"""What may be done to batch work, and which of it is paused for a kernel that waits for a CPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct

from ..config import Preemption
from ..model import RAY_NAMESPACE, Resources
from ..units import format_duration

VARIABLE = "RAYKERNELS_PREEMPT"
Consent = Literal["never", "pause", "evict"]
CONSENTS: tuple[Consent, ...] = ("never", "pause", "evict")

PLACEHOLDER = "node:__internal_implicit_resource_raykernels-"
"""Every node has one unit of each resource with this prefix. A task that asks for some is a placeholder task."""

_PROTECTED_NAMESPACES = (RAY_NAMESPACE, "serve", "SUPERVISOR_ACTOR_RAY_NAMESPACE")
_RUNS_USER_CODE = ("ray.data._internal.execution.operators.actor_pool", "ray.rllib", "ray.train", "ray.tune")


class Actor(Struct, frozen=True):
    namespace: str
    module: str


class Worker(Struct, frozen=True, kw_only=True):
    """A Ray worker that holds resources."""

    pid: int
    job: str
    name: str
    """The function or class that it runs."""
    resources: Resources
    gpus: dict[int, float] = {}
    """The share that it holds of each GPU, by the index of the GPU."""
    actor: Actor | None = None
    group: str = ""
    """The id of the placement group that it runs in. Its resources return to that group when it ends."""
    is_whole_group: bool = False
    """Whether this stands for all of that group's part of the node, which is then evicted by removing the group."""
    wish: str | None = None
    """The value of RAYKERNELS_PREEMPT in its environment."""
    turn: int = 0
    """A number that differs between one task and the next in the same process."""
    age: float = 0

    @property
    def cpus(self) -> float:
        return self.resources.get("CPU", 0)


class Group(Struct, frozen=True):
    """What a placement group that is not ours has reserved on one node."""

    id: str
    job: str
    resources: Resources
    is_detached: bool = False


def consent(worker: Worker, settings: Preemption) -> Consent:
    """Return the harshest thing that may be done to a worker. One that may be evicted may also be paused."""
    if not settings.enabled or is_protected(worker):
        return "never"
    if worker.wish is None and settings.default is None:
        return "never" if worker.actor or worker.group or "GPU" in worker.resources else "pause"
    wish = settings.default if worker.wish is None else worker.wish
    if wish == "evict":
        return "pause" if worker.group and not worker.is_whole_group else "evict"
    return "pause" if wish == "pause" else "never"  # a misspelt wish gives no consent


def is_placeholder(worker: Worker) -> bool:
    return any(resource.startswith(PLACEHOLDER) for resource in worker.resources)


def is_protected(worker: Worker) -> bool:
    if (actor := worker.actor) is None:
        return is_placeholder(worker)
    rays_own = actor.module.startswith("ray.") and not actor.module.startswith(_RUNS_USER_CODE)
    return rays_own or actor.namespace in _PROTECTED_NAMESPACES or actor.namespace.startswith("_ray_internal")


def lenders(workers: Iterable[Worker], settings: Preemption) -> list[Worker]:
    """The workers whose CPUs may be borrowed."""
    return [worker for worker in workers if worker.cpus and consent(worker, settings) != "never"]


def describe(settings: Preemption) -> str:
    if not settings.enabled:
        return "Preemption is off: on a full cluster, kernels wait for batch work."
    pauses = f"paused for up to {format_duration(settings.max_pause)} at a time"
    policy = {
        None: f"Kernels borrow CPUs from plain CPU tasks, which may be {pauses}; nothing is evicted",
        "never": "Batch work is neither paused nor evicted",
        "pause": f"Kernels borrow CPUs from tasks and actors, which may be {pauses}; nothing is evicted",
        "evict": f"Tasks and actors may be {pauses}, or killed for their GPUs and memory",
    }[settings.default]
    return f"{policy}. A job can choose otherwise: {VARIABLE}=never, pause or evict in its runtime_env."


class Demand(Struct, frozen=True):
    """How many cores a kernel was granted, ran on and waited for, over a short time."""

    granted: float
    ran: float
    waited: float

    @property
    def wanted(self) -> float:
        return min(self.granted, self.ran + self.waited)

    @property
    def missed(self) -> float:
        """The fraction of the CPU time that the kernel wanted and did not get. A very short wait counts as none."""
        short = self.wanted - self.ran
        return short / self.wanted if short > 0.05 else 0


def starved(now: Demand, before: Demand) -> bool:
    """Whether a kernel waits too much for a CPU. A small shortfall must last, as Ray's daemons cause brief ones."""
    return now.missed > 0.25 or min(now.missed, before.missed) > 0.07


def threads_to_stop(starving: Sequence[Demand], batch_cpus: float) -> int:
    """Estimate how many of batch work's threads must be paused for the starving kernels to get their CPUs.

    Runnable threads share the cores alike, so the load must shrink by the fraction that the kernels miss. The
    estimate errs low, since the caller looks again a moment later.
    """
    load = batch_cpus + sum(demand.wanted for demand in starving)
    return max(1, int(load * max(demand.missed for demand in starving) + 0.25))


class Easing:
    """Decides when to continue paused workers because cores are idle, which shows that too many were paused.

    Under a CPU quota or affinity, an idle core may be of no use to the kernel. If the kernel starves right after
    workers were continued, none is continued for a while.
    """

    SHOWS_WITHIN, REST = 0.35, 30

    def __init__(self) -> None:
        self._eased_at = self._resting_until = float("-inf")

    def surplus(self, paused: int, idle_cores: float, now: float) -> int:
        """How many paused workers may be continued, given that no kernel waits for a CPU."""
        count = 0 if now < self._resting_until else max(0, min(paused - 1, int(idle_cores + 0.5)))
        self._eased_at = now if count else self._eased_at
        return count

    def starved(self, now: float) -> None:
        if now < self._eased_at + self.SHOWS_WITHIN:
            self._resting_until = now + self.REST


class Rotation:
    """Orders the workers to be paused, so that no worker is paused again before the others have been."""

    def __init__(self) -> None:
        self._last: dict[int, int] = {}
        self._pauses = 0

    def order(self, workers: Sequence[Worker]) -> list[Worker]:
        self._last = {worker.pid: self._last.get(worker.pid, 0) for worker in workers}
        return sorted(workers, key=lambda worker: (self._last[worker.pid], worker.age))

    def paused(self, worker: Worker) -> None:
        self._pauses += 1
        self._last[worker.pid] = self._pauses
