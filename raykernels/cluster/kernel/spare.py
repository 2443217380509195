"""One slot of a kernel actor: it starts as a spare, and is claimed for one kernel, which its supervisor then serves."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...errors import ClusterUnreachable, RayKernelsError
from ...net.connection import CurveTransport, Transport
from ...net.retry import Backoff
from ...net.rpc import Dispatcher, handler, prepare_handlers
from ...net.tasks import TaskGroup, within
from ...node.linux import shm
from ...node.supervisor import forks, private_ray
from ...node.supervisor.clients import Clients
from ...node.supervisor.confinement import RayNode
from ...node.supervisor.handlers import ForClients, ForController, ForKernel
from ...node.supervisor.handover import Handover
from ...node.supervisor.host import Host
from ...node.supervisor.live import ForFrontEnds
from ...node.supervisor.ports import PortService
from ...node.supervisor.process import PrewarmedSlot
from ...node.supervisor.supervisor import Supervisor
from ...node.supervisor.unattended import Unattended
from ...node.supervisor.watch import Watch
from ...sync.service import FileService
from ...wire.service import Assignment, Claim, Inspect, Join, RelayEndpoint, StandBy, Status, Unused, WhereIsRelay
from .. import slots
from .reservation import Reservation

if TYPE_CHECKING:
    from ..backend import Backend

_store_warning = functools.cache(shm.store_warning)
_HANDLERS = (ForController, Handover, ForClients, ForFrontEnds, ForKernel, Unattended, FileService, PortService)


class Spare:
    """`on_closed` is called once its kernel has ended, and all that it held is freed."""

    def __init__(self, name: str, backend: Backend, ray: RayNode, on_closed: Callable[[], object]) -> None:
        self._name, self._backend, self._ray, self._on_closed = name, backend, ray, on_closed
        self._slot = PrewarmedSlot()
        self.supervisor: Supervisor | None = None
        self._relay: RelayEndpoint | None = None
        self._is_inspected = False
        self._tasks = TaskGroup()
        self._link = Dispatcher()
        self._clients = Clients(name, self._link)
        self.dispatcher = Dispatcher(self)

    @handler
    async def join(self, op: Join) -> None:
        self._relay = op.relay_endpoint
        self._clients.stay_connected(self._dial)
        asyncio.get_running_loop().call_later(0.002, _store_warning)  # it is slow, so it runs while the relay answers
        if not await within(30, self._clients.connected):
            raise ClusterUnreachable(
                f"A node cannot reach the relay at {self._relay.address}. Open that port between the nodes."
            )

    async def _dial(self, failures: int) -> Transport:
        if self._relay is None or failures % 10 == 9:  # its address may have changed
            ask = functools.partial(self._backend.relay.call, WhereIsRelay(actor=True))
            self._relay = await Backoff("ask where the relay is", 1).retry(ask, RayKernelsError)
        return CurveTransport(self._relay.address, self._relay.keys)

    @handler
    async def inspect(self, op: Inspect) -> Status | None:
        self._is_inspected = True
        return self.supervisor.status(whole=op.whole) if self.supervisor else None

    @property
    def is_named(self) -> bool:
        """Whether a caller may have been told the actor's name."""
        return self._is_inspected or bool(self.supervisor and self.supervisor.is_actor_named)

    @handler
    async def stand_by(self, op: StandBy) -> None:
        if self.supervisor is None:
            self._slot.fill(op.template)
            for kind in _HANDLERS:
                prepare_handlers(kind)
            await self._backend.controller.call(Unused())  # so that the first real call finds the way open

    @handler
    async def claim(self, op: Claim) -> Status | None:
        def make_host(assignment: Callable[[], Assignment]) -> Host:
            return Host(assignment, op.template, self._slot, self._ray, controller)

        controller, request = self._backend.controller, op.assignment.request
        reservation = Reservation(self._backend, self._name, op.assignment.info, names_jobs=not request.grant)
        supervisor = Supervisor(self._name, op, controller, self._clients, reservation, make_host, self._close)
        supervisor.host.prewarm()
        if op.group and op.split:
            if not await reservation.exchange(op.group, request.resources):
                return None
        elif op.group:
            await reservation.adopt(op.group)
        elif not await reservation.take(request.resources, from_batch=op.from_batch):
            return None
        if request.isolation == "node":
            from . import single_use  # few need it, and a start with no spare waits for every import

            await single_use.take_node(op.assignment)
        self.supervisor = supervisor
        self.dispatcher.add(ForController(supervisor))
        self.dispatcher.add(Handover(supervisor))
        self.dispatcher.add(supervisor.unattended)
        for handlers in (
            ForClients(supervisor, _store_warning),
            ForFrontEnds(supervisor),
            forks.Parent(supervisor),
            supervisor.unattended,
            *supervisor.host.services,
        ):
            self._link.add(handlers)
        supervisor.inside.add(ForKernel(supervisor))
        if request.isolation != "process":
            self._serve_private_ray(supervisor)
        supervisor.begin()
        supervisor.tasks.spawn(Watch(supervisor).run())
        return supervisor.status()

    def _serve_private_ray(self, supervisor: Supervisor) -> None:
        if supervisor.request.worker_of:
            self.dispatcher.add(private_ray.Worker(supervisor))
        else:
            find = functools.partial(slots.find, find_actor=self._backend.find_actor, tasks=self._tasks)
            supervisor.inside.add(private_ray.Head(supervisor, self._ray.ip, find))

    def abort(self) -> None:
        """Free everything at once."""
        if self.supervisor:
            self.supervisor.close()
        else:
            self._close()

    def _close(self) -> None:
        self._tasks.cancel()
        self._slot.empty()
        self._clients.close()
        self._on_closed()
