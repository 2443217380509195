"""A kernel actor's slots. An actor of one kernel and a shared one are the same code, with one slot or many."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec import Raw

from ...net.rpc import Dispatcher, handler
from ...net.tasks import Changes, TaskGroup
from ...node.supervisor.confinement import RayNode
from ...wire.calls import encode
from ...wire.service import Join, Principal, Status
from ...wire.slots import Answer, AwaitSlot, CloseSlot, InSlot, InspectSlots
from .spare import Spare

if TYPE_CHECKING:
    from ..backend import Backend


class Slots:
    """`is_lean` says whether the actor's process has stayed small enough to be used again."""

    def __init__(self, backend: Backend, ray: RayNode, is_lean: Callable[[], bool]) -> None:
        self._backend, self._ray, self._is_lean = backend, ray, is_lean
        self.spares: dict[str, Spare] = {}
        self._calls: dict[str, TaskGroup] = {}
        self._is_named = False
        """Whether a caller may have learnt this actor's name, and could kill a later kernel by it."""
        self._changes = Changes()
        self.dispatcher = Dispatcher(self)

    @handler
    async def in_slot(self, op: InSlot, principal: Principal) -> Answer | None:
        if op.call.name == Join.wire_name and op.slot not in self.spares:
            self.spares[op.slot] = Spare(op.slot, self._backend, self._ray, lambda: self._forget(op.slot))
            self._calls[op.slot] = TaskGroup()
        if (spare := self.spares.get(op.slot)) is None:
            return None
        answering = self._calls[op.slot].spawn(spare.dispatcher.answer(op.call, principal))
        await asyncio.wait([answering])
        return None if answering.cancelled() else Answer(Raw(encode(answering.result())))

    def _forget(self, slot: str) -> None:
        if spare := self.spares.pop(slot, None):
            self._is_named |= spare.is_named
            del self._calls[slot]
            self._changes.notify()

    @handler
    async def await_slot(self, op: AwaitSlot) -> bool:
        await self._changes.until(lambda: op.slot not in self.spares)
        return not self._is_named and self._is_lean()

    @handler
    async def close_slot(self, op: CloseSlot) -> None:
        if spare := self.spares.get(op.slot):
            self._calls[op.slot].cancel()
            spare.abort()

    @handler
    async def inspect(self, op: InspectSlots) -> dict[str, Status | None]:
        self._is_named = True
        return {slot: spare.supervisor.status() if spare.supervisor else None for slot, spare in self.spares.items()}
