"""The near end of the link: stays attached to one kernel, through lost connections and changes of actor."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import uuid
from typing import Protocol

from ...errors import ClusterUnreachable, KernelDied, KernelNotFound, RayKernelsError
from ...model import KernelInfo, LinkInfo, Request, State
from ...net.connection import Connection, ConnectionLost
from ...net.rpc import Caller, spawn
from ...net.stream import Stream
from ...net.tasks import within
from ...wire import frames
from ...wire.calls import Failure, Op, R, Return, decode, encode
from ...wire.frames import Kind
from ...wire.journal import Part
from ...wire.ops import Connect, Owner
from ...wire.session import CALL_CHANNELS, Attach, Attached, Channel, Delivery, Ledger
from ..discovery import relay
from ..discovery.clusters import Endpoint

PING_EVERY = 10


class Listener(Protocol):
    def on_info(self, info: KernelInfo) -> None:
        """What the controller says of the kernel, whenever we have no stream to it."""

    def on_attached(self, *, new_actor: bool, forgotten: bool) -> None: ...
    def on_delivery(self, delivery: Delivery) -> None: ...
    def on_gone(self, error: RayKernelsError, info: KernelInfo | None = None) -> None:
        """The kernel is dead, never started, or may not be reached with this key."""


class Link:
    def __init__(self, endpoint: Endpoint, kernel_id: str, listener: Listener, timeout: float) -> None:
        self.endpoint, self.kernel_id, self.client = endpoint, kernel_id, uuid.uuid4().hex[:16]
        self._listener, self.timeout = listener, timeout
        self._loop = asyncio.get_running_loop()
        self.ledger = Ledger()
        self.stream: Stream | None = None
        self.down_since: float | None = None
        self.problem = ""
        self.mend = True
        self._connection: Connection | None = None
        self._connected = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._caller = Caller()
        self.actor: str | None = None
        self.incarnation = self._bytes = self._plain_bytes = self._reconnects = 0
        self._round_trip: float | None = None
        self._ping_every = min(PING_EVERY, timeout / 4)

    def open(self, request: Request | None = None, owner: Owner | None = None) -> None:
        """Follow the kernel; with `request`, create or revive it first."""
        if self._task:
            self._task.cancel()
        self._forget()
        self.incarnation += bool(request)
        self.mend = True
        self._task = spawn(self._follow(request, owner))

    def _forget(self) -> None:
        self._plain_bytes += self.ledger.plain_bytes
        self.ledger, self.actor, self.stream = Ledger(), None, None

    def close(self) -> None:
        if self._task:
            self._task.cancel()
        if self.stream:
            self.stream.flush(acknowledge=True)
            self.stream.close()
        if self._connection:
            self._connection.close()
        self.stream = None
        self.fail_calls(KernelDied("This kernel was closed."))

    @property
    def dialled(self) -> bool:
        return self._connection is not None

    def fail_calls(self, error: RayKernelsError) -> None:
        self._caller.fail_all(error)

    def info(self) -> LinkInfo:
        connection = self._connection
        return LinkInfo(
            connection.transport.address if connection else "",
            connection.transport.name if connection else "",
            (self.stream and self.stream.session.round_trip) or self._round_trip,
            self._plain_bytes + self.ledger.plain_bytes,
            self._bytes + (connection.bytes if connection else 0),
            self._reconnects,
        )

    def send(self, channel: Channel, parts: list[Part]) -> None:
        self.ledger.journals[channel].append(parts)
        if self.stream:
            self.stream.wake()

    async def call(self, op: Op[R], channel: Channel = Channel.MANAGE) -> R:
        """Ask the kernel's actor."""
        return await self._caller.call(op, lambda call: self.send(channel, [call]))

    async def ask(self, op: Op[R], timeout: float | None = None) -> R:
        """Ask the service, again if the connection is lost meanwhile."""
        while True:
            if self._task is None or self._task.done():
                return await relay.call(self.endpoint, op, mend=False)
            if not await within(max(self.timeout, 60) if timeout is None else timeout, self._connected):
                raise self.unreachable()
            assert self._connection
            with contextlib.suppress(ConnectionLost):
                return await self._connection.call(op)
            await asyncio.sleep(0.05)

    def unreachable(self) -> ClusterUnreachable:
        return ClusterUnreachable(f"The link to {self.endpoint.title} is down. {self.problem} We keep trying.")

    async def _follow(self, request: Request | None, owner: Owner | None) -> None:
        failures, seen = 0, Connect("", "").seen
        while True:
            try:
                connection = await self._dial()
                connected = await connection.call(
                    Connect(self.kernel_id, self.client, request, self.incarnation, owner, seen)
                )
                info, failures, self.mend = connected.info, 0, False  # also if the connection was an old one
                seen = (info.state, info.reason)
                request = request if info.state == State.pending else None
                if info.state == State.dead and not (connected.stream is not None and connected.actor == self.actor):
                    return self._listener.on_gone(KernelDied(f"The kernel {info.name!r} died: {info.reason}."), info)
                if info.state != State.dead:
                    self._listener.on_info(info)
                if connected.stream is not None:
                    await self._converse(connection, connected.stream, connected.actor)
            except ConnectionLost as error:
                self.down_since, self.problem = self.down_since or self._loop.time(), str(error)
                await asyncio.sleep(min(0.02 * 1.5**failures, 0.5 if failures < 60 else 5))
                failures = min(failures + 1, 60)
            except RayKernelsError as error:
                if isinstance(error, KernelNotFound):
                    error = KernelDied("The kernel ended with its cluster, or with the service on it.")
                if isinstance(error, ClusterUnreachable) and self.actor and not self.mend:
                    self.down_since, self.problem = self.down_since or self._loop.time(), str(error)
                    await asyncio.sleep(1)
                    continue
                return self._listener.on_gone(error)

    async def _dial(self) -> Connection:
        if self._connection and not self._connection.lost.done():
            return self._connection
        self._connected.clear()
        connection = await relay.dial(self.endpoint, mend=self.mend)
        if self._connection:
            self._bytes += self._connection.bytes
            self._reconnects += 1
        self._connection, self.mend, self.down_since = connection, False, None
        self._connected.set()
        connection.lost.add_done_callback(lambda _: self._connected.clear() if self._connection is connection else None)
        return connection

    async def _converse(self, connection: Connection, number: int, actor: str | None) -> None:
        """Until the stream closes."""
        closed: asyncio.Future[None] = self._loop.create_future()
        connection.on_data = functools.partial(self._on_data, connection, number, actor, closed)
        attach = Attach(self.client, self.ledger.received if self.actor else None)
        connection.send(frames.prefix(Kind.DATA, number) + encode(attach))
        try:
            either = [closed, connection.lost]
            while not (await asyncio.wait(either, timeout=self._ping_every, return_when=asyncio.FIRST_COMPLETED))[0]:  # type: ignore[type-var]
                if self.stream is None:
                    return
                self.stream.ping()
            if self.stream is None:
                await asyncio.sleep(0.03)  # the actor is handing the kernel over
        finally:
            closed.cancel()
            if self.stream and self.stream.number == number:
                self._round_trip = self.stream.session.round_trip
                self.stream.close()
                self.stream = None

    def _on_data(
        self,
        connection: Connection,
        ours: int,
        actor: str | None,
        closed: asyncio.Future[None],
        number: int,
        payload: Part | None,
    ) -> None:
        if number != ours or closed.done():
            return
        if payload is None:
            closed.set_result(None)
        elif self.stream is None:
            self._attached(connection, number, actor, decode(payload, Attached))
        else:
            session = self.stream.session
            for delivery in self.stream.receive(payload):
                if delivery.channel in CALL_CHANNELS:
                    self._caller.answered(decode(delivery.parts[0], Return | Failure))
                else:
                    self._listener.on_delivery(delivery)
            if session.progressed:
                session.progressed = False
                session.ledger.trim()

    def _attached(self, connection: Connection, number: int, actor: str | None, answer: Attached) -> None:
        known, new_actor = self.actor is not None, actor != self.actor
        if not answer.resumed:
            if known:
                self._forget()
            self.ledger.received[Channel.IOPUB] = answer.iopub
        if known and (new_actor or not answer.resumed):
            self.fail_calls(Moved("The kernel has moved to another actor."))
        self.actor = actor
        self.stream = Stream(connection, number, self.ledger, answer.received)
        self._listener.on_attached(new_actor=new_actor, forgotten=known and not answer.resumed)


class Moved(KernelDied):
    """A call was cut short by a move or by hibernation. The kernel lives."""
