"""The controller's periodic work, which no kernel asks for."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import shutil
import time
from collections import deque

from ... import logs
from ...errors import RayKernelsError
from ...net.rpc import handler
from ...policy import capacity, reasons
from ...policy.lifecycle import ControllerPhase as Phase
from ...units import format_duration
from ...wire import service as ops
from ...wire.slots import actor_of
from ..handles import HELD_BY
from .drains import Drains
from .entry import Entry
from .environments import environment_of
from .kernels import Kernels
from .requests import poll_of
from .runs import Runs

log = logging.getLogger(__name__)


class Housekeeper:
    def __init__(self, kernels: Kernels, drains: Drains, runs: Runs) -> None:
        self._kernels, self._drains, self._runs = kernels, drains, runs
        self._used_at = time.time()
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
                self._drains.tend()
                self._runs.tend(time.time())
                if turn % 3 == 0:
                    kernels.metrics.survey(list(kernels.registry.living.values()), kernels.placer.capacity)
                if turn % 3600 == 0:
                    await asyncio.to_thread(self._expire)
                if turn % 4 == 0:
                    await asyncio.to_thread(self._sweep_after_actors, always=turn % 60 == 0)
                if turn % 30 == 0:
                    await self._sweep_snapshots()
            except Exception:
                log.exception("Housekeeping failed, and will be tried again")

    async def keep_counting(self) -> None:
        """Write the usage every few seconds, and ask the kernels for theirs every minute."""
        kernels = self._kernels
        for turn in itertools.count(1):
            await asyncio.sleep(10)
            await (kernels.count_usage() if turn % 6 == 0 else kernels.accounts.flush())
            kernels.audit.count_omitted()
            free = 0
            with logs.ignoring("measure the disk of state_dir", OSError):
                free = shutil.disk_usage(kernels.store.folder).free
            kernels.metrics.note_state_dir(free, is_failing=bool(kernels.write_problems()))

    def _expire(self) -> None:
        kernels = self._kernels
        kernels.store.sweep()
        kernels.audit.expire(kernels.config.audit.keep)
        with logs.ignoring("delete old usage", RayKernelsError):
            kernels.accounts.table.expire(kernels.config.usage.keep)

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
                if actor_of(name.removeprefix(HELD_BY).rpartition("-")[0]) not in living:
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
        if kernels.closed_until != math.inf:
            kernels.pool.tend(warm, in_use)

    def _tend(self, entry: Entry, now: float) -> None:
        kernels, record, config = self._kernels, entry.record, self._kernels.config
        if entry.phase != Phase.HIBERNATED or (record.owner and now < entry.owner_heard_at + 2 * poll_of(entry)):
            self._used_at = now
        if self._is_abandoned(entry):
            kernels.tasks.spawn(
                kernels.end(entry, ops.End("the kernel whose Ray worker it was has ended", closes=True))
            )
        if entry.actor:
            return
        if record.owner and now > entry.owner_heard_at + record.request.grace + 1:
            kernels.mark_dead(entry, reasons.silent_owner(record.request.grace))
        elif entry.phase == Phase.HIBERNATED and now > record.since + config.hibernation.keep:
            kernels.mark_dead(entry, f"it was hibernated for {format_duration(config.hibernation.keep)}, and expired")
        elif config.max_lifetime and now > record.info.created + config.max_lifetime:
            kernels.mark_dead(entry, reasons.too_old(config.max_lifetime))

    def _is_abandoned(self, entry: Entry) -> bool:
        """Whether this is a Ray worker whose kernel has lost the actor that would have stopped it."""
        record = entry.record
        if not record.request.worker_of or record.is_closed:
            return False
        head = self._kernels.entries.get(record.request.worker_of)
        return not head or not head.actor or head.phase == Phase.DEAD or head.record.info.created > record.info.created

    @handler
    async def warm(self, op: ops.Warm) -> None:
        self._kernels.closed_until = 0  # `up` asks for this, and a `down` may have been cut short
        await self._kernels.placer.survey()
        self.tend_pool()
        await self._kernels.pool.filled()

    @handler
    async def unused(self, op: ops.Unused) -> float:
        awake = any(entry.phase != Phase.HIBERNATED for entry in self._kernels.living())
        self._used_at = time.time() if awake else max(self._used_at, self._kernels.admitted_at)
        return time.time() - self._used_at
