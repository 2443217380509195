"""Calling one slot of a kernel actor as if it were an actor of its own."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Awaitable, Callable

from .. import logs
from ..errors import InvalidRequest
from ..net.rpc import ActorDied
from ..net.tasks import TaskGroup, limited
from ..wire.calls import Call, Failure, Return, decode
from ..wire.service import Principal
from ..wire.slots import SEPARATOR, AwaitSlot, CloseSlot, InSlot, InspectSlots, actor_of
from .handles import Handle

MAX_SLOTS = 64
CLOSE_WITHIN = 20
_CLOSED = "Its supervisor has closed."


class Host:
    """A kernel actor, and those of its slots that are open."""

    def __init__(self, actor: Handle, tasks: TaskGroup) -> None:
        self.actor, self.tasks = actor, tasks
        self.slots: set[str] = set()
        self.shared_by: str | None = None
        """If it is shared: the namespace whose kernels it may have, or `*` for any."""
        self.is_reusable = False

    def slot(self, name: str | None = None) -> Slot:
        """Return the handle of a slot. A new one, without a `name`, is made in the actor by its `Join`."""
        name = name or f"{self.actor.name}{SEPARATOR}{uuid.uuid4().hex[:8]}"
        self.slots.add(name)
        return Slot(self, name)


class Slot(Handle):
    def __init__(self, host: Host, name: str) -> None:
        self.host, self.name = host, name
        self._closing: asyncio.Task[ActorDied] | None = None

    async def forward(self, call: Call, principal: Principal) -> Return | Failure:
        if (answer := await self.host.actor.call(InSlot(self.name, call))) is None:
            raise ActorDied(_CLOSED)
        return decode(answer.exchange, Return | Failure)

    async def death(self) -> ActorDied:
        async def wait() -> ActorDied:
            host = self.host
            try:
                host.is_reusable = await host.actor.call(AwaitSlot(self.name))
                return ActorDied(_CLOSED)
            except ActorDied:
                pass
            # Ray also fails a call to an actor that is only out of reach for a moment.
            dying = host.tasks.spawn(host.actor.death())
            try:
                while not (await asyncio.wait([dying], timeout=1))[0]:
                    with logs.ignoring(f"follow the slot {self.name}", ActorDied):
                        await host.actor.call(AwaitSlot(self.name))
                        return ActorDied(_CLOSED)
                return dying.result()
            finally:
                host.is_reusable = False
                dying.cancel()

        self._closing = self._closing or self.host.tasks.spawn(wait())
        return await asyncio.shield(self._closing)

    def kill(self) -> None:
        async def close() -> None:
            try:
                await limited(CLOSE_WITHIN, self.host.actor.call(CloseSlot(self.name)))
            except asyncio.TimeoutError:  # then it serves none of its other kernels either
                self.host.actor.kill()

        if self.host.shared_by:
            self.host.tasks.spawn(close())
        elif self.name in self.host.slots:  # otherwise the actor has gone on to another kernel
            self.host.actor.kill()


async def slots_of(actor: Handle, tasks: TaskGroup) -> list[Handle]:
    """Return the slots of an actor that an earlier controller made. One of release 0.1 stands for its one kernel."""
    try:
        names = await actor.call(InspectSlots())
    except InvalidRequest:
        return [actor]
    host = Host(actor, tasks)
    host.shared_by = "?" if len(names) > 1 else None  # it is not known whose it is, so it gets no more kernels
    return [host.slot(name) for name in names]


async def find(name: str, find_actor: Callable[[str], Awaitable[Handle | None]], tasks: TaskGroup) -> Handle | None:
    actor = await find_actor(actor_of(name))
    return Host(actor, tasks).slot(name) if actor and actor.name != name else actor
