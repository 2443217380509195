"""The controller's kernels: their records, their actors, and how they start and end."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace
from ray.exceptions import ActorDiedError, RayError
from ray.util.placement_group import placement_group_table

from ...config import Config, Quota
from ...errors import KernelDied, RayKernelsError
from ...model import KernelInfo, Request, State
from ...net.rpc import spawn
from ...net.tasks import within
from ...policy import reasons
from ...policy.capacity import Node
from ...policy.registry import Record, Registry
from ...units import format_duration, format_resources
from ...wire.service import Assignment, DropActor, End, Inspect, Park, Status, TakeOver, Update
from .. import actors
from ..actors import Handle
from ..kernel.reservation import remove_group
from ..store import Store
from .metrics import Metrics
from .placer import GROUP_PREFIX, Assigned, Placer
from .pool import Pool

ANSWER_WITHIN = 3


@dataclass
class Activity:
    """What is known of a kernel only while this controller lives."""

    actor: Handle | None = None
    task: asyncio.Task[None] | None = None
    """Its start or its waking."""
    error: RayKernelsError | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while it hibernates, wakes or is resized."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    heard: float = field(default_factory=time.time)
    """From its owner, while it has no actor."""


class Kernels:
    def __init__(self, config: Config, build: str, store: Store) -> None:
        self.config, self.store = config, store
        self.registry, self.metrics = Registry(), Metrics()
        self.pool = Pool(lambda: self.config, build, store)
        self.placer = Placer(lambda: self.config, self.pool, self.on_node, self._park)
        self.activity: defaultdict[str, Activity] = defaultdict(Activity)
        self.admitted_at = 0.0
        self._relay = actors.Lasting(actors.RELAY)

    def living(self) -> list[Record]:
        return list(self.registry.living.values())

    def changed(self, record: Record, *story: str) -> None:
        for text in story:
            record.tell(time.time(), text)
        self.store.save(record)
        activity = self.activity[record.id]
        activity.changed.set()
        activity.changed = asyncio.Event()

    def assignment_of(self, record: Record) -> Assignment:
        return Assignment(replace(record.info, reason=None), record.request, self.config, record.owner)

    async def update_actor(self, record: Record) -> None:
        if actor := self.activity[record.id].actor:
            with contextlib.suppress(RayError):
                await actor.call(Update(self.assignment_of(record)))

    async def describe(self, record: Record) -> KernelInfo:
        """As its actor sees it now, if that answers."""
        if (actor := self.activity[record.id].actor) and record.state != State.dead:
            with contextlib.suppress(RayError, asyncio.TimeoutError):
                if status := await asyncio.wait_for(actor.call(Inspect()), ANSWER_WITHIN):
                    return status.info if record.info.actor_name == actor.name else record.info
        return record.info

    async def refresh(self, record: Record) -> None:
        """Catch up with its actor, whose own report may still be on its way."""
        if (actor := self.activity[record.id].actor) and record.state != State.dead:
            try:
                if status := await asyncio.wait_for(actor.call(Inspect()), ANSWER_WITHIN):
                    self.observe(actor.name, status)
            except RayError:
                await self.wait_for_change(record, ANSWER_WITHIN)  # its burial
            except asyncio.TimeoutError:
                pass

    async def on_node(self, node: Node) -> list[KernelInfo]:
        records = [record for key in node.held if (record := self.registry.records.get(key))]
        return await asyncio.gather(*map(self.describe, records))

    async def _park(self, info: KernelInfo) -> None:
        if actor := self.activity[info.id].actor:
            with contextlib.suppress(RayError, asyncio.TimeoutError):
                self.observe(actor.name, await asyncio.wait_for(actor.call(Park()), ANSWER_WITHIN))

    def observe(self, actor: str, status: Status, *story: str) -> None:
        """Take an actor's word for its kernel, unless the kernel has left it."""
        record, info = self.registry.records.get(status.info.id), status.info
        if record is None or record.actor != actor or record.state == State.dead:
            return
        if info.state == State.dead:
            for text in story:
                record.tell(time.time(), text)
            return self.mark_dead(record, info.reason or "it ended")
        record.info = replace(info, owner=record.info.owner)
        self.placer.hold(info.node_id, info.id, status.holding)
        if node := self.placer.capacity.nodes.get(info.node_id or ""):
            node.borrowed[info.id] = 0 if info.reserved else status.holding.get("CPU", 0)
        self.changed(record, *story)

    def admit(self, record: Record) -> None:
        self.registry.add(record, self.config.quota(record.request))
        activity = self.activity[record.id]
        if activity.actor:  # of its last life, still waiting for a reader
            activity.actor.kill()
        activity.actor, activity.error, activity.heard = None, None, time.time()
        self.admitted_at = time.time()
        activity.task = spawn(self._start(record))
        record.tell(time.time(), f"Asked for {format_resources(record.request.resources)}.")

    async def _start(self, record: Record) -> None:
        try:
            self.install(record, await self.assignment(record, record.id, record.request, restoring=False))
            self.metrics.starts.inc()
        except Exception as error:
            known = error if isinstance(error, RayKernelsError) else KernelDied(f"It could not start: {error!r}")
            self.activity[record.id].error = known
            self.mark_dead(record, str(known).rstrip("."))
            raise

    async def assignment(self, record: Record, key: str, request: Request, *, restoring: bool) -> Assigned:
        def assignment(node: Node) -> Assignment:
            info = replace(record.info, node_id=node.id, host=node.host, reason=None)
            return Assignment(info, request, self.config, record.owner)

        def say(reason: str) -> None:
            if reason != record.info.reason and record.state != State.dead:
                record.update(reason=reason)
                self.changed(record, reason)

        await self.placer.check_feasible(request)
        assigned = await self.placer.assignment(key, request, assignment, say, restoring=restoring)
        self.metrics.waits.observe(assigned.waited)
        return assigned

    def install(self, record: Record, assigned: Assigned) -> None:
        """From now on, this is the kernel's actor."""
        node, info = assigned.choice.node, assigned.status.info
        record.actor, record.group = assigned.actor.name, assigned.choice.group
        self._follow(record, assigned.actor)
        waited = f" after waiting {format_duration(assigned.waited)}" if assigned.waited > 0.5 else ""
        how = "" if info.reserved else ", on CPUs borrowed from batch work"
        self.observe(assigned.actor.name, assigned.status, f"Placed on {node.host} (node {node.id[:8]}){waited}{how}.")

    def _follow(self, record: Record, actor: Handle) -> None:
        async def follow() -> None:
            error = await actor.death()
            if record.actor == actor.name and record.state != State.dead:
                reason = await self._why(record, error)
                if record.actor == actor.name and record.state != State.dead:
                    self.mark_dead(record, reason)
            if record.actor == actor.name:
                record.actor = None
                if self.registry.records.get(record.id) is record:
                    self.activity[record.id].actor = None
                    self.changed(record)
            await self._relay.call(DropActor(actor.name))

        self.activity[record.id].actor = actor
        if record.state != State.dead:
            self.placer.queue.running[record.info.namespace] += 1
        spawn(follow())

    async def _why(self, record: Record, error: ActorDiedError) -> str:
        await self.placer.survey()
        text = str(error)
        if record.info.node_id not in self.placer.capacity.nodes or "because its node" in text:
            return f"its node, {record.info.host} ({(record.info.node_id or '')[:8]}), left the cluster"
        if "ray.kill" in text:
            return "its actor was killed with ray.kill"
        return f"its actor died: {reasons.actor_failure(error)}"

    def release(self, record: Record) -> None:
        """Stop counting what its actor held."""
        if record.actor:
            self.placer.queue.running[record.info.namespace] -= 1
            self.placer.hold(record.info.node_id, record.id, None)
            remove_group(record.group)
            record.group = None

    def mark_dead(self, record: Record, reason: str) -> None:
        if record.state == State.dead:
            return
        task = self.activity[record.id].task
        if task and task is not asyncio.current_task():
            task.cancel()
        self.release(record)
        for forgotten in self.registry.mark_dead(record, reason, time.time()):
            self.store.forget(forgotten.id)
            self.activity.pop(forgotten.id, None)
        self.store.drop_snapshot(record.id)
        self.metrics.deaths.inc()
        self.changed(record)

    async def end(self, record: Record, op: End) -> None:
        """Also of one that is dead, since its actor may still be waiting for absent clients."""
        if actor := self.activity[record.id].actor:
            try:
                await asyncio.wait_for(actor.call(op), 20)
            except (RayError, asyncio.TimeoutError):
                actor.kill()
            else:
                if op.after_cells:
                    if record.state != State.dead:
                        self.changed(record, "Its owner has exited. It ends when its cells have finished.")
                    return
        self.mark_dead(record, op.reason)

    async def wait_for_change(self, record: Record, seconds: float) -> bool:
        return await within(seconds, self.activity[record.id].changed)

    async def recover(self) -> None:
        """Rebuild from the records and the living actors, and sweep what belongs to neither."""
        await self.placer.survey()
        found = {name: actor for name in actors.names() if (actor := actors.find(name))}
        await asyncio.gather(*(self._recover(record, found) for record in self.store.records()))
        kept = {record.actor for record in self.registry.records.values()}
        for name, actor in found.items():
            if name.startswith("kernel-") and name not in kept:
                Handle(name, actor).kill()
            elif name.startswith(("template-", "preemptor-")):
                self.pool.adopt(name, actor)
        groups = {record.group for record in self.living()}
        for group in placement_group_table().values():
            if group["name"].startswith(GROUP_PREFIX) and group["name"] not in groups and group["state"] != "REMOVED":
                remove_group(group["name"])

    async def _recover(self, record: Record, found: dict[str, object]) -> None:
        if record.state == State.pending:
            return self.store.forget(record.id)  # its client asks again
        self.registry.add(record, Quota())
        if record.actor in found:
            actor = Handle(record.actor, found[record.actor])
            self._follow(record, actor)
            if record.state != State.dead:
                self.placer.hold(record.info.node_id, record.id, record.request.resources)
                spawn(self._resume_watching(record, actor))
        else:
            record.actor = None
            if record.state != State.hibernated:
                remove_group(record.group)
                self.mark_dead(record, "its actor or its Ray cluster ended while the controller was away")

    async def _resume_watching(self, record: Record, actor: Handle) -> None:
        # A move that was cut short is asked for again at once, and must not be thawed in its middle.
        async with self.activity[record.id].lock:
            with contextlib.suppress(RayError, RayKernelsError):
                await actor.call(Update(self.assignment_of(record)))
                await self.refresh(record)
                self.observe(actor.name, await actor.call(TakeOver()))
