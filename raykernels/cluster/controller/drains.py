"""Getting kernels off a node that is being drained.

Ray keeps which nodes drain and until when, whoever asked for it: `raykernels drain`, a cloud that takes a spot node
back, or a `ray start` that was told to terminate. So all of them are served alike, also by a new controller.

A kernel leaves by hibernating, which needs no room elsewhere. It is then woken at once if another node has room.
"""

from __future__ import annotations

import asyncio
import logging
import math
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...errors import ExecutionTimeout, InvalidRequest, RayKernelsError, StateLoss
from ...model import Report, State
from ...net.rpc import handler
from ...policy import capacity, reasons
from ...policy.capacity import Node
from ...policy.lifecycle import ControllerPhase as Phase
from ...units import format_names, parse_duration
from ...wire.operating import Departure, DrainNode, DrainProgress, DrainStatus
from ...wire.service import Draining, End, Principal
from .entry import Entry
from .kernels import Kernels
from .moves import Moves

log = logging.getLogger(__name__)

TO_SAVE = 60
"""How many seconds before a node's end its remaining kernels are saved. It is at most half of the notice given."""
RETRY_AFTER = 10
QUIET_FOR = 2
"""A kernel that could not be saved is tried again once it has run a cell, and has then been idle this long."""
WAKE_WITHIN = 30
KEEP_FOR = 3600
LONGEST = 365 * 86400


@dataclass
class _Drain:
    node: Node
    ends: float | None = None
    """When Ray expects the node to go."""
    due: float = math.inf
    """When its remaining kernels are interrupted and saved."""
    seen: float = 0
    departures: dict[str, Departure] = field(default_factory=dict)
    leaving: dict[Entry, asyncio.Task[None]] = field(default_factory=dict)

    @property
    def is_due(self) -> bool:
        return time.time() >= self.due

    def note(self, entry: Entry, **facts: object) -> None:
        info = entry.record.info
        self.departures[entry.id] = replace(Departure(entry.id, info.namespace, info.name), **facts)


class Drains:
    def __init__(self, kernels: Kernels, moves: Moves) -> None:
        self._kernels, self._moves = kernels, moves
        self._drains: dict[str, _Drain] = {}
        self._ordered: dict[str, float] = {}
        """For each node, the end that an operator last gave it. A survey may still show an earlier order's."""

    def tend(self) -> None:
        """Follow the last survey of the nodes."""
        now = time.time()
        for node in self._kernels.placer.capacity.nodes.values():
            if node.draining:
                self._follow(node, now)
        self._drains = {key: drain for key, drain in self._drains.items() if now < drain.seen + KEEP_FOR}
        for entry in self._kernels.living() if self._drains else ():
            drain = self._drains.get(entry.record.info.node_id or "")
            if not drain or not entry.actor or (entry in drain.leaving and not drain.leaving[entry].done()):
                continue
            if drain.ends or entry.record.request.isolation != "node":  # a single-use node always drains, with no end
                drain.note(entry, detail="It is being saved.")
                drain.leaving[entry] = self._kernels.tasks.spawn(self._evacuate(entry, drain))

    def _follow(self, node: Node, now: float) -> None:
        drain = self._drains.setdefault(node.id, _Drain(node))
        drain.seen = now
        if node.ends and node.ends < now + LONGEST and node.ends != drain.ends and now > self._ordered.get(node.id, 0):
            drain.ends = node.ends
            drain.due = node.ends - min(TO_SAVE, max(0, node.ends - now) / 2)
            log.info("The node %s is being drained, and its kernels have %.0f s.", node.id, drain.due - now)

    async def _evacuate(self, entry: Entry, drain: _Drain) -> None:
        kernels, actor = self._kernels, entry.actor
        obstacle, failures = "", 0
        while entry.actor is actor and entry.phase != Phase.DEAD:
            try:
                report = await self._hibernate(entry, drain, obstacle)
            except StateLoss as error:
                obstacle = f"saving it would lose {reasons.variables(error.skipped, most=5) or error}"
                await self._stay(entry, drain, obstacle, math.inf)
            except ExecutionTimeout:
                await kernels.end(entry, End(reasons.DRAINED, expected=False))
            except RayKernelsError as error:
                log.info("The kernel %s cannot leave its drained node yet: %s", entry.id, error)
                failures += 1
                if failures > 1 and entry.phase != Phase.DEAD:  # the first may be a start that has yet to end
                    obstacle = obstacle if obstacle and not drain.is_due else f"saving it failed. {error}".rstrip(".")
                    await self._stay(entry, drain, obstacle, RETRY_AFTER)
                await asyncio.sleep(1)
            else:
                return await self._settle(entry, drain, report)
        if entry.phase == Phase.DEAD:
            drain.note(entry, outcome="ended", detail=f"{entry.record.info.reason}.")
        else:
            await self._settle(entry, drain, Report())

    async def _hibernate(self, entry: Entry, drain: _Drain, obstacle: str) -> Report:
        """Hibernate the kernel when its cells have finished, or at the deadline. Its user is warned meanwhile."""
        kernels, host = self._kernels, drain.node.host
        warned_of = drain.due
        await kernels.tell(entry, Draining(self._warning(drain, obstacle), stays=bool(obstacle)))
        if is_forced := drain.is_due:
            await self._moves.hurry(entry, "its node was drained")
        leaving = kernels.tasks.spawn(
            self._moves.hibernate(
                entry,
                force=is_forced or kernels.config.hibernation.force,
                if_idle=bool(obstacle) and not is_forced,
                cause=f"Its node, {host}, was drained.",
            )
        )
        while not (await asyncio.wait([leaving], timeout=0.5))[0]:
            if drain.is_due and not is_forced:
                is_forced = True
                await self._moves.hurry(entry, "its node was drained")
            elif drain.due != warned_of:
                warned_of = drain.due
                await kernels.tell(entry, Draining(self._warning(drain, obstacle), stays=bool(obstacle)))
        return leaving.result()

    @staticmethod
    def _warning(drain: _Drain, obstacle: str) -> str:
        when = None if drain.due == math.inf else time.strftime("%H:%M:%S UTC on %d %B", time.gmtime(drain.due))
        return reasons.draining(drain.node.host, when, obstacle)

    async def _stay(self, entry: Entry, drain: _Drain, obstacle: str, longest: float) -> None:
        """Let the kernel run on, until another attempt at saving it is worth making."""
        kernels, due, began = self._kernels, drain.due, time.time()
        if drain.is_due:
            drain.note(entry, outcome="failed", detail=f"It still runs there, since {obstacle}.")
        else:
            drain.note(entry, detail=f"It runs on until the deadline, since {obstacle}.")
        was_due, actor = drain.is_due, entry.actor
        await kernels.tell(entry, Draining(self._warning(drain, obstacle), stays=True))
        while entry.actor is actor and entry.phase != Phase.DEAD and (drain.due, drain.is_due) == (due, was_due):
            await asyncio.sleep(1)
            idle_since = (await kernels.describe(entry)).idle_since or math.inf
            if time.time() > began + longest or began < idle_since < time.time() - QUIET_FOR:
                return

    async def _settle(self, entry: Entry, drain: _Drain, report: Report) -> None:
        """Wake a kernel that has left, if that takes nothing from anybody."""
        kernels, request = self._kernels, entry.record.request
        drain.note(entry, detail="It is saved, and is waking on another node.")
        nodes = [
            n for n in kernels.placer.capacity.nodes.values() if n.suits(request.resources, request.label_selector)
        ]
        if entry.phase != Phase.RUNNING and capacity.best_free(nodes, entry.id, request.resources, {}, time.time()):
            await asyncio.wait([self._moves.begin_waking(entry)], timeout=WAKE_WITHIN)
        losses = {"skipped": report.skipped, "doubts": report.doubts}
        if entry.phase == Phase.DEAD:
            drain.note(entry, outcome="ended", detail=f"{entry.record.info.reason}.")
        elif entry.actor:
            drain.note(entry, outcome="moved", detail=entry.record.info.host or "", **losses)
        else:
            drain.note(entry, outcome="hibernated", **losses)

    def _find(self, name: str) -> Node:
        nodes = list(self._kernels.placer.capacity.nodes.values())
        found = [node for node in nodes if name in (node.host, *node.aliases)]
        found = found or [node for node in nodes if len(name) >= 4 and node.id.startswith(name.lower())]
        if len(found) != 1:
            problem = f"{len(found)} nodes are called" if found else "No node is called"
            choices = format_names((f"{node.id[:8]} ({node.host})" for node in found or nodes), 20)
            raise InvalidRequest(f"{problem} {name[:80]!r}. Give the id of one of these: {choices}.")
        if found[0].head:
            raise InvalidRequest(
                f"{name!r} is Ray's head, and the cluster would end with it. To save every kernel before the head "
                "stops, run `raykernels down --hibernate`."
            )
        return found[0]

    @handler
    async def drain(self, op: DrainNode, principal: Principal) -> DrainStatus:
        kernels = self._kernels
        if parse_duration(op.deadline, "The deadline") > LONGEST:
            raise InvalidRequest("The deadline must be within a year. Give a shorter one.")
        await kernels.placer.survey()
        node, due = self._find(op.node), time.time() + op.deadline
        ends = math.ceil(due + TO_SAVE)
        await asyncio.to_thread(kernels.backend.drain_node, node.id, ends)
        kernels.audit.record("node.drained", principal, node=node.id, host=node.host, deadline=f"{op.deadline:g}s")
        node.draining = True
        drain = self._drains.setdefault(node.id, _Drain(node))
        drain.ends, drain.due = ends, due
        self._ordered[node.id] = time.time() + RETRY_AFTER
        return await self.progress(DrainProgress(node.id))

    @handler
    async def progress(self, op: DrainProgress) -> DrainStatus:
        self.tend()
        if (drain := self._drains.get(op.node_id)) is None:  # it left while the last controller was away
            return DrainStatus(op.node_id, "", None)
        left = None if drain.due == math.inf else max(0, drain.due - time.time())
        departures = dict(drain.departures)
        for key in drain.node.held:  # Ray may have granted a start its resources just before the drain
            if (entry := self._kernels.entries.get(key.partition("-")[0])) and entry.id not in departures:
                info = entry.record.info
                departures[entry.id] = Departure(entry.id, info.namespace, info.name, detail="It is starting there.")
        for entry, task in list(drain.leaving.items()):
            is_waiting = not task.done() and entry.phase == Phase.HIBERNATING
            if is_waiting and (await self._kernels.describe(entry)).state == State.busy:
                departures[entry.id] = replace(departures[entry.id], outcome="waiting", detail="It is running a cell.")
        return DrainStatus(op.node_id, drain.node.host, left, list(departures.values()))
