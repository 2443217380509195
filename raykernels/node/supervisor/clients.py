"""The far end of the link: a kernel's clients, present and absent, and what each has still to read."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from ... import config
from ...errors import RayKernelsError
from ...net import blobs
from ...net.connection import Connection, ConnectionLost, Transport
from ...net.retry import Backoff
from ...net.rpc import Dispatcher, handler
from ...net.stream import Stream
from ...net.tasks import Changes, TaskGroup, within
from ...wire import frames, jupyter
from ...wire.calls import Call, Failure, Op, ProtocolError, R, decode, encode, encode_lossy
from ...wire.frames import Kind
from ...wire.journal import Entry, Journal, Part
from ...wire.ops import Ended, Leave, Notice
from ...wire.session import CALL_CHANNELS, Attach, Attached, Channel, Ledger
from .spill import DiskSpill

log = logging.getLogger(__name__)
MAX_CLIENTS = 64
FORGET_AFTER = 86400
"""How long unread output is kept for a client that is not the owner."""
Pending = tuple[Channel, str, jupyter.Message]
"""A client's message that the kernel has not been given yet."""
LOCAL = "(supervisor)"
"""The name under which the supervisor itself sends cells."""


@dataclass
class _Client:
    ledger: Ledger
    heard: float
    stream: Stream | None = None


class _Saved(Struct):
    acknowledged: dict[int, int]
    received: dict[int, int]
    journals: dict[int, tuple[int, list[Entry]]]


class _Head(Struct, rename={"pending": "held"}):
    iopub_end: int
    clients: dict[str, _Saved]
    pending: list[tuple[Channel, str, list[bytes]]]
    version: int = 1
    untold: list[Notice] = []
    """What the kernel lost when it last woke, if no cell has run since."""


def saved_without_clients() -> bytes:
    """Return what `Clients.save` writes for a kernel that has no clients and no output."""
    head = encode(_Head(0, {}, []))
    return len(head).to_bytes(8, "big") + head


class Clients:
    def __init__(self, actor_name: str, dispatcher: Dispatcher) -> None:
        self.on_message: Callable[[Channel, str, jupyter.Message], None] = lambda channel, client, message: None
        self.local: Callable[[Channel, jupyter.Message], None] | None = None
        """Gets all that a client named `LOCAL` would."""
        self.reword: Callable[[str], str] = lambda text: text
        """Gives a notice or an error as this kernel's users are to see it."""
        self._name, self._dispatcher = actor_name, dispatcher
        self._loop = asyncio.get_running_loop()
        self._clients: dict[str, _Client] = {}
        self._streams: dict[int, str] = {}
        self._connection: Connection | None = None
        self._connected_at = 0.0
        self._iopub = Journal()
        self._progress = Changes()
        self._tasks = TaskGroup()
        self._announcements: list[Notice] = []
        self._warning: list[Notice] = []
        self.connected = asyncio.Event()
        self._accepting = False
        dispatcher.add(self)

    def begin(self, caps: config.Journal, start: int = 0) -> None:
        """Begin with no clients and no output."""
        self._iopub = Journal(DiskSpill(), caps.memory, caps.disk, start)
        self._clients.clear()

    def accept(self, accepting: bool) -> None:
        """Say whether clients may attach. If not, those that are attached are disconnected."""
        if accepting and not self._accepting:
            self._connected_at = self._loop.time()
        self._accepting = accepting
        if not accepting:
            self._hang_up()

    def close(self) -> None:
        self._tasks.cancel()
        for client in self._clients.values():
            if client.stream:
                client.stream.flush()
        self._hang_up()
        if self._connection:
            self._connection.close()

    def stay_connected(self, dial: Callable[[int], Awaitable[Transport]]) -> None:
        """Keep a connection to the relay until `close`. `dial` is told how many attempts in a row have failed."""

        async def connect() -> Connection:
            connection = self._connection = Connection(await dial(backoff.failures), tick=4)
            connection.on_data = self._on_data
            await connection.open(actor=self._name)
            return connection

        async def keep() -> None:
            while True:
                connection = await backoff.retry(connect, RayKernelsError)
                backoff.reset()
                self._connected_at = self._loop.time()
                self.connected.set()
                log.info("The connection to the relay was lost: %s", await asyncio.shield(connection.lost))
                self.connected.clear()
                self._hang_up()

        backoff = Backoff("connect to the relay", 0.05)
        self._tasks.spawn(keep())

    async def call(self, op: Op[R]) -> R:
        """Ask the relay, waiting out its restart."""

        async def attempt() -> R:
            if not await within(30, self.connected) or self._connection is None:
                raise ConnectionLost("The kernel's node cannot reach the relay.")
            return await self._connection.call(op)

        return await Backoff(f"ask the relay for {op.wire_name}", 0.1, tries=3).retry(attempt, ConnectionLost)

    async def upload(self, name: str, file: IO[bytes]) -> None:
        await blobs.upload(self, name, file, actor=self._name)

    def silence(self, client: str) -> float:
        """For how many seconds `client` has been silent. Time in which it could not have reached us does not count."""
        if not self.connected.is_set() or not self._accepting:
            return 0
        heard = known.heard if (known := self._clients.get(client)) else 0
        return self._loop.time() - max(heard, self._connected_at)

    def publish(self, message: jupyter.Message, *, bulk: bool = False) -> None:
        if self._clients:
            self._iopub.append(message, bulk=bulk)
            for client in self._clients.values():
                if client.stream:
                    client.stream.wake()
        if self.local:
            self.local(Channel.IOPUB, message)

    def send(self, channel: Channel, to: str, parts: jupyter.Message, *, after_output: bool = False) -> None:
        if to == LOCAL and self.local:
            self.local(channel, parts)
        elif client := self._clients.get(to):
            client.ledger.journals[channel].append(parts, after=self._iopub.end if after_output else 0)
            if client.stream:
                client.stream.wake()

    def received(self) -> dict[str, int]:
        """How far each client's shell messages have come."""
        return {name: client.ledger.received[Channel.SHELL] for name, client in self._clients.items()}

    def tell_ended(self, event: Ended, received: dict[str, int]) -> None:
        for name in self._clients:
            self.send(Channel.SHELL, name, [encode(replace(event, shell=received.get(name, 0)))], after_output=True)

    def notice(self, text: str, *, good: bool = False, progress: bool = False, of_process: bool = False) -> None:
        self.tell(Notice(self.reword(text), good, progress, of_process=of_process))

    def tell(self, notice: Notice) -> None:
        for name in [*self._clients, LOCAL]:
            self.send(Channel.SHELL, name, [encode_lossy(notice)])

    def announce(self, notices: list[Notice]) -> None:
        """Give notices to the known clients, and to each new one until a cell begins."""
        self._announcements += notices
        for notice in notices:
            self.notice(notice.text, good=notice.good)

    def withdraw_announcements(self) -> None:
        self._announcements = []

    def warn(self, text: str) -> None:
        """Give a notice to the known clients, and to each new one for as long as the kernel stays on this actor."""
        if self._warning != [Notice(text)]:
            self._warning = [Notice(text)]
            self.notice(text)

    def let_replies_overtake(self) -> None:
        """After an interrupt, the user wants to know that it stopped more than to see the rest of the flood."""
        for client in self._clients.values():
            client.ledger.overtake = client.ledger.journals[Channel.SHELL].end
            if client.stream:
                client.stream.wake()

    def behind(self) -> list[str]:
        """The clients that have yet to read some output, or the end of a cell."""
        return [
            name
            for name, client in self._clients.items()
            if any(
                client.ledger.acknowledged[channel] < client.ledger.journals[channel].end
                for channel in (Channel.IOPUB, Channel.SHELL)
            )
        ]

    async def drain(self, seconds: float, *, absent_too: bool = False) -> None:
        """Wait until the attached clients, or all, have read their output."""
        await self._progress.until(
            lambda: not any(absent_too or self._clients[name].stream for name in self.behind()), seconds
        )

    def _hang_up(self) -> None:
        for number in list(self._streams):
            self._close(number)

    @handler
    async def leave(self, op: Leave) -> None:
        """`_answer` forgets the client, once this answer is on its way."""

    def forget_absent(self, owner: str | None) -> None:
        for name in [name for name in self._clients if name != owner and self.silence(name) > FORGET_AFTER]:
            log.info("The client %s is forgotten, with its unread output, since it has been away for a day.", name)
            self.forget(name)

    def forget(self, name: str) -> None:
        if name in self._clients:
            if stream := self._clients[name].stream:
                self._close(stream.number)
            del self._clients[name]
            self._trim()

    def _on_data(self, number: int, payload: Part | None) -> None:
        try:
            if payload is None or not self._accepting:
                self._close(number, tell=payload is not None)
            elif number in self._streams:
                self._receive(self._streams[number], payload)
            else:
                self._attach(number, decode(payload, Attach))
        except ProtocolError as error:
            log.warning("A client sent %s, and was disconnected.", error)
            self._close(number)

    def _attach(self, number: int, attach: Attach) -> None:
        assert self._connection
        if not 0 < len(attach.client) <= 64:
            raise ProtocolError("a client name of the wrong length")
        resumed = attach.received is not None and attach.client in self._clients
        if not resumed:
            self.forget(attach.client)
            if len(self._clients) >= MAX_CLIENTS:
                self.forget(min(self._clients, key=lambda name: self._clients[name].heard))
            self._clients[attach.client] = _Client(self._new_ledger(), self._loop.time())
        client = self._clients[attach.client]
        if client.stream:
            self._close(client.stream.number)
        ledger, client.heard = client.ledger, self._loop.time()
        received = attach.received if resumed and attach.received else dict(ledger.acknowledged)
        client.stream = Stream(self._connection, number, ledger, received)
        self._streams[number] = attach.client
        answer = Attached(resumed, ledger.received, ledger.acknowledged[Channel.IOPUB])
        self._connection.send(frames.prefix(Kind.DATA, number) + encode(answer))
        for notice in [] if resumed else [*self._announcements, *self._warning]:
            self.send(Channel.SHELL, attach.client, [encode_lossy(notice)])
        self._trim()

    def _new_ledger(self) -> Ledger:
        ledger = Ledger()
        ledger.journals[Channel.IOPUB] = self._iopub
        ledger.acknowledged[Channel.IOPUB] = self._iopub.end
        return ledger

    def _receive(self, name: str, payload: Part) -> None:
        client = self._clients[name]
        assert client.stream
        client.heard, session = self._loop.time(), client.stream.session
        for channel, parts, _ in client.stream.receive(payload):
            if channel in CALL_CHANNELS:
                self._tasks.spawn(self._answer(channel, name, client, decode(parts[0], Call)))
            elif channel == Channel.IOPUB:
                raise ProtocolError("a message on iopub")
            else:
                jupyter.identities_of(jupyter.check(parts))
                self.on_message(channel, name, parts)
        if session.progressed:
            session.progressed = False
            client.ledger.trim()
            self._trim()

    async def _answer(self, channel: Channel, name: str, client: _Client, call: Call) -> None:
        result = await self._dispatcher.answer(call, name)
        answer = encode(replace(result, message=self.reword(result.message)) if isinstance(result, Failure) else result)
        if self._clients.get(name) is client:  # or it has begun anew, and its calls are numbered anew
            self.send(channel, name, [answer])
            if call.name == Leave.wire_name:
                if client.stream:
                    client.stream.flush()
                self.forget(name)

    def _trim(self) -> None:
        cursors = (client.ledger.acknowledged[Channel.IOPUB] for client in self._clients.values())
        self._iopub.trim(min(cursors, default=self._iopub.end))
        self._progress.notify()

    def _close(self, number: int, tell: bool = True) -> None:
        if (name := self._streams.pop(number, None)) and (stream := self._clients[name].stream):
            self._clients[name].stream = None
            stream.close()
            self._progress.notify()
        elif tell and self._connection:
            self._connection.send(frames.prefix(Kind.CLOSE, number))

    def save(self, file: IO[bytes], pending: list[Pending]) -> None:
        """Write what another actor needs to go on where we stop. Nobody may be attached."""

        def write(value: object) -> None:
            data = encode(value)
            file.write(len(data).to_bytes(8, "big") + data)

        saved = {}
        for name, client in self._clients.items():
            ledger = client.ledger
            journals = {
                channel: (journal.end, [e for block in journal.blocks() for e in block])
                for channel, journal in ledger.journals.items()
                if channel != Channel.IOPUB
            }
            saved[name] = _Saved(ledger.acknowledged, ledger.received, journals)
        untold = [notice for notice in self._announcements if not notice.good][-10:]
        write(_Head(self._iopub.end, saved, pending, untold=untold))  # type: ignore[arg-type]
        for entries in self._iopub.blocks():
            write(entries)

    def load(self, file: IO[bytes], caps: config.Journal) -> list[Pending]:
        """Go on from what `save` wrote, and return the pending messages. Raises `ProtocolError` if it is damaged."""

        def read() -> bytes:
            return file.read(min(int.from_bytes(file.read(8), "big"), size))

        size = os.fstat(file.fileno()).st_size

        head: _Head = decode(read(), _Head)
        self.begin(caps, start=head.iopub_end)
        while data := read():
            for entry in decode(data, list[Entry]):
                self._iopub.add(entry)
        unread = any(saved.acknowledged[Channel.IOPUB] < head.iopub_end for saved in head.clients.values())
        if self._iopub.end != head.iopub_end or (unread and not self._iopub.read(0)):
            raise ProtocolError("output that is cut short")
        for name, saved in head.clients.items():
            ledger = self._new_ledger()
            ledger.acknowledged, ledger.received = saved.acknowledged, saved.received
            for channel, (end, entries) in saved.journals.items():
                ledger.journals[channel] = Journal(start=end)
                for entry in entries:
                    ledger.journals[channel].add(entry)
            self._clients[name] = _Client(ledger, self._loop.time())
        self._announcements = head.untold
        return [(channel, client, list(message)) for channel, client, message in head.pending]
