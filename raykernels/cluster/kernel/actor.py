"""The kernel actor: started ahead as a spare, then claimed for one kernel. It is the far end of the link."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from ...errors import AccessDenied, ClusterUnreachable, KernelDied, RayKernelsError
from ...model import KernelInfo
from ...net.connection import CurveTransport, Transport
from ...net.rpc import Dispatcher, handler, rehearse, spawn
from ...net.tasks import within
from ...node.linux import shm
from ...node.supervisor.clients import Clients
from ...node.supervisor.ports import PortService
from ...node.supervisor.process import PrewarmedSlot
from ...policy.admission import resized
from ...policy.capacity import shortfall
from ...sync.service import FileService
from ...units import format_resources
from ...wire import ops
from ...wire.health import Diagnose, Diagnosis, ProbeShm, ShmReport
from ...wire.ops import Cell, Describe, Ended, History, Launch, Restart
from ...wire.service import (
    CanResizeHere,
    CheckResize,
    Claim,
    End,
    Inspect,
    Join,
    Park,
    RelayEndpoint,
    ResizeHere,
    StandBy,
    Status,
    Unused,
    Update,
    WhereIsRelay,
)
from .. import actors, service
from .handover import Handover
from .supervisor import Supervisor
from .watch import Watch

_store_warning = functools.cache(shm.store_warning)


class KernelActor(actors.Served):
    def __init__(self, name: str) -> None:
        self._name = name
        self._ahead = PrewarmedSlot()
        self._supervisor: Supervisor | None = None
        self._relay_endpoint: RelayEndpoint | None = None
        self._relay = actors.Lasting(actors.RELAY)
        self._controller = actors.Lasting(actors.CONTROLLER)
        self._link = Dispatcher()
        self._clients = Clients(name, self._link)
        self.dispatcher = Dispatcher(self)
        actors.run_ahead_of_batch()
        service.leave_if_killed()

    @handler
    async def join(self, op: Join) -> None:
        self._relay_endpoint = op.relay_endpoint
        spawn(self._clients.stay_connected(self._dial))
        asyncio.get_running_loop().call_later(0.002, _store_warning)  # while the relay answers
        if not await within(30, self._clients.connected):
            raise ClusterUnreachable(
                f"A node cannot reach the relay at {op.relay_endpoint.address}. Open that port between the nodes."
            )

    async def _dial(self, failures: int) -> Transport:
        if self._relay_endpoint is None or failures % 10 == 9:
            while True:
                with contextlib.suppress(RayKernelsError):
                    self._relay_endpoint = await self._relay.call(WhereIsRelay(actor=True))
                    break
                await asyncio.sleep(1)
        return CurveTransport(self._relay_endpoint.address, self._relay_endpoint.keys)

    @handler
    async def inspect(self, op: Inspect) -> Status | None:
        return self._supervisor.status() if self._supervisor else None

    @handler
    async def stand_by(self, op: StandBy) -> None:
        if self._supervisor is None:
            self._ahead.greet(op.template)
            for kind in (KernelActor, Orders, Handover, Requests, OwnRequests, FileService, PortService):
                rehearse(kind)
            await self._controller.call(Unused())  # so that the first real call finds the way open

    @handler
    async def claim(self, op: Claim) -> Status | None:
        supervisor = Supervisor(self._name, op.assignment, op.template, self._ahead, self._clients, self._controller)
        supervisor.look_ahead()
        if op.group and op.split:
            if not await supervisor.reservation.exchange(op.group, op.assignment.request.resources, supervisor.label):
                return None
        elif op.group:
            await supervisor.reservation.adopt(op.group)
        elif not await supervisor.reservation.take(
            op.assignment.request.resources, supervisor.label, from_batch=op.from_batch
        ):
            return None
        if op.assignment.request.isolation == "node":
            from . import single_use  # few need it, and a start with no spare waits for every import

            await single_use.take_node(op.assignment)
        self._supervisor = supervisor
        self.dispatcher.add(Orders(supervisor))
        self.dispatcher.add(Handover(supervisor))
        for part in (Requests(supervisor), supervisor.files, supervisor.ports):
            self._link.add(part)
        supervisor.inside.add(OwnRequests(supervisor))
        if not op.restoring:
            self._clients.begin(op.assignment.config.journal)
        Watch(supervisor)
        return supervisor.status()


class Orders:
    """From the controller."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @handler
    async def update(self, op: Update) -> None:
        self._supervisor.assignment = op.assignment

    @handler
    async def history(self, op: History) -> list[Cell]:
        return self._supervisor.cells.history.cells()

    @handler
    async def park(self, op: Park) -> Status:
        await self._supervisor.park("CPU")
        return self._supervisor.status()

    @handler
    async def can_resize(self, op: CanResizeHere) -> bool:
        supervisor, new = self._supervisor, op.request.resources
        had, has = supervisor.request.resources.get("GPU", 0), new.get("GPU", 0)
        # A process that has opened its GPUs never sees others, and two fractions may lie on two GPUs.
        if had != has and (
            (had and has and (had % 1 or has % 1)) or supervisor.cells.busy or await supervisor.gpu_used()
        ):
            return False
        return supervisor.reservation.can_shrink(new)

    @handler
    async def resize(self, op: ResizeHere) -> bool:
        supervisor, new = self._supervisor, op.request.resources
        async with supervisor.lock:
            more = shortfall(new, supervisor.reservation.holding)
            if not await supervisor.reservation.take(more, supervisor.label, from_batch=op.from_batch):
                return False
            supervisor.assignment = replace(supervisor.assignment, request=op.request)
            await supervisor.reservation.shrink(new)
            applied = spawn(supervisor.apply_grant())  # it waits behind a running cell, and before later ones
            if not supervisor.cells.busy:
                await applied
            supervisor.cells.resources = True
            supervisor.cells.release()
        supervisor.changed()
        return True

    @handler
    async def end(self, op: End) -> None:
        supervisor = self._supervisor
        if supervisor.assignment.owner and op.after_cells:
            supervisor.clients.forget(supervisor.assignment.owner)
        if op.after_cells and supervisor.idle_since is None and supervisor.process:
            spawn(self._end_later(op.reason))
        else:
            await supervisor.end(op.reason, expected=op.expected)

    async def _end_later(self, reason: str) -> None:
        while self._supervisor.cells.busy or self._supervisor.cells.waiting:
            await self._supervisor.cells.idle.wait()
            await asyncio.sleep(0.1)
        await self._supervisor.end(reason, expected=True)


class Described:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @handler
    async def describe(self, op: Describe) -> KernelInfo:
        if self._supervisor.meter:
            self._supervisor.meter.read()
        return self._supervisor.info()

    async def _restart(self) -> KernelInfo:
        supervisor = self._supervisor
        async with supervisor.lock:
            if supervisor.over.is_set() or supervisor.launch is None or supervisor.frozen:
                raise KernelDied(f"The kernel cannot restart now: {supervisor.reason or 'it is starting or moving'}.")
            supervisor.look_ahead()
            await supervisor.stop_process()
            supervisor.cells.ended(Ended("it was restarted", restarted=True, expected=True))
            supervisor.reason = None
            return await self._launch(supervisor.launch, "Restarted.")

    async def _launch(self, launch: Launch, story: str) -> KernelInfo:
        supervisor = self._supervisor
        try:
            supervisor.cells.serve(await supervisor.start_process(launch))
        except RayKernelsError as error:
            spawn(supervisor.end(str(error).rstrip("."), expected=True))
            raise
        asyncio.get_running_loop().call_later(0 if supervisor.reservation.borrowed else 0.1, supervisor.changed, story)
        return supervisor.info()


class Requests(Described):
    """From clients, over the link."""

    @handler
    async def launch(self, op: Launch) -> KernelInfo:
        async with self._supervisor.lock:
            if self._supervisor.launch is not None:
                return self._supervisor.info()
            if warning := _store_warning():
                self._supervisor.notice(warning)
            return await self._launch(op, "Started.")

    @handler
    async def history(self, op: ops.MarkedHistory, client: str) -> list[Cell]:
        return self._supervisor.cells.marked_history(client)

    @handler
    async def restart(self, op: Restart) -> KernelInfo:
        return await self._restart()


class OwnRequests(Described):
    """From code in the kernel, about that kernel. It may ask no more than its owner could."""

    @property
    def _id(self) -> str:
        return self._supervisor.assignment.info.id

    def _refuse_holders(self) -> None:
        if self._supervisor.request.grant:
            raise AccessDenied("A user's credential does not allow examining the cluster. Ask its operator.")

    @handler
    async def history(self, op: History) -> list[Cell]:
        return self._supervisor.cells.history.cells()

    @handler
    async def detach(self, op: ops.Detach) -> None:
        await self._supervisor.controller.call(ops.DetachKernel(self._id))

    @handler
    async def probe(self, op: ProbeShm) -> ShmReport:
        self._refuse_holders()
        return await self._supervisor.controller.call(op)

    @handler
    async def diagnose(self, op: Diagnose) -> Diagnosis:
        self._refuse_holders()
        return await self._supervisor.controller.call(op)

    @handler
    async def restart(self, op: Restart) -> KernelInfo:
        spawn(self._after_cell(self._restart))
        return self._supervisor.info()

    @handler
    async def stop(self, op: ops.Stop) -> None:
        spawn(self._after_cell(lambda: self._supervisor.end("it stopped itself", expected=True)))

    async def _after_cell(self, then: Callable[[], Awaitable[object]]) -> None:
        await within(2, self._supervisor.cells.idle)
        await then()

    @handler
    async def resize(self, op: ops.Resize) -> list[str]:
        supervisor = self._supervisor
        wanted = resized(supervisor.request, op.resources, op.label_selector, supervisor.assignment.config).resources
        await supervisor.controller.call(CheckResize(self._id, op.resources, op.label_selector))
        spawn(self._resize(op, format_resources(wanted)))
        return supervisor.cells.recall()

    async def _resize(self, op: ops.Resize, wanted: str) -> None:
        supervisor = self._supervisor
        await supervisor.cells.idle.wait()
        waiting = asyncio.get_running_loop().call_later(2, supervisor.notice, f"Waiting to resize to {wanted}.")
        try:
            await supervisor.controller.call(ops.ResizeKernel(self._id, op.resources, op.label_selector, op.force))
            supervisor.notice(f"Resized to {wanted}.")
        except RayKernelsError as error:
            supervisor.notice(f"The kernel was not resized, and goes on as it was. {error}")
        finally:
            waiting.cancel()
            if not supervisor.frozen:
                supervisor.cells.serve(supervisor.process)
