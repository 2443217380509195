"""The controller's periodic work, which no kernel asks for, and its answers to the operator."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections import deque

from ...errors import InvalidRequest, RayKernelsError, StateLoss
from ...model import State
from ...net.rpc import handler
from ...policy import capacity, reasons
from ...policy.lifecycle import ControllerPhase as Phase
from ...units import format_duration
from ...wire import service as ops
from ...wire.service import End
from ..handles import HELD_BY
from .entry import Entry
from .environments import environment_of
from .kernels import Kernels
from .moves import Moves
from .requests import POLL

log = logging.getLogger(__name__)


class Housekeeper:
    def __init__(self, kernels: Kernels, moves: Moves) -> None:
        self._kernels, self._moves = kernels, moves
        self._used_at = time.time()
        self._evacuate_at: dict[str, float] = {}
        self._closed = False
        self._actors_seen: deque[frozenset[str]] = deque(maxlen=3)

    async def run(self) -> None:
        kernels = self._kernels
        for turn in itertools.count():
            await asyncio.sleep(1)
            try:
                await kernels.placer.survey()
                self.tend_pool()
                for entry in kernels.living():
                    self._tend(entry, time.time())
                kernels.metrics.survey(list(kernels.registry.living.values()), kernels.placer.capacity)
                if turn % 3600 == 0:
                    await asyncio.to_thread(kernels.store.sweep)
                if turn % 4 == 0:
                    await asyncio.to_thread(self._sweep_after_actors, always=turn % 60 == 0)
                if turn % 30 == 0:
                    await self._sweep_snapshots()
            except Exception:
                log.exception("Housekeeping failed, and will be tried again")

    def _sweep_after_actors(self, *, always: bool) -> None:
        """Remove what dead actors have left. Ray frees an actor's groups, but not one that it asked for as it died.

        Listing groups is costly, so it is done the first two times after actors have come or gone. This blocks.
        """
        backend = self._kernels.backend
        self._actors_seen.append(frozenset(backend.actor_names()))
        if always or len(set(self._actors_seen)) > 1:
            held = [name for name in backend.group_names() if name.startswith(HELD_BY)]
            living = set(backend.actor_names())  # only now, so that it has the maker of each of those groups
            for name in held:
                if name.removeprefix(HELD_BY).rpartition("-")[0] not in living:
                    log.info("The placement group %s is removed, since its actor has died.", name)
                    backend.remove_group(name)
            self._kernels.store.drop_uploads(backend.actor_names)

    async def _sweep_snapshots(self) -> None:
        """Delete the parts of a snapshot that were still on their way when their kernel died."""
        kernels = self._kernels
        for file in await asyncio.to_thread(sorted, kernels.store.folder.glob("snapshots/*")):
            if (entry := kernels.entries.get(file.stem)) and entry.phase == Phase.DEAD:
                kernels.records.drop_snapshot(entry.id)

    def tend_pool(self) -> None:
        kernels, placer = self._kernels, self._kernels.placer
        nodes = placer.capacity.nodes.values()
        warm = capacity.warm_nodes(nodes, kernels.config.pool.nodes, autoscaling=placer.autoscaling, now=time.time())
        records = kernels.registry.records
        in_use = {
            node.id: {kernels.pool.key(environment_of(records[key].request)) for key in node.held if key in records}
            for node in nodes
            if node.held
        }
        if not self._closed:
            kernels.pool.tend(warm, in_use)

    def _tend(self, entry: Entry, now: float) -> None:
        kernels, record, config = self._kernels, entry.record, self._kernels.config
        if entry.phase != Phase.HIBERNATED or (record.owner and now < entry.owner_heard_at + 2 * POLL):
            self._used_at = now
        if entry.actor:
            node = kernels.placer.capacity.nodes.get(record.info.node_id or "")
            must_leave = node and node.draining and record.request.isolation != "node"
            if must_leave and now > self._evacuate_at.get(entry.id, 0):
                self._evacuate_at[entry.id] = float("inf")
                kernels.tasks.spawn(self._evacuate(entry))
        elif record.owner and now > entry.owner_heard_at + record.request.grace + 1:
            kernels.mark_dead(entry, reasons.silent_owner(record.request.grace))
        elif entry.phase == Phase.HIBERNATED and now > record.since + config.hibernation.keep:
            kernels.mark_dead(entry, f"it was hibernated for {format_duration(config.hibernation.keep)}, and expired")
        elif config.max_lifetime and now > record.info.created + config.max_lifetime:
            kernels.mark_dead(entry, reasons.too_old(config.max_lifetime))

    async def _evacuate(self, entry: Entry) -> None:
        """Hibernate a kernel whose node is being drained. That needs no room elsewhere until its next cell."""
        try:
            await self._moves.hibernate(entry, force=self._kernels.config.hibernation.force, if_idle=True)
            self._kernels.changed(entry, "Left its node, which is being drained.")
            del self._evacuate_at[entry.id]
        except RayKernelsError as error:
            log.info("The kernel %s cannot leave its drained node yet: %s", entry.id, error)
            self._evacuate_at[entry.id] = time.time() + (60 if isinstance(error, StateLoss) else 1)

    @handler
    async def configure(self, op: ops.Configure) -> None:
        log.info("The config is replaced, as the operator asked.")
        self._kernels.backend.save_config(op.config)
        self._kernels.config = op.config
        await asyncio.gather(self._kernels.pool.reconfigure(), *map(self._kernels.update_actor, self._kernels.living()))

    @handler
    async def warm(self, op: ops.Warm) -> None:
        await self._kernels.placer.survey()
        self.tend_pool()
        await self._kernels.pool.filled()

    @handler
    async def unused(self, op: ops.Unused) -> float:
        awake = any(entry.phase != Phase.HIBERNATED for entry in self._kernels.living())
        self._used_at = time.time() if awake else max(self._used_at, self._kernels.admitted_at)
        return time.time() - self._used_at

    @handler
    async def shut_down(self, op: ops.ShutDown) -> None:
        kernels = self._kernels
        awake = [entry for entry in kernels.living() if entry.phase != Phase.HIBERNATED]
        busy = [info for info in await asyncio.gather(*map(kernels.describe, awake)) if info.state == State.busy]
        if busy and not op.force:
            names = ", ".join(f"{info.namespace}/{info.name}" for info in busy)
            raise InvalidRequest(f"These kernels are busy: {names}. Wait for them, or use --force.")
        self._closed = True
        await asyncio.gather(*(kernels.end(entry, End("the service was taken down")) for entry in awake))
