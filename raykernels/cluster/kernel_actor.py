"""The kernel actor: started ahead as a spare, then claimed for one kernel. It is the far end of the link."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from ..errors import AccessDenied, ClusterUnreachable, KernelDied, RayKernelsError
from ..model import KernelInfo
from ..net.connection import Carrier, CurveCarrier
from ..net.rpc import Dispatcher, handler, rehearse, spawn, within
from ..node import shm
from ..node.clients import Clients
from ..node.files import FileService
from ..node.ports import PortService
from ..node.process import Ahead
from ..policy.admission import resized
from ..policy.capacity import shortfall
from ..units import format_resources
from ..wire import ops
from ..wire.health import Diagnose, Diagnosis, ProbeShm, ShmReport
from ..wire.ops import Cell, Describe, Ended, History, Launch, Restart
from . import actors, service
from .handover import Handover
from .ops import (
    CanResizeHere,
    CheckResize,
    Claim,
    Door,
    End,
    Inspect,
    Join,
    Park,
    ResizeHere,
    StandBy,
    Status,
    Unused,
    Update,
    WhereIsRelay,
)
from .tenant import Tenant
from .watch import Watch

_store_warning = functools.cache(shm.store_warning)


class KernelActor(actors.Served):
    def __init__(self, name: str) -> None:
        self._name = name
        self._ahead = Ahead()
        self._tenant: Tenant | None = None
        self._door: Door | None = None
        self._relay = actors.Lasting(actors.RELAY)
        self._controller = actors.Lasting(actors.CONTROLLER)
        self._link = Dispatcher()
        self._clients = Clients(name, self._link)
        self.dispatcher = Dispatcher(self)
        actors.run_ahead_of_batch()
        service.leave_if_killed()

    @handler
    async def join(self, op: Join) -> None:
        self._door = op.door
        spawn(self._clients.stay_connected(self._dial))
        asyncio.get_running_loop().call_later(0.002, _store_warning)  # while the relay answers
        if not await within(30, self._clients.connected):
            raise ClusterUnreachable(
                f"A node cannot reach the relay at {op.door.address}. Open that port between the nodes."
            )

    async def _dial(self, failures: int) -> Carrier:
        if self._door is None or failures % 10 == 9:
            while True:
                with contextlib.suppress(RayKernelsError):
                    self._door = await self._relay.call(WhereIsRelay(actor=True))
                    break
                await asyncio.sleep(1)
        return CurveCarrier(self._door.address, self._door.keys)

    @handler
    async def inspect(self, op: Inspect) -> Status | None:
        return self._tenant.status() if self._tenant else None

    @handler
    async def stand_by(self, op: StandBy) -> None:
        if self._tenant is None:
            self._ahead.greet(op.template)
            for kind in (KernelActor, Orders, Handover, Requests, OwnRequests, FileService, PortService):
                rehearse(kind)
            await self._controller.call(Unused())  # so that the first real call finds the way open

    @handler
    async def claim(self, op: Claim) -> Status | None:
        tenant = Tenant(self._name, op.seat, op.template, self._ahead, self._clients, self._controller)
        tenant.look_ahead()
        if op.group and op.split:
            if not await tenant.reservation.exchange(op.group, op.seat.request.resources, tenant.label):
                return None
        elif op.group:
            await tenant.reservation.adopt(op.group)
        elif not await tenant.reservation.take(op.seat.request.resources, tenant.label, from_batch=op.from_batch):
            return None
        if op.seat.request.isolation == "node":
            from . import single_use  # few need it, and a start with no spare waits for every import

            await single_use.take_node(op.seat)
        self._tenant = tenant
        self.dispatcher.add(Orders(tenant))
        self.dispatcher.add(Handover(tenant))
        for part in (Requests(tenant), tenant.files, tenant.ports):
            self._link.add(part)
        tenant.inside.add(OwnRequests(tenant))
        if not op.restoring:
            self._clients.begin(op.seat.config.journal)
        Watch(tenant)
        return tenant.status()


class Orders:
    """From the controller."""

    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant

    @handler
    async def update(self, op: Update) -> None:
        self._tenant.seat = op.seat

    @handler
    async def history(self, op: History) -> list[Cell]:
        return self._tenant.cells.history.cells()

    @handler
    async def park(self, op: Park) -> Status:
        await self._tenant.park("CPU")
        return self._tenant.status()

    @handler
    async def can_resize(self, op: CanResizeHere) -> bool:
        tenant, new = self._tenant, op.request.resources
        had, has = tenant.request.resources.get("GPU", 0), new.get("GPU", 0)
        # A process that has opened its GPUs never sees others, and two fractions may lie on two GPUs.
        if had != has and ((had and has and (had % 1 or has % 1)) or tenant.cells.busy or await tenant.gpu_used()):
            return False
        return tenant.reservation.can_shrink(new)

    @handler
    async def resize(self, op: ResizeHere) -> bool:
        tenant, new = self._tenant, op.request.resources
        async with tenant.lock:
            more = shortfall(new, tenant.reservation.holding)
            if not await tenant.reservation.take(more, tenant.label, from_batch=op.from_batch):
                return False
            tenant.seat = replace(tenant.seat, request=op.request)
            await tenant.reservation.shrink(new)
            applied = spawn(tenant.apply_grant())  # it waits behind a running cell, and before later ones
            if not tenant.cells.busy:
                await applied
            tenant.cells.resources = True
            tenant.cells.release()
        tenant.changed()
        return True

    @handler
    async def end(self, op: End) -> None:
        tenant = self._tenant
        if tenant.seat.owner and op.after_cells:
            tenant.clients.forget(tenant.seat.owner)
        if op.after_cells and tenant.idle_since is None and tenant.process:
            spawn(self._end_later(op.reason))
        else:
            await tenant.end(op.reason, expected=op.expected)

    async def _end_later(self, reason: str) -> None:
        while self._tenant.cells.busy or self._tenant.cells.waiting:
            await self._tenant.cells.idle.wait()
            await asyncio.sleep(0.1)
        await self._tenant.end(reason, expected=True)


class Described:
    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant

    @handler
    async def describe(self, op: Describe) -> KernelInfo:
        if self._tenant.meter:
            self._tenant.meter.read()
        return self._tenant.info()

    async def _restart(self) -> KernelInfo:
        tenant = self._tenant
        async with tenant.lock:
            if tenant.over.is_set() or tenant.launch is None or tenant.frozen:
                raise KernelDied(f"The kernel cannot restart now: {tenant.reason or 'it is starting or moving'}.")
            tenant.look_ahead()
            await tenant.stop_process()
            tenant.cells.ended(Ended("it was restarted", restarted=True, expected=True))
            tenant.reason = None
            return await self._launch(tenant.launch, "Restarted.")

    async def _launch(self, launch: Launch, story: str) -> KernelInfo:
        tenant = self._tenant
        try:
            tenant.cells.serve(await tenant.start_process(launch))
        except RayKernelsError as error:
            spawn(tenant.end(str(error).rstrip("."), expected=True))
            raise
        asyncio.get_running_loop().call_later(0 if tenant.reservation.borrowed else 0.1, tenant.changed, story)
        return tenant.info()


class Requests(Described):
    """From clients, over the link."""

    @handler
    async def launch(self, op: Launch) -> KernelInfo:
        async with self._tenant.lock:
            if self._tenant.launch is not None:
                return self._tenant.info()
            if warning := _store_warning():
                self._tenant.notice(warning)
            return await self._launch(op, "Started.")

    @handler
    async def history(self, op: ops.MarkedHistory, client: str) -> list[Cell]:
        return self._tenant.cells.marked_history(client)

    @handler
    async def restart(self, op: Restart) -> KernelInfo:
        return await self._restart()


class OwnRequests(Described):
    """From code in the kernel, about that kernel. It may ask no more than its owner could."""

    @property
    def _id(self) -> str:
        return self._tenant.seat.info.id

    def _refuse_holders(self) -> None:
        if self._tenant.request.grant:
            raise AccessDenied("A user's credential does not allow examining the cluster. Ask its operator.")

    @handler
    async def history(self, op: History) -> list[Cell]:
        return self._tenant.cells.history.cells()

    @handler
    async def detach(self, op: ops.Detach) -> None:
        await self._tenant.controller.call(ops.DetachKernel(self._id))

    @handler
    async def probe(self, op: ProbeShm) -> ShmReport:
        self._refuse_holders()
        return await self._tenant.controller.call(op)

    @handler
    async def diagnose(self, op: Diagnose) -> Diagnosis:
        self._refuse_holders()
        return await self._tenant.controller.call(op)

    @handler
    async def restart(self, op: Restart) -> KernelInfo:
        spawn(self._after_cell(self._restart))
        return self._tenant.info()

    @handler
    async def stop(self, op: ops.Stop) -> None:
        spawn(self._after_cell(lambda: self._tenant.end("it stopped itself", expected=True)))

    async def _after_cell(self, then: Callable[[], Awaitable[object]]) -> None:
        await within(2, self._tenant.cells.idle)
        await then()

    @handler
    async def resize(self, op: ops.Resize) -> list[str]:
        tenant = self._tenant
        wanted = resized(tenant.request, op.resources, op.label_selector, tenant.seat.config).resources
        await tenant.controller.call(CheckResize(self._id, op.resources, op.label_selector))
        spawn(self._resize(op, format_resources(wanted)))
        return tenant.cells.recall()

    async def _resize(self, op: ops.Resize, wanted: str) -> None:
        tenant = self._tenant
        await tenant.cells.idle.wait()
        waiting = asyncio.get_running_loop().call_later(2, tenant.notice, f"Waiting to resize to {wanted}.")
        try:
            await tenant.controller.call(ops.ResizeKernel(self._id, op.resources, op.label_selector, op.force))
            tenant.notice(f"Resized to {wanted}.")
        except RayKernelsError as error:
            tenant.notice(f"The kernel was not resized, and goes on as it was. {error}")
        finally:
            waiting.cancel()
            if not tenant.frozen:
                tenant.cells.serve(tenant.process)
