"""The near end of the link: stays attached to one kernel, through lost connections and changes of actor."""

from __future__ import annotations

import asyncio
import functools
import uuid
from typing import Any, Protocol

from ... import logs
from ...errors import ClusterUnreachable, KernelDied, KernelNotFound, RayKernelsError
from ...model import KernelInfo, LinkInfo, Request, State
from ...net.connection import Connection, ConnectionLost
from ...net.retry import Backoff
from ...net.rpc import Caller
from ...net.stream import Stream
from ...net.tasks import Changes, TaskGroup, aligned
from ...wire import frames
from ...wire.calls import Failure, Op, R, Return, decode, encode
from ...wire.frames import Kind
from ...wire.journal import Part
from ...wire.ops import Connect, Owner
from ...wire.session import CALL_CHANNELS, Attach, Attached, Channel, Delivery, Ledger
from ..discovery import relay
from ..discovery.clusters import Endpoint

PING_EVERY = 10
LOOK_AFTER, LOOK_AT_LEAST = 10, 600
"""When a link that is down first asks Ray whether the relay has moved, and the longest time between two askings."""


class Listener(Protocol):
    def on_info(self, info: KernelInfo) -> None:
        """Called with what the controller says of the kernel, whenever the link has no stream to it."""

    def on_attached(self, *, new_actor: bool, forgotten: bool) -> None: ...
    def on_delivery(self, delivery: Delivery) -> None: ...
    def on_link_change(self) -> None: ...

    def on_bug(self, error: BaseException) -> None: ...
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
        """Whether dialling may ask Ray where the relay is, and start the service if it is not there."""
        self._connection: Connection | None = None
        self._changes = Changes()
        self.progress = Changes()
        """Notified when fewer of this client's messages wait for the kernel, in the journals or in the outbox."""
        self._tasks = TaskGroup(listener.on_bug)
        self._request: Request | None = None
        self._task: asyncio.Task[None] | None = None
        self._looking: asyncio.Task[None] | None = None
        self._caller = Caller()
        self.actor: str | None = None
        self.state = State.pending
        """What the controller last said of the kernel."""
        self.incarnation = self._bytes = self._plain_bytes = self._reconnects = 0
        self._round_trip: float | None = None
        self._ping_every = min(PING_EVERY, timeout / 4)

    def open(self, request: Request | None = None, owner: Owner | None = None) -> None:
        """Follow the kernel. With `request`, create or revive it first."""
        self.stop()
        self._forget()
        self.incarnation += bool(request)
        self._request = request
        self.state, self.mend = State.pending, True
        self._task = self._tasks.spawn(self._follow(owner))
        self._task.add_done_callback(lambda _: self._changes.notify())

    def stop(self) -> None:
        """Stop following the kernel, and hear nothing more from it."""
        if self._task:
            self._task.cancel()
        if self._connection:
            self._connection.on_data = lambda number, payload: None
        if self.stream:
            self.stream.flush(acknowledge=True)
            self.stream.close()
        self.stream = None

    def withdraw_request(self) -> None:
        """Do not ask again for the kernel to be created."""
        self._request = None

    def _forget(self) -> None:
        self._plain_bytes += self.ledger.plain_bytes
        self.ledger, self.actor, self.stream = Ledger(), None, None
        self.progress.notify()

    def close(self) -> None:
        self.stop()
        self._tasks.cancel()
        if self._connection:
            self._connection.close()
        self.fail_calls(KernelDied("This kernel was closed."))

    @property
    def dialled(self) -> bool:
        return self._connection is not None

    @property
    def is_down(self) -> bool:
        return self.down_since is not None or bool(self._connection and self._connection.lost.done())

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
        """Ask the service, again if the connection is lost meanwhile. `timeout` limits each wait for a connection."""

        def following() -> bool:
            return self._task is not None and not self._task.done()

        def connection() -> Connection | None:
            return self._connection if self._connection and not self._connection.lost.done() else None

        timeout = max(self.timeout, 60) if timeout is None else timeout
        while await self._changes.until(lambda: connection() or not following(), timeout):
            if (connected := connection()) is None:
                return await relay.call(self.endpoint, op, mend=False)
            with logs.ignoring(f"ask for {op.wire_name}, and will ask again", ConnectionLost):
                return await connected.call(op)
        raise self.unreachable()

    def unacknowledged(self, channel: Channel) -> int:
        """How many bytes on this channel the kernel's actor has yet to acknowledge."""
        return self.ledger.journals[channel].end - self.ledger.acknowledged[channel]

    def set_backpressure(self, on: bool) -> None:
        """While this is on, output waits on the kernel's node, because a reader here is behind."""
        self.ledger.held = {Channel.IOPUB} if on else set()
        if self.stream and not on:
            self.stream.wake()

    def unreachable(self) -> ClusterUnreachable:
        return ClusterUnreachable(f"The link to {self.endpoint.title} is down. {self.problem} We keep trying.")

    async def _follow(self, owner: Owner | None) -> None:
        seen = Connect("", "").seen
        backoff = Backoff(f"reach the kernel {self.kernel_id}", 0.02, 0.5)
        while True:
            try:
                connection = await self._dial()
                connect = Connect(self.kernel_id, self.client, self._request, self.incarnation, owner, seen)
                connected = await connection.call(connect)
            except KernelNotFound as error:
                # A new controller knows nothing of a kernel that was pending, until its creator has asked again.
                if self.actor is None and backoff.failures < 12 and await backoff.wait(error):
                    continue
                return self._listener.on_gone(
                    KernelDied("The kernel ended with its cluster, or with the service on it.")
                )
            except RayKernelsError as error:
                outage = isinstance(error, ClusterUnreachable) and self.actor and not self.mend
                if not outage and not isinstance(error, ConnectionLost):
                    return self._listener.on_gone(error)
                self.down_since = self.down_since or self._loop.time()
                self.problem = str(error)
                self._listener.on_link_change()
                if self.endpoint.ray and (self._looking is None or self._looking.done()):
                    self._looking = self._tasks.spawn(self._look_for_relay())
                backoff.longest = 0.5 if self._loop.time() < self.down_since + 30 else 5
                await backoff.wait(error)
                continue
            info = connected.info
            self.mend = False  # also if the connection was an old one
            self.down_since = None
            self.incarnation = max(self.incarnation, connected.incarnation)
            self.state, seen = info.state, (info.state, info.reason)
            if info.state != State.pending:
                self._request = None
            if info.state != State.dead:
                self._listener.on_info(info)
            elif connected.stream is None or connected.actor != self.actor:  # otherwise it has last output for us
                return self._listener.on_gone(KernelDied(f"The kernel {info.name!r} died: {info.reason}."), info)
            if connected.stream is None or await self._converse(connection, connected.stream, connected.actor):
                backoff.reset()
            else:  # the controller waits out a hand-over before it answers, so this is rare
                await backoff.wait("its actor did not accept this client")

    async def _look_for_relay(self) -> None:
        """Asking Ray takes a process and seconds of CPU time, so it is done ever more seldom."""
        pause = LOOK_AFTER
        while not await self._changes.until(lambda: self.down_since is None, pause):
            with logs.ignoring("ask Ray where the relay is", RayKernelsError):
                await asyncio.to_thread(self.endpoint.look_again)
            pause = min(3 * pause, LOOK_AT_LEAST)

    async def _dial(self) -> Connection:
        if self._connection and not self._connection.lost.done():
            return self._connection
        if self._connection is None and (ahead := await relay.take_ahead(self.endpoint)):
            self._connection = ahead  # `mend` stays, since the relay may have gone without a word
            self._changes.notify()
            return ahead
        connection = await relay.dial(self.endpoint, mend=self.mend)
        if self._connection:
            self._bytes += self._connection.bytes
            self._reconnects += 1
        self._connection = connection
        self.mend = False
        self.down_since = None
        self._changes.notify()
        self._listener.on_link_change()
        return connection

    async def _converse(self, connection: Connection, number: int, actor: str | None) -> bool:
        """Exchange messages with the actor until the stream closes. Returns whether the actor accepted it."""
        closed: asyncio.Future[None] = self._loop.create_future()
        connection.on_data = functools.partial(self._on_data, connection, number, actor, closed)
        attach = Attach(self.client, self.ledger.received if self.actor else None)
        connection.send(frames.prefix(Kind.DATA, number) + encode(attach))
        try:
            either: list[asyncio.Future[Any]] = [closed, connection.lost]
            while not (await asyncio.wait(either, timeout=aligned(self._ping_every), return_when="FIRST_COMPLETED"))[0]:
                if self.stream is None:
                    break
                self.stream.ping()
            return self.stream is not None
        finally:
            closed.cancel()
            if self.stream and self.stream.number == number:
                self._round_trip = self.stream.session.round_trip
                self.stream.close()
                self.stream = None
            self._listener.on_link_change()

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
                self.progress.notify()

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
        self.progress.notify()
        self._listener.on_attached(new_actor=new_actor, forgotten=known and not answer.resumed)


class Moved(KernelDied):
    """A call was cut short by a move or by hibernation. The kernel lives."""
