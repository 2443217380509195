"""What the batch work on each node would yield, as the controller last heard it from that node's preemptor."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Iterable

from ray.exceptions import RayError

from ...model import Resources
from ...net.rpc import spawn
from ...policy import capacity
from ...policy.capacity import Node
from ..preemption.preemptor import Offer
from .pool import Pool

RENEW_AFTER, GOOD_FOR = 1.5, 2.5
"""Asking takes longer than the rest of a start, so the nodes that would be asked are asked ahead."""


class Offers:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._heard: dict[str, tuple[Offer, float]] = {}
        self._renewing: dict[str, asyncio.Task[Offer]] = {}

    def _last(self, node: Node) -> tuple[Offer, float]:
        offer, at = self._heard.get(node.id, (Offer(), float("-inf")))
        return offer, time.monotonic() - at

    def lends(self, node: Node, want: Resources) -> bool:
        """Whether it is already known that borrowing makes room. An eviction is never decided on old news."""
        offer, age = self._last(node)
        return age < GOOD_FOR and offer.cpus > 0 and capacity.can_make_room(node, want, offer.cpus, {})

    async def renew(self, node: Node) -> Offer:
        offer, asked = Offer(), time.monotonic()
        for anew in (False, True):
            with contextlib.suppress(RayError, asyncio.TimeoutError):
                offer = await asyncio.wait_for((await self._pool.preemptor(node.id, anew=anew)).offer.remote(), 10)
                break
        self._heard[node.id] = offer, asked
        return offer

    def tend(self, nodes: Iterable[Node]) -> None:
        full = {node.id: node for node in nodes if self._pool.is_warm(node.id) and capacity.filled_by_batch(node)}
        self._heard = {key: heard for key, heard in self._heard.items() if key in full}
        self._renewing = {key: task for key, task in self._renewing.items() if not task.done()}
        for node in full.values():
            if node.id not in self._renewing and self._last(node)[1] > RENEW_AFTER:
                self._renewing[node.id] = spawn(self.renew(node))
