"""The controller's work that no kernel asks for, and what the operator asks."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque

from msgspec.structs import replace

from ...errors import InvalidRequest, RayKernelsError, StateLoss
from ...model import State
from ...net.rpc import handler, spawn
from ...policy import capacity, reasons
from ...policy.registry import Record
from ...units import format_duration
from ...wire import service as ops
from ...wire.service import End
from .. import actors, environments, service
from ..kernel import reservation
from .kernels import Kernels
from .moves import Moves
from .requests import POLL

log = logging.getLogger(__name__)


class Housekeeper:
    def __init__(self, kernels: Kernels, moves: Moves) -> None:
        self._kernels, self._moves = kernels, moves
        self._used_at = time.time()
        self._evacuating: dict[str, float] = {}
        self._closed = False
        self._actors_seen: deque[frozenset[str]] = deque(maxlen=3)

    async def run(self) -> None:
        for turn in range(2**62):
            await asyncio.sleep(1)
            try:
                await self._kernels.placer.survey()
                self.tend_pool()
                for record in (living := self._kernels.living()):
                    self._tend(record, time.time())
                self._kernels.metrics.survey(living, self._kernels.placer.capacity)
                if turn % 3600 == 0:
                    await asyncio.to_thread(self._kernels.store.sweep)
                if turn % 4 == 0:
                    await asyncio.to_thread(self._sweep_after_actors, always=turn % 60 == 0)
            except Exception:
                log.exception("Housekeeping failed, and will be tried again")

    def _sweep_after_actors(self, *, always: bool) -> None:
        """Listing groups is costly, so it is done the first two times after actors have come or gone."""
        self._actors_seen.append(frozenset(actors.names()))
        if always or len(set(self._actors_seen)) > 1:
            reservation.sweep()
            self._kernels.store.drop_uploads(actors.names)

    def tend_pool(self) -> None:
        kernels, placer = self._kernels, self._kernels.placer
        nodes, now = placer.capacity.nodes.values(), time.time()
        warm = capacity.warm_nodes(nodes, kernels.config.pool.nodes, autoscaling=placer.autoscaling, now=now)
        records = kernels.registry.records
        in_use = {
            node.id: {
                kernels.pool.key(environments.environment_of(records[k].request)) for k in node.held if k in records
            }
            for node in nodes
            if node.held
        }
        if not self._closed:
            kernels.pool.tend(warm, in_use)

    def _tend(self, record: Record, now: float) -> None:
        kernels = self._kernels
        config, heard = kernels.config, kernels.activity[record.id].heard
        if record.state != State.hibernated or (record.owner and now < heard + 2 * POLL):
            self._used_at = now
        if record.actor:
            node = kernels.placer.capacity.nodes.get(record.info.node_id or "")
            if (
                node
                and node.draining
                and record.request.isolation != "node"
                and now > self._evacuating.get(record.id, 0)
            ):
                self._evacuating[record.id] = float("inf")
                spawn(self._evacuate(record))
        elif record.owner and now > heard + record.request.grace + 1:
            kernels.mark_dead(record, reasons.silent_owner(record.request.grace))
        elif record.state == State.hibernated and now > record.since + config.hibernation.keep:
            kernels.mark_dead(record, f"it was hibernated for {format_duration(config.hibernation.keep)}, and expired")
        elif config.max_lifetime and now > record.info.created + config.max_lifetime:
            kernels.mark_dead(record, reasons.too_old(config.max_lifetime))

    async def _evacuate(self, record: Record) -> None:
        """Its node is being drained. Hibernating needs no room elsewhere, and the next cell wakes it there."""
        try:
            await self._moves.hibernate(record, force=self._kernels.config.hibernation.force, if_idle=True)
            self._kernels.changed(record, "Left its node, which is being drained.")
            del self._evacuating[record.id]
        except RayKernelsError as error:
            self._evacuating[record.id] = time.time() + (60 if isinstance(error, StateLoss) else 1)

    @handler
    async def configure(self, op: ops.Configure) -> None:
        settings = service.settings()
        assert settings
        service.set_settings(replace(settings, config=op.config))
        self._kernels.config = op.config
        await asyncio.gather(self._kernels.pool.reconfigure(), *map(self._kernels.update_actor, self._kernels.living()))

    @handler
    async def warm(self, op: ops.Warm) -> None:
        await self._kernels.placer.survey()
        self.tend_pool()
        await self._kernels.pool.filled()

    @handler
    async def unused(self, op: ops.Unused) -> float:
        awake = any(record.state != State.hibernated for record in self._kernels.living())
        self._used_at = time.time() if awake else max(self._used_at, self._kernels.admitted_at)
        return time.time() - self._used_at

    @handler
    async def shut_down(self, op: ops.ShutDown) -> None:
        kernels = self._kernels
        awake = [record for record in kernels.living() if record.state != State.hibernated]
        busy = [info for info in await asyncio.gather(*map(kernels.describe, awake)) if info.state == State.busy]
        if busy and not op.force:
            names = ", ".join(f"{info.namespace}/{info.name}" for info in busy)
            raise InvalidRequest(f"These kernels are busy: {names}. Wait for them, or use --force.")
        self._closed = True
        await asyncio.gather(*(kernels.end(record, End("the service was taken down")) for record in awake))
