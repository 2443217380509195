"""The controller's answers to kernel actors."""

from __future__ import annotations

import time

from ...model import Report
from ...net.rpc import handler
from ...policy import capacity
from ...policy.capacity import shortfall
from ...policy.lifecycle import ControllerPhase as Phase
from ...policy.queue import Ticket
from ...units import format_size
from ...wire import service as ops
from ...wire.checkpoints import Entry, Missing, OfferCheckpoint, StoredCheckpoints
from ...wire.service import End, Room
from .environments import environment_of
from .kernels import Kernels
from .moves import Moves
from .requests import resized


class Reports:
    def __init__(self, kernels: Kernels, moves: Moves) -> None:
        self._kernels, self._moves = kernels, moves
        self._relieved: dict[str, float] = {}

    @handler
    async def changed(self, op: ops.Changed) -> None:
        entry = self._kernels.entries.get(op.status.info.id)
        if entry and entry.record.actor == op.actor:  # an actor that the kernel has left is not heeded
            self._kernels.observe(entry, op.status, *op.story)

    @handler
    async def resume(self, op: ops.Resume) -> Room:
        entry, placer = self._kernels.entries[op.id], self._kernels.placer
        record = entry.record
        actor, node = entry.actor, placer.capacity.nodes.get(record.info.node_id or "")
        if node is None or entry.phase == Phase.DEAD:
            return Room(False, reason="The kernel is leaving its node.")
        if node.draining:
            return Room(False, reason="This kernel's node is being drained, and the kernel is about to leave it.")
        if not shortfall(record.request.resources, node.held.get(record.id, {})):
            await self._kernels.refresh(entry)  # we count more for it than it has
        want = shortfall(record.request.resources, node.held.get(record.id, {}))
        choice = await placer.room([node], record.id, want, [node.id] if op.refused else [], sparing=record.id)
        if entry.actor is not actor or entry.phase == Phase.DEAD:
            return Room(False, reason="The kernel is leaving its node.")
        if choice is None:
            node.promised[record.id] = (time.time() + 1, want)
            here = {"ray.io/node-id": node.id}
            ticket = Ticket(record.id, record.info.namespace, want, here, time.time(), bool(record.request.grant))
            return Room(False, reason=placer.shortage(ticket, pinned=True))
        node.promised.pop(record.id, None)
        placer.account(node.id, record.id, record.request.resources)
        return Room(True, choice.from_batch)

    @handler
    async def check_resize(self, op: ops.CheckResize) -> None:
        record = self._kernels.entries[op.id].record
        old = record.request
        request = resized(old, op.resources, op.label_selector, old.grant, self._kernels.config_for(record))
        await self._kernels.placer.check_feasible(request)

    @handler
    async def template(self, op: ops.TemplateFor) -> str:
        environment = environment_of(self._kernels.entries[op.id].record.request)
        return await self._kernels.pool.template(op.node_id, environment, check=True)

    @handler
    async def hibernate(self, op: ops.HibernateIdle) -> Report:
        force = self._kernels.config.hibernation.force
        return await self._moves.hibernate(self._kernels.entries[op.id], force=force, if_idle=True)

    @handler
    async def offer_checkpoint(self, op: OfferCheckpoint) -> Missing:
        return await self._kernels.checkpoints.offer(op)

    @handler
    async def stored_checkpoints(self, op: StoredCheckpoints) -> list[Entry]:
        return await self._kernels.checkpoints.stored(op.kernel, op.name)

    @handler
    async def pressure(self, op: ops.Pressure) -> None:
        # One kernel goes at a time, and only on figures that were read after the last one had gone.
        if time.monotonic() < self._relieved.get(op.node_id, 0):
            return
        self._relieved[op.node_id] = float("inf")
        try:
            kernels = await self._kernels.on_node(self._kernels.placer.capacity.nodes[op.node_id])
            if victim := capacity.furthest_over(kernels, op.total):
                reason = (
                    f"its node ran short of memory ({format_size(op.used)} of {format_size(op.total)} in use), and it "
                    f"used {format_size(victim.usage.memory)} with none reserved. Reserve some with memory= or --memory"
                )
                await self._kernels.end(self._kernels.entries[victim.id], End(reason, expected=False))
        finally:
            self._relieved[op.node_id] = time.monotonic() + 0.2
