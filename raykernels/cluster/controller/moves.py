"""Hibernating, waking and resizing.

Each of these prepares the kernel's next place, writes the record that names that place to the disk, and only then
lets go of the old one. A failure before the record is written leaves the kernel as it was.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from ... import logs
from ...errors import ClusterUnreachable, InvalidRequest, KernelDied, RayKernelsError, StateLoss
from ...model import Report, Request
from ...net.retry import Backoff
from ...net.rpc import ActorDied
from ...net.tasks import limited, outcome
from ...policy import reasons
from ...policy.capacity import shortfall
from ...policy.lifecycle import ControllerPhase as Phase
from ...policy.registry import Record, size_of
from ...units import format_resources, format_size
from ...wire.ops import ResizeKernel
from ...wire.service import (
    CanResizeHere,
    End,
    Freeze,
    HandOver,
    LeaveNow,
    Load,
    ResizeHere,
    Retire,
    TakeOver,
    Thaw,
    Waiting,
)
from ..handles import Handle
from .entry import Entry
from .kernels import Kernels
from .placer import Assigned

log = logging.getLogger(__name__)

_AT_REST = (Phase.PENDING, Phase.RUNNING, Phase.HIBERNATED)


async def take_over(kernels: Kernels, entry: Entry, *story: str, good: bool = False) -> None:
    """Have the actor that the record names serve the kernel's clients. If that actor dies, this is cancelled."""
    actor, record = entry.actor, entry.record
    assert actor
    await kernels.update_actor(entry)
    backoff = Backoff(f"have {actor.name} serve the kernel {entry.id}", 0.1, 2)
    try:
        status = await backoff.retry(lambda: actor.call(TakeOver(record.notice, good)), ActorDied, ClusterUnreachable)
    except RayKernelsError as error:
        await kernels.end(entry, End(f"its actor could not take it over: {str(error).rstrip('.')}", expected=False))
        raise entry.died() from None
    record.notice = None
    kernels.enter(entry, Phase.RUNNING, f"{actor.name} serves it")
    kernels.observe(entry, status, *story)


class Moves:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    async def hibernate(self, entry: Entry, *, force: bool, if_idle: bool = False, cause: str | None = None) -> Report:
        """`cause` is given if an operator needs the kernel gone. It is a sentence that its user gets when it wakes."""
        try:
            return await entry.run(self._hibernate(entry, force, if_idle, cause))
        finally:
            if cause:
                entry.must_leave = None

    async def hurry(self, entry: Entry, why: str) -> None:
        """Have the present or the next hibernation wait for no cell and no resize, and go on whatever that loses."""
        entry.must_leave = why
        await self._kernels.tell(entry, LeaveNow(why))

    def begin_waking(self, entry: Entry) -> asyncio.Task[None]:
        if entry.waking is None or entry.waking.done():
            entry.waking = entry.tasks.spawn(self._wake(entry))
        return entry.waking

    async def wake(self, entry: Entry) -> None:
        await outcome(self.begin_waking(entry), entry.died)

    async def resize(self, entry: Entry, op: ResizeKernel, resized: Callable[[Request], Request]) -> Report:
        """`resized` gives the new request from the old one, which may change while this waits for its turn."""
        if entry.record.request.worker_of:
            raise InvalidRequest("A Ray worker has its profile's size. Call ray_workers() with another profile.")
        return await entry.run(self._resize(entry, op, resized))

    async def resize_dead(self, entry: Entry, new: Request) -> Report:
        """Set the size that a kernel will have when it is revived, as after it has run out of memory."""
        await self._kernels.placer.check_feasible(new)
        if self._kernels.entries.get(entry.id) is not entry:
            raise InvalidRequest("The kernel has just been revived. Try again.")
        story = f"It will have {format_resources(new.resources)} when it is revived."
        await self._kernels.amend(entry, story, **size_of(new))
        return Report()

    @contextlib.asynccontextmanager
    async def _changing(self, entry: Entry, phase: Phase, cause: str) -> AsyncIterator[Handle | None]:
        """Enter `phase`, and give the kernel's actor. Unless the block takes the kernel elsewhere, it goes back."""
        before, actor = entry.phase, entry.actor
        if before == Phase.PENDING:
            raise InvalidRequest(f"The kernel {entry.record.info.name!r} has yet to start. Wait for it.")
        self._kernels.enter(entry, phase, cause)
        try:
            yield actor
        except ActorDied as error:
            raise KernelDied(f"An actor died in the middle of it: {error.reason}.") from None
        finally:
            if entry.phase not in (*_AT_REST, Phase.DEAD) and entry.actor is actor:
                if actor and entry.phase != Phase.RESIZING:
                    await Backoff(f"thaw the kernel {entry.id}", 0.1, 2).retry(lambda: actor.call(Thaw()), ActorDied)
                    self._kernels.records.drop_snapshot(entry.id)
                self._kernels.enter(entry, before, "it stays where it was")

    async def _write_ahead(self, record: Record) -> None:
        self._kernels.records.save(record)
        await self._kernels.records.flush(record.id)

    async def _freeze(self, entry: Entry, actor: Handle, op: Freeze) -> Report:
        await self._kernels.records.flush(entry.id)  # a deletion of an earlier snapshot must not hit the new one
        return await actor.call(op)

    async def _retire(self, actor: Handle) -> None:
        try:
            with logs.ignoring(f"retire the actor {actor.name}", ActorDied, RayKernelsError, asyncio.TimeoutError):
                await limited(15, actor.call(Retire()))
        finally:
            actor.kill()

    async def _hibernate(self, entry: Entry, force: bool, if_idle: bool, cause: str | None) -> Report:
        kernels = self._kernels
        await entry.changes.until(lambda: entry.phase in _AT_REST)
        if entry.phase == Phase.HIBERNATED:
            return Report()
        if entry.record.request.worker_of:
            await kernels.end(entry, End("it was to hibernate, and a Ray worker has nothing to save", closes=True))
            raise entry.died()
        why = cause or ("it is idle" if if_idle else "a client asked")
        async with self._changing(entry, Phase.HIBERNATING, why) as actor:
            assert actor
            report = await self._freeze(entry, actor, Freeze(force, if_idle, for_operator=bool(cause)))
            kernels.enter(entry, Phase.HANDING_OVER, "its variables are stored")
            behind = await actor.call(HandOver(if_idle))
            lost = reasons.shortfalls(report.skipped, report.doubts)
            sleeping = replace(entry.record, notice=cause)
            sleeping.hibernate(behind, lost.strip() or None, kernels.records.snapshot_sizes(entry.id), time.time())
            await self._write_ahead(sleeping)
            story = f"{cause or ''} Hibernated: {format_size(report.size)} saved.{lost}".lstrip()
            kernels.mark_hibernated(entry, sleeping, story)
        await self._retire(actor)
        return report

    async def _wake(self, entry: Entry) -> None:
        kernels, record = self._kernels, entry.record
        await entry.changes.until(lambda: entry.phase in _AT_REST)
        if entry.phase != Phase.HIBERNATED:
            return
        try:
            async with self._changing(entry, Phase.WAKING, "a client needs it"):
                kernels.check_open()
                if damage := kernels.records.snapshot_damage(record).get("variables"):
                    raise RayKernelsError(
                        f"Its saved variables are damaged: {damage}. Put that file back from a backup, or restart "
                        "the kernel to go on without them."
                    )
                kernels.registry.charge(record, record.request.resources, kernels.config.quota(record.request))
                assigning = kernels.assigned(
                    entry, record.request, restoring=True, on_wait=lambda _: kernels.check_open()
                )
                async with assigning as assigned:
                    loaded = await self._restore(assigned, Load(is_waking=True))
                    # Release 0.1 stored a clause here, and not a sentence.
                    lost = f" {record.lost[0].upper()}{record.lost[1:].rstrip('.')}." if record.lost else ""
                    failed = reasons.not_loaded(loaded.skipped, loaded.doubts)
                    cause = f" {record.notice}" if record.notice else ""
                    notice = f"The kernel woke on {assigned.choice.node.host}.{cause}{lost}{failed}"
                    kernels.check_open()
                    kernels.enter(entry, Phase.HANDING_OVER, "its variables are loaded")
                    await self._switch(entry, assigned, notice, f"Woke.{failed}", good=not lost and not failed)
        except RayKernelsError as error:
            if entry.phase == Phase.DEAD:
                raise
            record.behind = []  # or each of those clients would wake it again, every few seconds
            kernels.changed(entry, f"Could not wake: {error}")
            raise type(error)(f"The kernel could not wake, and stays hibernated. {error}") from None
        if not loaded.skipped:
            kernels.records.drop_snapshot(entry.id)

    @staticmethod
    async def _restore(assigned: Assigned, op: Load) -> Report:
        """Load the snapshot on a second actor. A death there is not the kernel's, which is still where it was."""
        try:
            return await assigned.actor.call(op)
        except (ActorDied, KernelDied) as error:
            why = f"Its actor died: {error.reason}." if isinstance(error, ActorDied) else error
            raise RayKernelsError(
                f"Its copy on {assigned.choice.node.host} did not start, and nothing has changed. {why} Try again."
            ) from None

    async def _switch(
        self, entry: Entry, assigned: Assigned, notice: str | None, story: str, good: bool = False
    ) -> None:
        """Make the second actor the kernel's. Cells may run there at once, so the record is written first."""
        kernels, record, new = self._kernels, entry.record, assigned.request
        info = replace(assigned.status.info, owner=record.info.owner)
        awake = replace(record, actor=assigned.actor.name, group=assigned.choice.group, info=info)
        awake.wake(new, notice)
        await self._write_ahead(awake)
        record.wake(new, notice)
        kernels.install(entry, assigned)
        await take_over(kernels, entry, story, good=good)
        kernels.tasks.spawn(kernels.checkpoints.tend(entry.id))

    async def _resize(self, entry: Entry, op: ResizeKernel, resized: Callable[[Request], Request]) -> Report:
        kernels, record = self._kernels, entry.record

        def check_cancelled() -> None:
            if op.token and op.token in entry.cancelled_resizes:
                raise InvalidRequest("The resize was cancelled.")

        await kernels.placer.check_feasible(resized(record.request))
        await entry.changes.until(lambda: entry.phase in _AT_REST or op.token in entry.cancelled_resizes)
        check_cancelled()
        old, new = record.request.resources, resized(record.request)
        changes = size_of(new)
        story = f"Resized in place to {format_resources(new.resources)}."
        # Until it is done, the namespace is charged the larger of the two sizes.
        larger = {name: max(old.get(name, 0), new.resources.get(name, 0)) for name in {**old, **new.resources}}
        if entry.phase == Phase.HIBERNATED:
            kernels.registry.charge(record, larger, kernels.config.quota(record.request))
            kernels.charge(entry)
            before = size_of(record.request)
            await kernels.amend(entry, story, **changes)
            try:
                await kernels.records.flush(entry.id)
            except InvalidRequest:
                await kernels.amend(entry, "That could not be stored, and was undone.", **before)
                raise
            return Report()
        async with self._changing(entry, Phase.RESIZING, f"it is to have {format_resources(new.resources)}") as actor:
            assert actor
            kernels.registry.charge(record, larger, kernels.config.quota(record.request))
            if not await self._resize_here(entry, actor, new):
                return await self._move(entry, actor, replace(new, timeout=op.timeout), op, check_cancelled)
            await kernels.amend(entry, story, **changes)
            return Report()

    async def _resize_here(self, entry: Entry, actor: Handle, new: Request) -> bool:
        placer = self._kernels.placer
        node = placer.capacity.nodes.get(entry.record.info.node_id or "")
        if not node or not node.suits(new.resources, new.label_selector) or not await actor.call(CanResizeHere(new)):
            return False
        key = f"{entry.id}-more"
        for refused in ((), (node.id,)):
            more = shortfall(new.resources, node.held.get(entry.id, {}))
            if (choice := await placer.room([node], key, more, refused, sparing=entry.id)) is None:
                break
            placer.account(node.id, key, more)
            try:
                if await actor.call(ResizeHere(new, choice.from_batch)):
                    placer.account(node.id, entry.id, new.resources)
                    return True
            finally:
                placer.account(node.id, key, None)
        return False

    async def _move(
        self, entry: Entry, old: Handle, new: Request, op: ResizeKernel, check_cancelled: Callable[[], None]
    ) -> Report:
        kernels = self._kernels

        async def tell(reason: str) -> None:
            with logs.ignoring(f"tell {old.name} why it waits", ActorDied, RayKernelsError):
                await old.call(Waiting(op.token, reason))

        def on_wait(reason: str) -> None:
            check_cancelled()
            kernels.check_open()
            if entry.must_leave:
                raise InvalidRequest(f"The resize was given up, since {entry.must_leave}. Ask for it again.")
            if reason != entry.record.info.reason:
                entry.tasks.spawn(tell(reason))

        async with kernels.assigned(entry, new, restoring=True, on_wait=on_wait) as assigned:
            host = assigned.choice.node.host
            check_cancelled()
            kernels.enter(entry, Phase.MOVING, f"{host} has room for it")
            report = await self._freeze(entry, old, Freeze(op.force, resize=op.token))
            loaded = await self._restore(assigned, Load())
            if loaded.skipped and not op.force:
                lost = reasons.variables(loaded.skipped)
                raise StateLoss(
                    f"On {host} these would not come back: {lost}. {reasons.DELETE_OR_FORCE}", loaded.skipped
                )
            kernels.enter(entry, Phase.HANDING_OVER, f"its variables are loaded on {host}")
            await old.call(HandOver())
            lost = reasons.shortfalls(report.skipped, report.doubts) + reasons.not_loaded(loaded.skipped, loaded.doubts)
            notice = f"The kernel moved to {host}, with {format_resources(new.resources)}.{lost}"
            try:
                story = f"Moved, with {format_resources(new.resources)}.{lost}"
                await self._switch(entry, assigned, notice, story, good=not lost)
                kernels.records.drop_snapshot(entry.id)
            finally:
                if assigned.installed:
                    await self._retire(old)
        saved = tuple(name for name in report.saved if name not in loaded.skipped)
        skipped = report.skipped | loaded.skipped
        return replace(report, saved=saved, skipped=skipped, doubts=report.doubts | loaded.doubts, moved=True)
