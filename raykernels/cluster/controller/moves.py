"""Hibernating, waking and resizing. At every step a failure leaves the kernel as it was."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from msgspec.structs import replace
from ray.exceptions import RayError

from ...config import Quota
from ...errors import InvalidRequest, KernelDied, RayKernelsError, StateLoss
from ...model import Report, Request, State, Usage
from ...net.rpc import spawn
from ...policy import reasons
from ...policy.capacity import shortfall
from ...policy.registry import Record
from ...units import format_resources, format_size
from ...wire.service import CanResizeHere, Freeze, HandOver, ResizeHere, Restore, Retire, TakeOver, Thaw
from ..actors import Handle
from ..kernel.reservation import remove_group
from .kernels import Kernels
from .placer import Assigned


class Moves:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    @contextlib.asynccontextmanager
    async def _changing(self, record: Record) -> AsyncIterator[None]:
        async with self._kernels.activity[record.id].lock:
            self._check_alive(record)
            try:
                yield
            except RayError as error:
                raise KernelDied(f"An actor died in the middle of it: {reasons.actor_failure(error)}.") from None

    @staticmethod
    def _check_alive(record: Record) -> None:
        if record.state == State.dead:
            raise KernelDied(f"The kernel {record.info.name!r} is dead: {record.info.reason}.")

    def _actor(self, record: Record) -> Handle:
        self._check_alive(record)
        if (actor := self._kernels.activity[record.id].actor) is None:
            raise InvalidRequest(f"The kernel {record.info.name!r} has yet to start. Wait for it.")
        return actor

    @contextlib.asynccontextmanager
    async def _frozen(self, record: Record, op: Freeze) -> AsyncIterator[Report]:
        actor = self._actor(record)
        try:
            yield await actor.call(op)
        except BaseException:
            if record.actor == actor.name:
                with contextlib.suppress(RayError):
                    await actor.call(Thaw())
                self._kernels.store.drop_snapshot(record.id)
            raise

    @contextlib.asynccontextmanager
    async def _assigned(self, record: Record, request: Request) -> AsyncIterator[Assigned]:
        """A second actor, which is dropped unless it has become the kernel's."""
        key = f"{record.id}-next"
        assigned = await self._kernels.assignment(record, key, request, restoring=True)
        try:
            yield assigned
        finally:
            self._kernels.placer.hold(assigned.choice.node.id, key, None)
            if record.actor != assigned.actor.name:
                assigned.actor.kill()
                remove_group(assigned.choice.group)

    @staticmethod
    async def _restore(assigned: Assigned) -> dict[str, str]:
        """A death here is not the kernel's, which is still where it was."""
        try:
            return await assigned.actor.call(Restore())
        except (RayError, KernelDied) as error:
            why = f"Its actor died: {reasons.actor_failure(error)}." if isinstance(error, RayError) else error
            raise RayKernelsError(
                f"Its copy on {assigned.choice.node.host} did not start, and nothing has changed. {why} Try again."
            ) from None

    async def _retire(self, actor: Handle) -> None:
        with contextlib.suppress(RayError, asyncio.TimeoutError):
            await asyncio.wait_for(actor.call(Retire()), 15)
        actor.kill()

    async def hibernate(self, record: Record, *, force: bool, if_idle: bool = False) -> Report:
        kernels = self._kernels
        async with self._changing(record):
            if record.state == State.hibernated:
                return Report()
            actor = self._actor(record)
            async with self._frozen(record, Freeze(force, if_idle)) as report:
                record.behind = await actor.call(HandOver(if_idle))
                self._check_alive(record)
            kernels.release(record)
            kernels.registry.refund(record)
            record.actor = kernels.activity[record.id].actor = None
            record.since = kernels.activity[record.id].heard = time.time()
            lost = f"hibernating lost {reasons.variables(report.skipped)}" if report.skipped else None
            record.lost = lost if if_idle else None
            record.update(state=State.hibernated, node_id=None, host=None, pid=None, actor_name=None, usage=Usage())
            record.update(reserved=False, reason=None)
            kernels.changed(record, f"Hibernated: {format_size(report.size)} saved{'; ' + lost if lost else ''}.")
            await self._retire(actor)
            return report

    def wake(self, record: Record) -> asyncio.Task[None]:
        activity = self._kernels.activity[record.id]
        if activity.task is None or activity.task.done():
            activity.task = spawn(self._wake(record))
        return activity.task

    async def _wake(self, record: Record) -> None:
        kernels = self._kernels
        try:
            async with self._changing(record):
                if record.state != State.hibernated:
                    return
                kernels.registry.charge(record, record.request.resources, kernels.config.quota(record.request))
                async with self._assigned(record, record.request) as assigned:
                    skipped = await self._restore(assigned)
                    lost = [record.lost] if record.lost else []
                    lost += [f"these did not come back: {reasons.variables(skipped)}"] if skipped else []
                    notice = f"The kernel was hibernated while idle, and {'; '.join(lost)}." if lost else None
                    await self._take_over(record, assigned, notice, "Woke.", keep_snapshot=bool(skipped))
        except RayKernelsError as error:
            record.behind = []
            record.update(reason=None if record.state == State.hibernated else record.info.reason)
            kernels.changed(record, f"Could not wake: {error}")
            raise type(error)(f"The kernel could not wake, and stays hibernated. {error}") from None
        finally:
            if record.state == State.hibernated:
                kernels.registry.refund(record)

    async def _take_over(
        self, record: Record, assigned: Assigned, notice: str | None, story: str, keep_snapshot: bool = False
    ) -> None:
        # Recorded first: cells may run as soon as it takes over, and a new controller must know where.
        kernels = self._kernels
        self._check_alive(record)
        kernels.release(record)
        record.behind, record.lost = [], None
        kernels.install(record, assigned)
        await kernels.update_actor(record)
        kernels.observe(assigned.actor.name, await assigned.actor.call(TakeOver(notice)), story)
        if not keep_snapshot:
            kernels.store.drop_snapshot(record.id)

    async def resize(self, record: Record, new: Request, *, force: bool) -> Report:
        kernels = self._kernels
        async with self._changing(record):
            await kernels.placer.check_feasible(new)
            old, quota = record.request.resources, kernels.config.quota(record.request)
            # Until it is done, the namespace is charged the larger of the two.
            larger = {name: max(old.get(name, 0), new.resources.get(name, 0)) for name in {**old, **new.resources}}
            kernels.registry.charge(record, larger, quota)
            try:
                if record.state != State.hibernated and not await self._resize_here(record, new):
                    return await self._move(record, new, force)
                record.request = new
                record.update(resources=new.resources)
                kernels.changed(record, f"Resized in place to {format_resources(new.resources)}.")
                return Report()
            finally:
                kernels.registry.refund(record)
                if record.state not in (State.dead, State.hibernated):
                    kernels.registry.charge(record, record.request.resources, Quota())

    async def _resize_here(self, record: Record, new: Request) -> bool:
        placer, actor = self._kernels.placer, self._actor(record)
        node = placer.capacity.nodes.get(record.info.node_id or "")
        if not node or not node.suits(new.resources, new.label_selector) or not await actor.call(CanResizeHere(new)):
            return False
        key = f"{record.id}-next"
        for refused in ((), (node.id,)):
            more = shortfall(new.resources, node.held.get(record.id, {}))
            if (choice := await placer.room([node], key, more, refused, sparing=record.id)) is None:
                break
            placer.hold(node.id, key, more)
            try:
                if await actor.call(ResizeHere(new, choice.from_batch)):
                    placer.hold(node.id, record.id, new.resources)
                    return True
            finally:
                placer.hold(node.id, key, None)
        return False

    async def _move(self, record: Record, new: Request, force: bool) -> Report:
        old = self._actor(record)
        async with self._assigned(record, new) as assigned, self._frozen(record, Freeze(force)) as report:
            skipped = await self._restore(assigned)
            if skipped and not force:
                raise StateLoss(
                    f"On {assigned.choice.node.host} these would not come back: {reasons.variables(skipped)}.", skipped
                )
            await old.call(HandOver())
            skipped = {**report.skipped, **skipped}
            notice = f"The kernel moved to {assigned.choice.node.host}, with {format_resources(new.resources)}."
            notice += f" It lost {reasons.variables(skipped)}." if skipped else ""
            record.request = new
            try:
                await self._take_over(record, assigned, notice, f"Moved, with {format_resources(new.resources)}.")
            finally:
                await self._retire(old)
            saved = tuple(name for name in report.saved if name not in skipped)
            return replace(report, saved=saved, skipped=skipped, moved=True)
