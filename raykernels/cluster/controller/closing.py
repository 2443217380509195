"""What ends many kernels at once: taking the service down, and removing a user."""

from __future__ import annotations

import asyncio
import logging
import math
import time

from msgspec.structs import replace

from ...errors import InvalidRequest, RayKernelsError
from ...model import ISOLATED, KernelInfo, State, check_name
from ...net.rpc import ActorDied, handler
from ...net.tasks import limited
from ...policy.capacity import Node
from ...policy.lifecycle import ControllerPhase as Phase
from ...wire.operating import Deleted, DeleteNamespace, DeleteScratch, Departure, HibernateAll, StartedWith
from ...wire.service import End, Principal, ShutDown
from .entry import Entry
from .kernels import Kernels
from .moves import Moves

log = logging.getLogger(__name__)

STOP_WITHIN = 60
"""For how many seconds no kernel starts or wakes after all have hibernated. By then the service should have stopped."""
SAVES_AT_ONCE = 16
DELETE_WITHIN = 600
_TAKEN_DOWN = "the service was taken down"


class Closing:
    def __init__(self, kernels: Kernels, moves: Moves) -> None:
        self._kernels, self._moves = kernels, moves

    def _awake(self) -> list[Entry]:
        return [entry for entry in self._kernels.living() if entry.phase != Phase.HIBERNATED]

    async def _refuse_busy(self) -> None:
        infos = await asyncio.gather(*map(self._kernels.describe, self._awake()))
        if busy := [f"{info.namespace}/{info.name}" for info in infos if info.state == State.busy]:
            raise InvalidRequest(f"These kernels are busy: {', '.join(busy)}. Wait for them, or use --force.")

    @handler
    async def hibernate_all(self, op: HibernateAll) -> list[Departure]:
        kernels, turns = self._kernels, asyncio.Semaphore(SAVES_AT_ONCE)

        async def hibernate(entry: Entry) -> Departure:
            async with turns:
                return await self._hibernate(entry, op)

        if not op.interrupt:
            await self._refuse_busy()
        kernels.closed_until = math.inf
        try:
            departures = await asyncio.gather(*map(hibernate, self._awake()))
        finally:
            kernels.closed_until = 0
        if not any(departure.outcome == "failed" for departure in departures):
            kernels.closed_until = time.time() + STOP_WITHIN
        kernels.audit.record("service.hibernated", Principal(login=op.by), kernels=len(departures))
        await kernels.accounts.flush()
        return departures

    async def _hibernate(self, entry: Entry, op: HibernateAll) -> Departure:
        kernels = self._kernels
        departure = Departure(entry.id, entry.record.info.namespace, entry.record.info.name)
        try:
            if entry.phase == Phase.PENDING and not op.if_idle:
                await kernels.end(entry, End(_TAKEN_DOWN))
                return replace(departure, outcome="ended", detail="it had yet to start.")
            if op.interrupt:
                await self._moves.hurry(entry, _TAKEN_DOWN)
            force = kernels.config.hibernation.force or not op.if_idle
            cause = "The cluster was suspended." if op.if_idle else "The service was taken down."
            report = await self._moves.hibernate(entry, force=force, if_idle=op.if_idle, cause=cause)
        except RayKernelsError as error:
            if entry.phase == Phase.DEAD:
                return replace(departure, outcome="ended", detail=f"{entry.record.info.reason}.")
            return replace(departure, outcome="failed", detail=str(error))
        return replace(departure, outcome="hibernated", skipped=report.skipped, doubts=report.doubts)

    @handler
    async def shut_down(self, op: ShutDown) -> None:
        kernels = self._kernels
        if not op.force:
            await self._refuse_busy()
        kernels.closed_until = math.inf
        # One that is waking gives that up, and keeps its snapshot.
        ending = [entry for entry in self._awake() if entry.phase != Phase.WAKING]
        kernels.audit.record("service.stopped", Principal(login=op.by), kernels_ended=len(ending))
        await asyncio.gather(*(kernels.end(entry, End(_TAKEN_DOWN)) for entry in ending))
        await kernels.accounts.flush()

    @handler
    async def started_with(self, op: StartedWith) -> list[KernelInfo]:
        grants = [(entry, entry.record.request.grant) for entry in self._kernels.living()]
        return [entry.record.info for entry, grant in grants if grant and grant.credential in op.credentials]

    @handler
    async def delete_namespace(self, op: DeleteNamespace, principal: Principal) -> Deleted:
        kernels, namespace = self._kernels, check_name(op.namespace, "The namespace")
        entries = [entry for entry in kernels.entries.values() if entry.record.info.namespace == namespace]
        checkpoints = kernels.checkpoints.count_of(namespace)
        await asyncio.gather(*(kernels.end(entry, End("its user was removed", closes=True)) for entry in entries))
        await kernels.checkpoints.delete_all_of(namespace)
        for entry in entries:
            kernels.forget(entry)
        await kernels.records.flush()
        await kernels.placer.survey()
        nodes = [node for node in kernels.placer.capacity.nodes.values() if ISOLATED not in node.resources]
        problems = list(filter(None, await asyncio.gather(*(self._delete_scratch(node, namespace) for node in nodes))))
        kernels.audit.record("namespace.deleted", principal, namespace, kernels=len(entries), checkpoints=checkpoints)
        return Deleted(len(entries), checkpoints, len(nodes) - len(problems), problems)

    async def _delete_scratch(self, node: Node, namespace: str) -> str | None:
        """Return why the namespace's scratch could not be deleted on this node, if it could not."""
        stays = f"Its scratch on {node.host} ({node.id[:8]}) stays"
        if node.draining:
            return f"{stays}: that node is being drained, and Ray starts nothing there."
        op = DeleteScratch(namespace, self._kernels.config.scratch_dir)
        try:
            await limited(DELETE_WITHIN, self._kernels.pool.ask_template(node.id, op))
        except (ActorDied, RayKernelsError, asyncio.TimeoutError) as error:
            return f"{stays}: {str(error).strip().rpartition(chr(10))[2] or 'the node did not answer.'}"
        return None
