"""A supervisor's part in a private Ray: keeping its kernel's workers, or being one of them.

A worker is a sandboxed kernel whose process runs a raylet. The code in the kernel says how many it wants, and is not
trusted: the controller judges each worker as it would any request of that kernel's user.
"""

from __future__ import annotations

import asyncio
import itertools
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from ... import logs
from ...errors import InvalidRequest, IsolationUnavailable, KernelDied, RayKernelsError
from ...model import State
from ...net.retry import Backoff
from ...net.rpc import ActorDied, Remote, handler
from ...net.tasks import TaskGroup, limited
from ...policy.admission import check_ray_workers
from ...wire.calls import Failure
from ...wire.ops import Find, Launch, StopKernel
from ...wire.private_ray import AddRayWorker, BeginRay, JoinRay, SetRayWorkers, Workers
from .. import protocol
from ..sandbox import network
from .process import Process
from .ray_network import HEAD, Hub, Interface, Spoke
from .restoring import Restorer
from .supervisor import Supervisor

DIAL_WITHIN = 30
_NO_NETWORK = (
    "Ray workers need sandboxes with networks of their own, and the one on {} has none. Ask the cluster's operator for "
    "nodes with bubblewrap, passt and /dev/net/tun."
)


class Actor(Remote, Protocol):
    async def death(self) -> object: ...


async def _open_interface(process: Process, address: str) -> Interface | None:
    dialer = process.ready.dialer
    descriptor = await asyncio.to_thread(network.interface_in, dialer, address) if dialer else None
    return None if descriptor is None else Interface(descriptor)


@dataclass(eq=False)
class _Slot:
    """One of the workers that a kernel wants. A lost worker's successor takes over its slot."""

    profile: str
    task: asyncio.Task[None] | None = None
    address: str | None = None
    """It is set while the worker's raylet is up."""
    failure: RayKernelsError | None = None


class Head:
    """Answers the kernel's calls about its Ray. `find_actor` gives the handle of a kernel actor, by its name."""

    def __init__(self, supervisor: Supervisor, ip: str, find_actor: Callable[[str], Awaitable[Actor | None]]) -> None:
        self._supervisor, self._ip, self._find_actor = supervisor, ip, find_actor
        self._interface: Interface | None = None
        self._hub: Hub | None = None
        self._slots: list[_Slot] = []
        self._numbers = itertools.cycle(range(2, network.RAY_NETWORK.num_addresses - 1))
        self._beginning = asyncio.Lock()
        self._is_awaited = False
        self._last_notice = ""
        self._tasks = TaskGroup()
        """Its tasks stop workers as they are cancelled, so they go on after the kernel has ended."""

    @handler
    async def begin(self, op: BeginRay) -> str | None:
        async with self._beginning:
            if (process := self._supervisor.process) and not process.has_ray:
                process.has_ray = True
                self._interface = await _open_interface(process, HEAD)
                process.exited.add_done_callback(lambda _: self._close())
        self._end(self._slots)  # they belong to a Ray that was shut down
        return HEAD if self._interface else None

    def _close(self) -> None:
        self._end(self._slots)
        if self._hub:
            self._hub.close()
        if self._interface:
            self._interface.close()
        self._hub = self._interface = None

    @handler
    async def set_workers(self, op: SetRayWorkers) -> Workers:
        supervisor, config = self._supervisor, self._supervisor.assignment.config
        self._is_awaited = op.is_awaited
        profile = op.profile or supervisor.request.profile
        if op.count > sum(slot.profile == profile for slot in self._slots):  # before any worker is ended
            check_ray_workers(supervisor.request, profile, op.count, config)
        self._end([slot for slot in self._slots if slot.address in op.leaving or slot.profile != profile])
        self._slots.sort(key=lambda slot: slot.address is None)
        self._end(self._slots[max(op.count, 0) :])
        if profile and op.count > len(self._slots):
            if self._interface is None:
                raise IsolationUnavailable(_NO_NETWORK.format(supervisor.assignment.info.host))
            self._hub = self._hub or Hub(self._interface, self._ip, self._variables())
            while len(self._slots) < op.count:
                self._slots.append(slot := _Slot(profile))
                slot.task = self._tasks.spawn(self._keep(slot, self._hub, f"{HEAD}:{op.gcs_port}"))
        failure = next((Failure.of(0, slot.failure) for slot in self._slots if slot.failure), None)
        return Workers([slot.address for slot in self._slots if slot.address], failure, config.sandbox.ray_worker_idle)

    def _variables(self) -> dict[str, str]:
        """The variables that a worker has from the kernel. They hold secrets, and so pass through no Ray call."""
        assert self._supervisor.launch
        return {"RAY_AUTH_TOKEN": self._supervisor.host.confinement.private_token, **self._supervisor.launch.env}

    def _end(self, slots: list[_Slot]) -> None:
        for slot in list(slots):
            self._slots.remove(slot)
            if slot.task:
                slot.task.cancel()

    def _say(self, text: str, *, good: bool = False) -> None:
        """Tell the user, unless another worker has just had the same to say."""
        if text != self._last_notice:
            self._last_notice = text
            self._supervisor.clients.notice(text, good=good)

    async def _keep(self, slot: _Slot, hub: Hub, gcs: str) -> None:
        backoff = Backoff(f"start a Ray worker of the kernel {self._supervisor.id}", 2, 60)
        while True:
            worker = uuid.uuid4().hex
            hub.add(address := str(network.RAY_NETWORK[next(self._numbers)]))
            try:
                actor = await self._place(worker, slot.profile)
                await actor.call(JoinRay(hub.endpoint, hub.key, address, gcs))
                slot.address, slot.failure = address, None
                backoff.reset()
                await actor.death()
                slot.address = None
                await self._tell_of_loss(worker)
            except ActorDied:
                await self._tell_of_loss(worker)
            except RayKernelsError as error:
                slot.failure = error
                if not self._is_awaited:
                    self._say(f"A Ray worker could not be started, and that will be tried again. {error}")
            finally:
                self._tasks.spawn(self._stop(worker, hub, address))
            await backoff.wait(slot.failure or "it was lost")

    async def _place(self, worker: str, profile: str) -> Actor:
        """Ask for a worker, and return its actor once it has one."""
        seen: tuple[State, str | None] = (State.pending, None)
        while True:
            found = await self._supervisor.controller.call(AddRayWorker(self._supervisor.id, worker, profile, seen))
            if found.actor and (actor := await self._find_actor(found.actor)):
                return actor
            if found.actor or found.info.state == State.dead:
                raise KernelDied(f"The Ray worker {found.info.name} ended before it joined: {found.info.reason}.")
            seen = found.info.state, found.info.reason
            if found.info.reason:
                self._say(f"A Ray worker has yet to start. {found.info.reason}", good=True)

    async def _tell_of_loss(self, worker: str) -> None:
        async def ended() -> str:
            info = await self._supervisor.controller.call(Find(self._supervisor.request.namespace, worker))
            if info.state != State.dead:  # the controller is about to hear of it too
                raise KernelDied("A Ray worker was lost.")
            return f"The Ray worker {info.name} was lost: {info.reason}."

        try:
            text = await Backoff("learn why a Ray worker was lost", 0.1, timeout=5).retry(ended, KernelDied)
        except RayKernelsError:
            text = "A Ray worker was lost."
        self._last_notice = ""
        self._say(f"{text} It is being replaced. Ray runs its tasks again, if they have retries left.")

    async def _stop(self, worker: str, hub: Hub, address: str) -> None:
        with logs.ignoring(f"stop the Ray worker {worker}", RayKernelsError):
            await self._supervisor.controller.call(StopKernel(worker, "its Ray no longer needs it", incarnation=1))
        hub.remove(address)  # only now, so that its raylet can say that it leaves


class Worker:
    """Makes a new kernel a worker of another's Ray."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    @handler
    async def join(self, op: JoinRay) -> None:
        spoke = Spoke(op.endpoint, op.key, op.address)
        try:
            await self._supervisor.run(self._join(op, spoke))
        except BaseException:
            spoke.close()
            raise

    async def _join(self, op: JoinRay, spoke: Spoke) -> None:
        supervisor, host = self._supervisor, self._supervisor.assignment.info.host
        try:
            variables = await limited(DIAL_WITHIN, spoke.variables)
        except asyncio.TimeoutError:
            raise InvalidRequest(
                f"The node {host} cannot reach the kernel's actor at {op.endpoint}. Ask the cluster's operator to "
                "open the ports between the nodes."
            ) from None
        await supervisor.start(Launch(variables), Restorer(supervisor).launch)
        if (process := supervisor.process) is None:
            raise supervisor.died()
        if (interface := await _open_interface(process, op.address)) is None:
            raise IsolationUnavailable(_NO_NETWORK.format(host))
        spoke.attach(interface)
        process.has_ray = True
        answer = await process.ask(protocol.REQUEST, {"op": "join_ray", "gcs": op.gcs, "address": op.address})
        if answer.get("status") != "ok":
            raise InvalidRequest(f"A Ray worker on {host} could not join: {str(answer.get('evalue'))[:1000]}")

        def end(exited: object) -> None:
            spoke.close()
            supervisor.begin_ending("it was restarted, which ends a Ray worker", expected=True)

        process.exited.add_done_callback(end)
