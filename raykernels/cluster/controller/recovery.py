"""How a new controller learns of the kernels that an earlier one left: from their records, and from their actors."""

from __future__ import annotations

import asyncio
import logging
import time

from msgspec.structs import replace

from ... import logs
from ...config import Quota
from ...model import State
from ...net.retry import Backoff
from ...net.rpc import ActorDied
from ...policy import reasons
from ...policy.lifecycle import ControllerPhase as Phase
from ...policy.registry import Record
from ...wire.calls import ProtocolError
from ...wire.service import DropActor, Inspect, Status
from ...wire.slots import actor_of
from ..handles import Handle
from ..slots import Host, slots_of
from .kernels import Kernels
from .moves import take_over
from .placer import GROUP_PREFIX
from .records import SNAPSHOT_PARTS

log = logging.getLogger(__name__)

ANSWER_WITHIN = 5


async def recover(kernels: Kernels) -> None:
    """Rebuild the entries, and remove the actors and placement groups that belong to no kernel."""
    backend = kernels.backend
    await kernels.placer.survey()
    found = await asyncio.gather(*map(backend.find_actor, sorted(backend.actor_names())))
    actors = {actor.name: actor for actor in found if actor}
    hosts = [actors.pop(name) for name in list(actors) if name.startswith("kernel-")]
    asking = {host.name: kernels.tasks.spawn(_inspect(kernels, host)) for host in hosts}
    if asking:
        await asyncio.wait(asking.values(), timeout=ANSWER_WITHIN)
    answers = [answer for task in asking.values() if task.done() for answer in task.result()]
    statuses = {slot.name: status for slot, status in answers if status}
    slots = {slot.name: slot for slot, _ in answers}
    late = {host.name: Host(host, kernels.tasks) for host in hosts if not asking[host.name].done()}

    def slot_of(name: str) -> Handle | None:
        """An actor that has yet to answer is taken to have the slots that the records name."""
        if name not in slots and (host := late.get(actor_of(name))):
            slots[name] = host.actor if name == host.actor.name else kernels.pool.keep(host.slot(name))
            host.shared_by = "?" if len(host.slots) > 1 else None
        return slots.get(name)

    records = kernels.records.load()
    for name, status in statuses.items():
        if record := reconcile(records.get(status.info.id), name, status):
            records[record.id] = record
    # Those that run come first, so that a stale record cannot take the name of one.
    for record in sorted(records.values(), key=lambda record: (record.actor not in statuses, record.since, record.id)):
        _add(kernels, record, slot_of(record.actor or ""), statuses.get(record.actor or ""))

    kept = {entry.record.actor for entry in kernels.entries.values()}
    for task in asking.values():
        kernels.tasks.spawn(_adopt_or_kill(kernels, task, kept))
    for name, actor in actors.items():
        if name.startswith(("template-", "preemptor-")):
            kernels.pool.adopt(actor)
        elif name.startswith("warden-"):  # the preemptor of release 0.1, which takes pickles
            actor.kill()
    groups = {entry.record.group for entry in kernels.living()}
    for name in backend.group_names():
        if name.startswith(GROUP_PREFIX) and name not in groups:
            backend.remove_group(name)


async def _inspect(kernels: Kernels, actor: Handle) -> list[tuple[Handle, Status | None]]:
    """Return an actor's slots, each with the status of its kernel."""

    async def inspect(slot: Handle) -> tuple[Handle, Status | None]:
        with logs.ignoring(f"inspect {slot.name}", ActorDied):
            return slot, await slot.call(Inspect(whole=True))
        return slot, None

    backoff = Backoff(f"inspect the actor {actor.name}", 0.2, tries=5)
    with logs.ignoring(f"inspect the actor {actor.name}", ActorDied):
        if slots := await backoff.retry(lambda: slots_of(actor, kernels.tasks), ActorDied):
            return await asyncio.gather(*(inspect(kernels.pool.keep(slot)) for slot in slots))
    actor.kill()
    return []


def reconcile(record: Record | None, actor: str, status: Status) -> Record | None:
    """The record to go on with. An actor that serves a kernel knows better than a record, which may be out of date."""
    if (assignment := status.assignment) is None:  # it is only a copy, or it runs release 0.1
        return record
    if record and record.state != State.pending and record.incarnation >= assignment.incarnation:
        superseded = record.actor != actor and (status.handed_over or status.info.state == State.dead)
        if superseded or record.state == State.dead or record.incarnation > assignment.incarnation:
            return record
    rebuilt = Record(
        request=assignment.request,
        info=replace(status.info, state=State.starting) if status.info.state == State.dead else status.info,
        owner=assignment.owner,
        incarnation=assignment.incarnation,
        actor=actor,
        group=assignment.group,
        story=record.story if record else [],
        profile=record.profile if record else None,
        lineage=status.lineage,
        local_copy=(status.info.node_id or "", status.info.scratch or ""),
    )
    if record is None or record.actor != actor:
        log.warning("The record of the kernel %s was rebuilt from its actor, %s.", rebuilt.id, actor)
        rebuilt.tell(time.time(), "Its record was missing, damaged or out of date, and was rebuilt from its actor.")
    return rebuilt


def _why_dead(kernels: Kernels, record: Record, actor: Handle | None, status: Status | None) -> str | None:
    if status and status.info.state == State.dead:
        return status.info.reason or "it ended"
    if record.state != State.hibernated and actor is None:
        return "its actor or its Ray cluster ended while the controller was away"
    if record.state == State.hibernated and not kernels.records.snapshot_sizes(record.id):
        return "its snapshot is no longer in state_dir"
    if (record.info.namespace, record.info.name) in kernels.registry.living:
        return "it was stopped while its record could not be written, and another kernel has taken its name"
    return None


def _salvage(kernels: Kernels, record: Record) -> None:
    """Make a hibernated kernel of one whose node went with the head, so that it wakes from its last checkpoint.

    This is for a detached kernel. One that has an owner is revived by that owner, who first has to hear of its death.
    """
    from ...node.supervisor.handover import snapshot_of  # it is large, and seldom needed here

    store = kernels.store
    if (entry := kernels.checkpoints.newest(record)) is None:
        return
    with logs.ignoring(f"bring the kernel {record.id} back from its checkpoint", OSError, ProtocolError):
        launch = store.blob(f"checkpoints/{record.id}.launch").read_bytes()
        parts = snapshot_of(entry, launch, record.info.scratch or "")
        if not store.replace({f"snapshots/{record.id}.{part}": parts.get(part) for part in SNAPSHOT_PARTS}):
            kernels.accounts.note_end(record.info, "node_lost")
            lost = reasons.salvaged(entry.checkpoint)
            record.hibernate([], lost, kernels.records.snapshot_sizes(record.id), time.time())
            record.notice = None
            record.tell(time.time(), lost)


def _add(kernels: Kernels, record: Record, actor: Handle | None, status: Status | None) -> None:
    if record.state == State.pending:
        return kernels.records.forget(record.id)  # its client asks again
    if damage := kernels.records.damaged.get(record.id):
        record.tell(time.time(), f"{damage} It was rebuilt.")
    if record.actor and not actor:  # or its clients would wait on it until the relay finds it silent
        kernels.tasks.spawn(kernels.backend.relay.call(DropActor(record.actor)))
    had_actor = record.state not in (State.dead, State.hibernated)
    is_node_lost = had_actor and not actor and record.info.node_id not in kernels.placer.capacity.nodes
    if is_node_lost and record.owner is None and not record.is_closed:
        _salvage(kernels, record)
    if record.state != State.dead and (reason := _why_dead(kernels, record, actor, status)):
        log.info("The kernel %s is dead: %s", record.id, reason)
        kernels.count_end(record, reason)
        record.die(reason, time.time())
    phase = {State.dead: Phase.DEAD, State.hibernated: Phase.HIBERNATED}.get(record.state, Phase.RECOVERING)
    entry = kernels.add(record, phase, Quota())
    record.actor = None
    if phase == Phase.DEAD:
        kernels.release(entry)
        if kernels.records.snapshot_sizes(record.id):
            kernels.records.drop_snapshot(record.id)
    # A dead kernel keeps its actor only if that has ended too, and waits for its last output to be read.
    if actor and (phase != Phase.DEAD or (status and status.info.state == State.dead)):
        kernels.follow(entry, actor)
    if phase == Phase.RECOVERING:
        kernels.placer.account(record.info.node_id, record.id, record.request.resources)
        entry.tasks.spawn(take_over(kernels, entry))
    kernels.changed(entry)


async def _adopt_or_kill(
    kernels: Kernels, asking: asyncio.Task[list[tuple[Handle, Status | None]]], kept: set[str | None]
) -> None:
    """A slot that no record names is closed only once it has said that it serves no kernel."""
    for slot, status in await asking:
        if slot.name in kept:
            continue
        if status and status.info.id not in kernels.entries and (record := reconcile(None, slot.name, status)):
            _add(kernels, record, slot, status)
        else:
            log.info("The slot %s serves no kernel, and is closed.", slot.name)
            slot.kill()
