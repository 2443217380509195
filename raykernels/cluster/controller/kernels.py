"""The controller's kernels: their records and their actors, and how they start and end."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ... import logs
from ...config import Config, Quota
from ...errors import InvalidRequest, KernelDied, RayKernelsError
from ...model import KernelInfo, Request, State
from ...net.rpc import ActorDied
from ...net.tasks import TaskGroup, limited
from ...policy import causes
from ...policy.capacity import Node
from ...policy.lifecycle import ControllerPhase as Phase
from ...policy.registry import Record, Registry
from ...units import format_duration, format_resources
from ...wire.calls import Op
from ...wire.checkpoints import PublishCheckpoint, RemoveLocalCopy
from ...wire.health import Check
from ...wire.service import Assignment, DropActor, End, Inspect, Park, Status, Update
from ...wire.slots import InspectSlots
from ..audit import Audit
from ..handles import Handle
from ..slots import Host, Slot
from ..store import Store
from .accounts import Accounts
from .checkpoints import Checkpoints
from .entry import Entry
from .placer import Assigned, Placer
from .pool import Pool
from .records import Records
from .usage_table import UsageTable

if TYPE_CHECKING:
    from ..backend import Backend
    from .metrics import Metrics

log = logging.getLogger(__name__)

ANSWER_WITHIN = 3
PUBLISH_WITHIN = 90
"""For how long a kernel that is revived on another node waits for its last checkpoint to reach the store."""


class Kernels:
    """The owner of every kernel's entry. Each change to a phase or a record is one of these methods."""

    def __init__(self, backend: Backend, config: Config, build: str, store: Store, metrics: Metrics) -> None:
        self.backend, self.config, self.store, self.metrics = backend, config, store, metrics
        self.tasks = TaskGroup()
        self.registry = Registry()
        self.entries: dict[str, Entry] = {}
        self.records = Records(store, self.tasks)
        self.pool = Pool(backend, lambda: self.config, build, store, self.tasks)
        self.placer = Placer(backend, lambda: self.config, self.pool, self._staying, self._park, self._info, self.tasks)
        self.checkpoints = Checkpoints(self)
        self.accounts = Accounts(UsageTable(store.folder), metrics)
        self.audit = Audit(store.folder)
        self.admitted_at = 0.0
        self.closed_until = 0.0
        """Until this time no kernel starts or wakes, since the service is about to stop."""
        self._attempts = itertools.count(1)

    def living(self) -> list[Entry]:
        return [self.entries[record.id] for record in self.registry.living.values()]

    async def check_state(self) -> Check | None:
        """The doctor's verdict on what is stored."""
        others = [*filter(None, [self.accounts.problem, self.audit.problem]), *await self.checkpoints.damage()]
        return self.records.check(self.registry.records, others)

    def write_problems(self) -> list[str]:
        return list(filter(None, [self.records.write_problem, self.accounts.problem, self.audit.problem]))

    def check_open(self) -> None:
        if time.time() < self.closed_until:
            raise InvalidRequest("The service is being taken down. Try again when its operator has put it back up.")

    def config_for(self, record: Record) -> Config:
        """The config as this kernel has it, with its profile even if that has since been removed."""
        if record.profile is None or record.request.profile is None:
            return self.config
        return replace(self.config, profiles={**self.config.profiles, record.request.profile: record.profile})

    def follow_profile(self, entry: Entry, old: Config) -> None:
        """Let the kernel keep a profile that the config had and has no more, until one of that name is back."""
        record, name = entry.record, entry.record.request.profile or ""
        if name in old.profiles and name not in self.config.profiles:
            record.profile = old.profiles[name]
            self.changed(entry, f"Its profile, {name}, was removed from the config. It keeps that until it ends.")
        elif record.profile and name in self.config.profiles:
            record.profile = None
            self.changed(entry)

    def changed(self, entry: Entry, *story: str) -> None:
        """Add sentences to what `raykernels explain` shows, save the record, and wake whoever waits on the entry."""
        for text in story:
            log.info("Kernel %s: %s", entry.id, text)
            entry.record.tell(time.time(), text)
        # During a hand-over the disk has the record that is to be, which `Moves` has written ahead.
        if entry.phase != Phase.HANDING_OVER and self.entries.get(entry.id) is entry:
            self.records.save(entry.record)
        entry.changes.notify()

    def enter(self, entry: Entry, phase: Phase, cause: str) -> None:
        entry.lifecycle.enter(phase, cause)
        if phase in (Phase.RUNNING, Phase.HIBERNATED):
            entry.record.update(reason=None)
            self.charge(entry)
            self.changed(entry)

    def charge(self, entry: Entry) -> None:
        """Count against its namespace's quota just what the kernel has, and not what it has only asked for."""
        if entry.phase == Phase.HIBERNATED:
            self.registry.refund(entry.record)
        else:
            self.registry.charge(entry.record, entry.record.request.resources, Quota())

    async def amend(self, entry: Entry, *story: str, **changes: Any) -> None:
        """Change fields of a kernel's request, and tell its actor."""
        record = entry.record
        record.request = replace(record.request, **changes)
        record.update(resources=record.request.resources, profile=record.request.profile)
        if record.request.detached:
            record.owner = None
            record.update(owner=None)
        self.changed(entry, *story)
        await self.update_actor(entry)

    def _assignment(self, entry: Entry) -> Assignment:
        record = entry.record
        info = replace(record.info, reason=None)
        return Assignment(
            info,
            record.request,
            self.config_for(record),
            record.owner,
            record.incarnation,
            record.group,
            record.lineage,
        )

    async def update_actor(self, entry: Entry) -> None:
        if entry.actor:
            with logs.ignoring(f"update the actor of the kernel {entry.id}", ActorDied):
                await entry.actor.call(Update(self._assignment(entry)))

    async def tell(self, entry: Entry, op: Op[None]) -> None:
        """Send the kernel's actor something that it can do without, as one of an older release must."""
        with logs.ignoring(f"send {op.wire_name} to the kernel {entry.id}", RayKernelsError):
            await self._ask(entry, op)

    async def _ask(self, entry: Entry, op: Op[Any]) -> Status | None:
        """The answer of the kernel's actor, or None if it has none, gives none in time, or is no longer its actor."""
        if (actor := entry.actor) and entry.phase != Phase.DEAD:
            with logs.ignoring(f"ask the actor of the kernel {entry.id}", ActorDied, asyncio.TimeoutError):
                status: Status | None = await limited(ANSWER_WITHIN, actor.call(op))
                return status if entry.actor is actor and entry.phase != Phase.DEAD else None
        return None

    async def describe(self, entry: Entry) -> KernelInfo:
        """The kernel as its actor sees it now, or else as the record has it."""
        status = await self._ask(entry, Inspect())
        return status.info if status else entry.record.info

    async def describe_all(self, entries: list[Entry]) -> list[KernelInfo]:
        """Describe kernels with one call to each of their actors."""

        async def inspect(host: Host) -> dict[str, Status | None]:
            with logs.ignoring(f"ask the actor {host.actor.name}", ActorDied, asyncio.TimeoutError):
                return await limited(ANSWER_WITHIN, host.actor.call(InspectSlots()))
            return {}

        async def describe(entry: Entry) -> KernelInfo:
            if not isinstance(slot := entry.actor, Slot) or entry.phase == Phase.DEAD:
                return await self.describe(entry)
            if slot.host not in asking:
                asking[slot.host] = self.tasks.spawn(inspect(slot.host))
            status = (await asyncio.shield(asking[slot.host])).get(slot.name)
            return status.info if status and entry.actor is slot and entry.phase != Phase.DEAD else entry.record.info

        asking: dict[Host, asyncio.Task[dict[str, Status | None]]] = {}
        return await asyncio.gather(*map(describe, entries))

    async def refresh(self, entry: Entry, op: Op[Any] = Inspect()) -> bool:  # noqa: B008
        """Catch up with the kernel's actor, whose own report may still be on its way. Returns whether it answered."""
        if status := await self._ask(entry, op):
            self.observe(entry, status)
        return status is not None

    async def count_usage(self, namespace: str | None = None) -> None:
        """Ask the kernels what they have used, and write that. They report it by themselves only when they change."""

        async def count(entry: Entry) -> None:
            with logs.ignoring(f"ask the kernel {entry.id} what it has used", RayKernelsError):
                if (status := await self._ask(entry, Inspect())) and entry.phase == Phase.RUNNING:
                    self.accounts.observe(status)

        await asyncio.gather(*(count(e) for e in self.living() if namespace in (None, e.record.info.namespace)))
        await self.accounts.flush()

    async def on_node(self, node: Node) -> list[KernelInfo]:
        return await asyncio.gather(*(self.describe(self.entries[key]) for key in node.held if key in self.entries))

    def _info(self, key: str) -> KernelInfo | None:
        return self.entries[key].record.info if key in self.entries else None

    async def _staying(self, node: Node) -> list[KernelInfo]:
        """The kernels on a node that could be parked. One that is being saved or loaded would refuse."""
        phases = (Phase.RUNNING, Phase.RECOVERING, Phase.RESIZING)
        kernels = await self.on_node(node)
        return [info for info in kernels if (entry := self.entries.get(info.id)) and entry.phase in phases]

    async def _park(self, info: KernelInfo) -> None:
        with logs.ignoring(f"park the kernel {info.id}, which has left its actor meanwhile", KernelDied):
            await self.refresh(self.entries[info.id], Park())

    def observe(self, entry: Entry, status: Status, *story: str) -> None:
        """Take the word of the kernel's present actor."""
        info = status.info
        entry.record.is_closed |= status.is_closed
        entry.record.lineage = status.lineage or entry.record.lineage
        if entry.phase == Phase.DEAD:
            if info.files_left != entry.record.info.files_left:  # an actor says that it is dead before it knows this
                entry.record.update(files_left=info.files_left)
                self.changed(entry)
            return
        self.accounts.observe(status)
        if info.state == State.dead:
            entry.record.update(files_left=info.files_left, run=info.run)
            self.changed(entry, *story)
            return self.mark_dead(entry, info.reason or "it ended")
        entry.record.info = replace(info, owner=entry.record.info.owner)
        self.placer.account(info.node_id, info.id, status.holding)
        if node := self.placer.capacity.nodes.get(info.node_id or ""):
            node.borrowed[info.id] = 0 if info.reserved else status.holding.get("CPU", 0)
        self.changed(entry, *story)

    def add(self, record: Record, phase: Phase, quota: Quota) -> Entry:
        """Raises, and changes nothing, if the kernel's name is in use or its namespace is past its quota."""
        self.registry.add(record, quota)
        entry = self.entries[record.id] = Entry(record, phase)
        return entry

    def admit(self, record: Record) -> None:
        """Start a new kernel, or a new incarnation of a dead one."""
        self.check_open()
        record.tell(time.time(), asked := f"Asked for {format_resources(record.request.resources)}.")
        last = self.entries.get(record.id)
        entry = self.add(record, Phase.PENDING, self.config.quota(record.request))
        log.info("Kernel %s, named %s/%s: %s", record.id, record.info.namespace, record.info.name, asked)
        self.admitted_at = time.time()
        starting = entry.tasks.spawn(self._start(entry, last))
        if last and (actor := last.actor):  # it was waiting for its last output and its last checkpoint to be read
            starting.add_done_callback(lambda _: actor.kill())

    async def _start(self, entry: Entry, last: Entry | None) -> None:
        config = self.config
        try:
            async with self.assigned(entry, entry.record.request, restoring=False) as assigned:
                if last and last.actor and last.record.info.node_id != assigned.choice.node.id:
                    doing = f"store the last checkpoint of the kernel {entry.id}"
                    with logs.ignoring(doing, ActorDied, RayKernelsError, asyncio.TimeoutError):
                        await limited(PUBLISH_WITHIN, last.actor.call(PublishCheckpoint()))
                self.install(entry, assigned)
        except Exception as error:
            known = error if isinstance(error, RayKernelsError) else KernelDied(f"It could not start: {error!r}")
            entry.start_error = known
            self.mark_dead(entry, str(known).rstrip("."))
            raise
        entry.lifecycle.enter(Phase.RUNNING, "an actor holds its resources")
        self.accounts.note_start(entry.record.info)
        if entry.record.request != assigned.request or self.config is not config:  # either changed while it waited
            await self.update_actor(entry)

    @contextlib.asynccontextmanager
    async def assigned(
        self, entry: Entry, request: Request, *, restoring: bool, on_wait: Callable[[str], None] = lambda reason: None
    ) -> AsyncIterator[Assigned]:
        """An actor that holds the request's resources. It is killed afterwards, unless `install` was called."""

        def say(reason: str) -> None:
            on_wait(reason)
            if reason != entry.record.info.reason:
                entry.record.update(reason=reason)
                self.changed(entry, reason)

        await self.placer.check_feasible(request)
        key = f"{entry.id}-{next(self._attempts)}"
        assignment = replace(self._assignment(entry), request=request)
        home = entry.record.local_copy[0] if entry.record.local_copy and not entry.actor else None
        began, waited = time.time(), None
        try:
            assigned = await self.placer.assign(key, assignment, say, restoring=restoring, home=home)
            waited = assigned.waited
        finally:  # a wait that was given up counts too
            self.accounts.note_wait(entry.record.info, time.time() - began if waited is None else waited)
        try:
            yield assigned
        finally:
            if not assigned.installed:
                self.placer.account(assigned.choice.node.id, key, None)
                assigned.actor.kill()
                self.backend.remove_group(assigned.choice.group)

    def install(self, entry: Entry, assigned: Assigned) -> None:
        """Make this the kernel's actor, in place of any other."""
        node = assigned.choice.node
        self.release(entry)
        assigned.installed = True
        self.placer.account(node.id, assigned.key, None)
        entry.record.group = assigned.choice.group
        if entry.record.local_copy and entry.record.local_copy[0] != node.id:
            self.remove_local_copy(entry.record)
        entry.record.local_copy = node.id, assigned.status.info.scratch or ""
        self.follow(entry, assigned.actor)
        waited = f" after waiting {format_duration(assigned.waited)}" if assigned.waited > 0.5 else ""
        how = "" if assigned.status.info.reserved else ", on CPUs borrowed from batch work"
        self.observe(entry, assigned.status, f"Placed on {node.host} (node {node.id[:8]}){waited}{how}.")

    def remove_local_copy(self, record: Record) -> None:
        """Have the kernel's checkpoints deleted from the node that it has left.

        If that node is gone, its disk may not be: scratch can be shared, and a restarted Ray gives a machine a new id.
        So every node that has had a kernel is then asked.
        """
        if not record.local_copy:
            return
        (node_id, scratch), record.local_copy = record.local_copy, None
        usable = [node.id for node in self.placer.capacity.nodes.values() if not node.draining]  # these can run actors
        for asked in [node_id] if node_id in usable else filter(self.pool.has_template, usable):
            self.tasks.spawn(self.pool.ask_template(asked, RemoveLocalCopy(scratch, record.id, node_id)))

    def follow(self, entry: Entry, actor: Handle) -> None:
        """Note the kernel's actor, and watch for its death."""
        entry.actor = actor
        entry.record.actor = actor.name
        if entry.phase != Phase.DEAD:
            self.placer.queue.running[entry.record.info.namespace] += 1
        self.tasks.spawn(self._await_death(entry, actor))

    async def _await_death(self, entry: Entry, actor: Handle) -> None:
        error = await actor.death()
        if entry.actor is actor and entry.phase != Phase.DEAD:
            with logs.ignoring("survey the nodes", Exception):
                await self.placer.survey()
        if entry.actor is actor:
            self.mark_dead(entry, self._why(entry.record.info, error))
            entry.actor = entry.record.actor = None
            self.changed(entry)
        await self.backend.relay.call(DropActor(actor.name))

    def _why(self, info: KernelInfo, error: ActorDied) -> str:
        if info.node_id not in self.placer.capacity.nodes or "because its node" in str(error):
            return f"its node, {info.host} ({(info.node_id or '')[:8]}), left the cluster"
        if "ray.kill" in str(error):
            return "its actor was killed with ray.kill"
        return f"its actor died: {error.reason}"

    def release(self, entry: Entry) -> None:
        """Stop counting what the kernel's actor holds."""
        record = entry.record
        self.accounts.close(entry.id)
        if entry.actor:
            self.placer.queue.running[record.info.namespace] -= 1
            self.placer.account(record.info.node_id, record.id, None)
        self.backend.remove_group(record.group)
        record.group = None

    def mark_hibernated(self, entry: Entry, sleeping: Record, story: str) -> None:
        """Take on what `sleeping`, which is on the disk, says about the kernel's actor and its snapshot."""
        self.release(entry)
        entry.actor = None
        entry.owner_heard_at = time.time()
        entry.record.hibernate(sleeping.behind, sleeping.lost, sleeping.snapshot, sleeping.since)
        entry.record.notice = sleeping.notice
        self.enter(entry, Phase.HIBERNATED, "its snapshot and its record are stored")
        self.changed(entry, story)

    def mark_dead(self, entry: Entry, reason: str) -> None:
        if entry.phase == Phase.DEAD:
            return
        entry.tasks.cancel()
        self.release(entry)
        self.count_end(entry.record, reason)
        for forgotten in self.registry.mark_dead(entry.record, reason, time.time()):
            self.records.forget(forgotten.id)
            del self.entries[forgotten.id]
        entry.lifecycle.enter(Phase.DEAD, reason)
        self.records.drop_snapshot(entry.id)
        self.tasks.spawn(self.checkpoints.tend(entry.id))
        self.changed(entry)

    def count_end(self, record: Record, reason: str) -> None:
        had_started = record.state not in (State.pending, State.starting)
        cause = causes.cause_of(reason, was_closed=record.is_closed, had_started=had_started)
        self.accounts.note_end(record.info, cause)

    def forget(self, entry: Entry) -> None:
        """Delete a dead kernel's record and its outputs."""
        if self.entries.get(entry.id) is entry and entry.phase == Phase.DEAD:
            self.registry.forget(entry.record)
            self.records.forget(entry.id)
            del self.entries[entry.id]

    async def end(self, entry: Entry, op: End) -> None:
        """End a kernel. A dead one's actor, which may be waiting for absent clients, is told to stop waiting."""
        entry.record.is_closed |= op.closes
        removes_its_own = entry.actor is not None and entry.phase != Phase.DEAD
        while actor := entry.actor:
            try:
                await limited(20, actor.call(op))
            except (ActorDied, asyncio.TimeoutError) as error:
                log.info("The actor of the kernel %s did not end when told to, and is killed: %r", entry.id, error)
                actor.kill()
            else:
                if op.after_cells and entry.actor is actor:
                    if entry.phase != Phase.DEAD:
                        self.changed(entry, "Its owner has exited. It ends when its cells have finished.")
                    return
            if entry.actor is actor:  # otherwise the kernel has moved meanwhile
                break
        asleep = entry.actor is None and entry.record.state == State.hibernated
        self.mark_dead(entry, op.reason)
        if op.closes:
            if not removes_its_own:
                self.remove_local_copy(entry.record)
            self.changed(entry)
            await asyncio.wait([self.tasks.spawn(self.checkpoints.tend(entry.id))], timeout=ANSWER_WITHIN)
        try:
            await self.records.flush(entry.id)
        except InvalidRequest as error:
            log.warning("The end of the kernel %s could not be recorded: %s", entry.id, error)
            if asleep and self.records.snapshot_sizes(entry.id):
                raise InvalidRequest(
                    f"The kernel is stopped, but its snapshot could not be deleted yet. {error} If the controller "
                    "restarts before then, the kernel is hibernated again."
                ) from None
            if op.closes and self.checkpoints.has_unwanted(entry.id):
                raise InvalidRequest(
                    f"The kernel is stopped, but its checkpoints could not be deleted yet. {error} If the controller "
                    "restarts before then, they are kept as long as those of a kernel that has died."
                ) from None
