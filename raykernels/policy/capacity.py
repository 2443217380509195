"""The nodes, what kernels hold on each, and where the next one should go."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..model import ISOLATED, KernelInfo, Resources, State
from .admission import EPSILON, covers, matches

RAY_LAG = 1.0
"""For this many seconds after a kernel frees resources, Ray may still count them as used."""
PARK_EARLY_AFTER = 0.5
"""A kernel that has been idle this long gives up its CPUs to one that needs them."""


@dataclass(eq=False)
class Node:
    id: str
    resources: Resources
    labels: dict[str, str] = field(default_factory=dict)
    host: str = ""
    head: bool = False
    draining: bool = False
    ends: float | None = None
    """When a node that is being drained is to go, if Ray has been told."""
    aliases: tuple[str, ...] = ()
    """Its address, and the name that Ray knows it by."""
    free: Resources = field(default_factory=dict)
    """What was free by Ray's last count."""
    held: dict[str, Resources] = field(default_factory=dict)
    """What each kernel has here, whether reserved or borrowed."""
    unheld: Resources = field(default_factory=dict)
    borrowed: dict[str, float] = field(default_factory=dict)
    promised: dict[str, tuple[float, Resources]] = field(default_factory=dict)
    """The resources that each parked kernel here waits to take back, and when that promise expires."""
    changed_at: float = float("-inf")

    def __post_init__(self) -> None:
        if ISOLATED in self.resources:  # however many it offers, it serves one kernel
            self.resources = {**self.resources, ISOLATED: min(1, self.resources[ISOLATED])}
        self.unheld = dict(self.resources)

    def suits(self, want: Resources, selector: Mapping[str, str]) -> bool:
        if ISOLATED in want:  # never the head, which must stay, nor a node where batch is at work
            if self.head or any(self.free.get(name, 0) < self.resources.get(name, 0) for name in ("CPU", "GPU")):
                return False
        elif ISOLATED in self.resources:
            return False
        return not self.draining and covers(self.resources, want) and matches(selector, self.labels)

    def left_for(self, kernel: str, now: float) -> Resources:
        """Return what `kernel` may take: what no kernel holds, less what is promised to those ahead of it."""
        left = self.unheld
        for other, (until, promised) in self.promised.items():
            if other == kernel:
                break
            if now < until:
                left = subtract(left, promised)
        return left


def subtract(have: Mapping[str, float], take: Mapping[str, float]) -> Resources:
    return {name: have.get(name, 0) - take.get(name, 0) for name in {**have, **take}}


def shortfall(want: Mapping[str, float], have: Mapping[str, float]) -> Resources:
    return {name: lack for name, amount in want.items() if (lack := round(amount - have.get(name, 0), 4)) > 0}


class Capacity:
    """The controller's account of what kernels hold on each node.

    A node is never overfilled, since callers `account` only for resources that `Node.left_for` covers.
    """

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}

    def observe(self, seen: Iterable[Node]) -> None:
        nodes = {}
        for node in seen:
            known = nodes[node.id] = self.nodes.get(node.id, node)
            known.free, known.draining, known.ends = node.free, node.draining, node.ends
        self.nodes = nodes

    def account(self, node_id: str | None, kernel: str, resources: Resources | None, now: float) -> None:
        """Set what `kernel` holds on the node; None when it has left."""
        if (node := self.nodes.get(node_id or "")) is None:
            return
        before = node.held.pop(kernel, {})
        if resources is None:
            node.borrowed.pop(kernel, None)
            node.promised.pop(kernel, None)
        else:
            node.held[kernel] = resources
        if before != (resources or {}) or resources is None:
            change = subtract(resources or {}, before)
            node.unheld = subtract(node.unheld, change) if node.held else dict(node.resources)
            node.changed_at = now


def best_free(nodes: Iterable[Node], kernel: str, want: Resources, warm: Mapping[str, int], now: float) -> Node | None:
    """The best node where Ray should grant `want` without anyone making room. `warm` counts each node's spares."""

    def rank(node: Node) -> tuple[bool, bool, bool, float]:
        # Packing lets other nodes go away, and keeps nodes with GPUs for those who need them.
        wasted = "GPU" in node.resources and "GPU" not in want
        return not covers(node.free, want), wasted, not warm.get(node.id), node.unheld.get("CPU", 0)

    return min(
        (
            node
            for node in nodes
            if covers(node.left_for(kernel, now), want) and (covers(node.free, want) or now < node.changed_at + RAY_LAG)
        ),
        key=rank,
        default=None,
    )


def to_park(node: Node, cpus: float, kernels: Sequence[KernelInfo], now: float) -> list[KernelInfo]:
    """Choose the kernels to park for `cpus`, longest idle first. Choose none if all of them would not be enough."""
    idle = [
        kernel
        for kernel in kernels
        if kernel.state == State.idle
        and kernel.idle_since is not None
        and now - kernel.idle_since >= PARK_EARLY_AFTER
        and node.held.get(kernel.id, {}).get("CPU")
    ]
    chosen = []
    for kernel in sorted(idle, key=lambda kernel: kernel.idle_since or 0):
        if cpus <= EPSILON:
            break
        chosen.append(kernel)
        cpus -= node.held[kernel.id]["CPU"]
    return chosen if cpus <= EPSILON else []


def filled_by_batch(node: Node) -> bool:
    """Whether batch work has taken the node's spare CPUs, so that a kernel borrows one now or would have to."""
    return node.free.get("CPU", 0) < 1 <= node.unheld.get("CPU", 0) or any(node.borrowed.values())


def can_make_room(node: Node, want: Resources, borrowable: float, evictable: Mapping[str, float]) -> bool:
    """Whether what batch work would yield makes up for what is not free."""
    yielded = {**evictable, "CPU": borrowable - sum(node.borrowed.values())}
    return covers(yielded, shortfall(want, node.free))


def furthest_over(kernels: Sequence[KernelInfo], node_memory: float) -> KernelInfo | None:
    """Choose the kernel to end when a node is short of memory: the one furthest over its request, if any is."""

    def excess(kernel: KernelInfo) -> float:
        return kernel.usage.memory - kernel.resources.get("memory", 0)

    worst = max(kernels, key=excess, default=None)
    return worst if worst and excess(worst) > min(node_memory / 100, 256 * 2**20) else None


def warm_nodes(nodes: Iterable[Node], count: int, *, autoscaling: bool, now: float) -> set[str]:
    """Choose the nodes that keep spares. A node that the autoscaler could remove keeps none, as actors prevent that."""
    usable = [n for n in nodes if not n.draining and ISOLATED not in n.resources]
    warm = {node.id for node in usable if node.held or now < node.changed_at + 5}
    able = [node for node in usable if node.resources.get("CPU") and (node.head or not autoscaling)]
    able.sort(key=lambda node: (-node.changed_at, node.id))
    return warm | {node.id for node in able[:count]}
