"""The far end of the link: a kernel's clients, present and absent, and what each has still to read."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from ... import config
from ...errors import RayKernelsError
from ...net import blobs
from ...net.connection import Connection, ConnectionLost, Transport
from ...net.rpc import Dispatcher, handler, spawn
from ...net.stream import Stream
from ...net.tasks import within
from ...wire import frames, jupyter
from ...wire.calls import Call, Op, ProtocolError, R, decode, encode
from ...wire.frames import Kind
from ...wire.journal import Entry, Journal, Part
from ...wire.ops import Ended, Event, Leave
from ...wire.session import CALL_CHANNELS, Attach, Attached, Channel, Ledger
from .spill import DiskSpill

log = logging.getLogger(__name__)
MAX_CLIENTS = 64
FORGET_AFTER = 86400
"""How long unread output is kept for a client that is not the owner."""
Held = tuple[Channel, str, jupyter.Message]
"""A client's message that the kernel has not been given yet."""


@dataclass
class _Client:
    ledger: Ledger
    heard: float
    stream: Stream | None = None


class _Saved(Struct):
    acknowledged: dict[int, int]
    received: dict[int, int]
    journals: dict[int, tuple[int, list[Entry]]]


class _Head(Struct):
    iopub_end: int
    clients: dict[str, _Saved]
    held: list[tuple[Channel, str, list[bytes]]]
    version: int = 1


class Clients:
    def __init__(self, actor_name: str, dispatcher: Dispatcher) -> None:
        self.on_message: Callable[[Channel, str, jupyter.Message], None] = lambda channel, client, message: None
        self._name, self._dispatcher = actor_name, dispatcher
        self._loop = asyncio.get_running_loop()
        self._clients: dict[str, _Client] = {}
        self._streams: dict[int, str] = {}
        self._connection: Connection | None = None
        self._connected_at = 0.0
        self._iopub = Journal()
        self._progress = asyncio.Event()
        self.connected = asyncio.Event()
        self.open = False
        dispatcher.add(self)

    def begin(self, caps: config.Journal, start: int = 0) -> None:
        self._iopub = Journal(DiskSpill(), caps.memory, caps.disk, start)
        self._connected_at = self._loop.time()
        self.open = True

    async def stay_connected(self, dial: Callable[[int], Awaitable[Transport]]) -> None:
        """`dial` is told how many attempts in a row have failed."""
        failures = 0
        while True:
            connection = Connection(await dial(failures), tick=4)
            connection.on_data = self._on_data
            try:
                self._connection = connection
                await connection.open(actor=self._name)
            except RayKernelsError:
                failures += 1
                await asyncio.sleep(min(0.05 * failures, 1))
                continue
            failures, self._connected_at = 0, self._loop.time()
            self.connected.set()
            await connection.lost
            self.connected.clear()
            self.hang_up()

    async def call(self, op: Op[R]) -> R:
        """Ask the relay, waiting out its restart."""
        for _ in range(3):
            if await within(30, self.connected) and self._connection:
                try:
                    return await self._connection.call(op)
                except ConnectionLost:
                    await asyncio.sleep(0.1)
        raise ConnectionLost("The kernel's node cannot reach the relay.")

    async def upload(self, name: str, file: IO[bytes]) -> None:
        await blobs.upload(self, name, file, actor=self._name)

    def silence(self, client: str) -> float:
        """For how long we could have heard from `client`, and have not."""
        if not self.connected.is_set():
            return 0
        heard = known.heard if (known := self._clients.get(client)) else 0
        return self._loop.time() - max(heard, self._connected_at)

    def publish(self, message: jupyter.Message, *, bulk: bool = False) -> None:
        if self._clients:
            self._iopub.append(message, bulk=bulk)
            for client in self._clients.values():
                if client.stream:
                    client.stream.wake()

    def send(self, channel: Channel, to: str, parts: jupyter.Message, *, after_output: bool = False) -> None:
        if client := self._clients.get(to):
            client.ledger.journals[channel].append(parts, after=self._iopub.end if after_output else 0)
            if client.stream:
                client.stream.wake()

    def tell(self, event: Event, *, after_output: bool = True) -> None:
        for name, client in self._clients.items():
            if isinstance(event, Ended):
                event = replace(event, shell=client.ledger.received[Channel.SHELL])
            self.send(Channel.SHELL, name, [encode(event)], after_output=after_output)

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
        deadline = self._loop.time() + seconds
        while any(absent_too or self._clients[name].stream for name in self.behind()):
            self._progress.clear()
            if not await within(deadline - self._loop.time(), self._progress):
                return

    def hang_up(self) -> None:
        for number in list(self._streams):
            self._close(number)

    @handler
    async def leave(self, op: Leave, client: str) -> None:
        self._loop.call_later(0.05, self.forget, client)  # once the answer has gone

    def forget_absent(self, owner: str | None) -> None:
        for name in [name for name in self._clients if name != owner and self.silence(name) > FORGET_AFTER]:
            self.forget(name)

    def forget(self, name: str) -> None:
        if name in self._clients:
            if stream := self._clients[name].stream:
                self._close(stream.number)
            del self._clients[name]
            self._trim()

    def _on_data(self, number: int, payload: Part | None) -> None:
        try:
            if payload is None or not self.open:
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
                spawn(self._answer(channel, name, decode(parts[0], Call)))
            elif channel == Channel.IOPUB:
                raise ProtocolError("a message on iopub")
            else:
                jupyter.identities_of(jupyter.check(parts))
                self.on_message(channel, name, parts)
        if session.progressed:
            session.progressed = False
            client.ledger.trim()
            self._trim()

    async def _answer(self, channel: Channel, client: str, call: Call) -> None:
        self.send(channel, client, [encode(await self._dispatcher.answer(call, client))])

    def _trim(self) -> None:
        cursors = (client.ledger.acknowledged[Channel.IOPUB] for client in self._clients.values())
        self._iopub.trim(min(cursors, default=self._iopub.end))
        self._progress.set()

    def _close(self, number: int, tell: bool = True) -> None:
        if (name := self._streams.pop(number, None)) and (stream := self._clients[name].stream):
            self._clients[name].stream = None
            stream.close()
            self._progress.set()
        elif tell and self._connection:
            self._connection.send(frames.prefix(Kind.CLOSE, number))

    def save(self, file: IO[bytes], held: list[Held]) -> None:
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
        write(_Head(self._iopub.end, saved, held))  # type: ignore[arg-type]
        for entries in self._iopub.blocks():
            write(entries)

    def load(self, file: IO[bytes], caps: config.Journal) -> list[Held]:
        def read() -> bytes:
            return file.read(int.from_bytes(file.read(8), "big"))

        head: _Head = decode(read(), _Head)
        self.begin(caps, start=head.iopub_end)
        while data := read():
            for entry in decode(data, list[Entry]):
                self._iopub.add(entry)
        for name, saved in head.clients.items():
            ledger = self._new_ledger()
            ledger.acknowledged, ledger.received = saved.acknowledged, saved.received
            for channel, (end, entries) in saved.journals.items():
                ledger.journals[channel] = Journal(start=end)
                for entry in entries:
                    ledger.journals[channel].add(entry)
            self._clients[name] = _Client(ledger, self._loop.time())
        return [(channel, client, list(message)) for channel, client, message in head.held]
