"""ZMQ sockets on an asyncio loop, with callbacks: a future for each message would double the link's delay."""

from __future__ import annotations

import asyncio
import datetime
import itertools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from ..wire.journal import Part
from ..wire.jupyter import Author
from .tasks import within

# Plain ints: arithmetic on pyzmq's flag enums costs more than sending a message.
_NOBLOCK, _MORE, _EVENTS, _POLLIN = int(zmq.NOBLOCK), int(zmq.SNDMORE), int(zmq.EVENTS), int(zmq.POLLIN)
_COPY_BELOW = 64 * 1024
_TURN = 64
_send: Any = zmq.backend.Socket.send
_receive, _option = zmq.backend.Socket.recv, zmq.backend.Socket.get


def new_socket(kind: int, **options: Any) -> zmq.Socket[bytes]:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
    # This counts only before the first socket, which is when it matters.
    context.set(zmq.MAX_SOCKETS, min(16384, context.get(zmq.SOCKET_LIMIT)))
    socket = context.socket(kind)
    for name, value in {"linger": 0, **options}.items():
        setattr(socket, name, value)
    return socket


def new_author() -> Author:
    return Author(lambda: datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ"))


class AsyncSocket:
    """Calls `on_message` with each multipart message; with `raw`, as zmq.Frames, which carry metadata."""

    def __init__(self, socket: zmq.Socket[bytes], on_message: Callable[[list[Any]], None], raw: bool = False) -> None:
        self.socket, self._on_message, self._raw = socket, on_message, raw
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._scheduled = self._closed = False
        self._loop.add_reader(self._descriptor, self.drain)
        self._schedule()

    def send(self, parts: Sequence[Part | zmq.Frame]) -> None:
        """Queue a message without blocking, or raise `zmq.ZMQError`."""
        try:
            last = len(parts) - 1
            for index, part in enumerate(parts):
                copy = len(part) < _COPY_BELOW and type(part) is not zmq.Frame
                _send(self.socket, part, _NOBLOCK | (_MORE if index < last else 0), copy)
        finally:
            # The descriptor signals edges only, and a send can swallow one.
            self._schedule()

    def drain(self, everything: bool = False) -> None:
        self._scheduled = False
        for _ in itertools.count() if everything else range(_TURN):
            if self._closed or not _option(self.socket, _EVENTS) & _POLLIN:  # type: ignore[operator]
                return
            frames: list[Any] = [_receive(self.socket, _NOBLOCK, False)]
            while frames[-1].more:
                frames.append(_receive(self.socket, _NOBLOCK, False))
            if not self._raw:
                frames = [frame.bytes if len(frame) < _COPY_BELOW else frame.buffer for frame in frames]
            try:
                self._on_message(frames)
            except BaseException:
                self._schedule()
                raise
        self._schedule()  # others get a turn first

    async def disconnected(self, timeout: float) -> None:
        """Wait until ZMQ's own thread has read all that a peer sent before it exited, and has begun to dial again."""
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        noticed = asyncio.Event()
        monitor = self.socket.get_monitor_socket(events, f"inproc://{uuid.uuid4().hex}")
        listening = AsyncSocket(monitor, lambda event: noticed.set())
        try:
            await within(timeout, noticed)
        finally:
            if not self._closed:
                self.socket.disable_monitor()
            listening.close()

    def _schedule(self) -> None:
        if not self._scheduled and not self._closed:
            self._scheduled = True
            self._loop.call_soon(self.drain)

    def close(self, linger: int = 0) -> None:
        if not self._closed:
            self._closed = True
            self._loop.remove_reader(self._descriptor)
            self.socket.close(linger)
