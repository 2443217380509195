"""What the batch work on each node would yield, as the controller last heard it from that node's preemptor."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from ... import logs
from ...errors import RayKernelsError
from ...model import Resources
from ...net.rpc import ActorDied
from ...net.tasks import TaskGroup, limited
from ...policy import capacity
from ...policy.capacity import Node
from ...policy.holders import Holder
from ..preemption_ops import MeasurePreemptible, Preemptible
from .pool import Pool

RENEW_AFTER, GOOD_FOR = 1.5, 2.5
"""Asking takes longer than the rest of a start, so the nodes that would be asked are asked ahead."""


class PreemptibleCapacity:
    def __init__(self, pool: Pool, tasks: TaskGroup) -> None:
        self._pool, self._tasks = pool, tasks
        self._heard: dict[str, tuple[Preemptible, float]] = {}
        self._renewing: dict[str, asyncio.Task[Preemptible]] = {}
        self.holders: WeakKeyDictionary[Node, list[Holder]] = WeakKeyDictionary()

    def _last(self, node: Node) -> tuple[Preemptible, float]:
        answer, at = self._heard.get(node.id, (Preemptible(), float("-inf")))
        return answer, time.monotonic() - at

    def lends(self, node: Node, want: Resources) -> bool:
        """Whether it is already known that borrowing makes room. An eviction is never decided on old news."""
        answer, age = self._last(node)
        return age < GOOD_FOR and answer.cpus > 0 and capacity.can_make_room(node, want, answer.cpus, {})

    async def renew(self, node: Node) -> Preemptible:
        answer, asked = Preemptible(), time.monotonic()
        for anew in (False, True):  # the preemptor that we know of may have died
            with logs.ignoring(f"ask the preemptor on {node.host}", ActorDied, RayKernelsError, asyncio.TimeoutError):
                preemptor = await self._pool.preemptor(node.id, anew=anew)
                answer = await limited(10, preemptor.call(MeasurePreemptible()))
                break
        self._heard[node.id] = answer, asked
        self.holders[node] = answer.holders
        return answer

    def tend(self, nodes: Iterable[Node]) -> None:
        full = {node.id: node for node in nodes if self._pool.is_warm(node.id) and capacity.filled_by_batch(node)}
        self._heard = {key: heard for key, heard in self._heard.items() if key in full}
        self._renewing = {key: task for key, task in self._renewing.items() if not task.done()}
        for node in full.values():
            if node.id not in self._renewing and self._last(node)[1] > RENEW_AFTER:
                self._renewing[node.id] = self._tasks.spawn(self.renew(node))
