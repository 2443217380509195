"""Runs a `wire.session.Session` on a connection and an event loop, sending its frames when they are due."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from ..wire import frames
from ..wire.frames import Kind
from ..wire.journal import Part
from ..wire.session import Delivery, Ledger, Session
from .connection import Connection


class Stream:
    def __init__(self, connection: Connection, number: int, ledger: Ledger, peer_received: Mapping[int, int]) -> None:
        self.number, self._connection = number, connection
        self.session = Session(ledger, peer_received, frames.prefix(Kind.DATA, number))
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._scheduled = self._closed = False
        self.ping()

    def receive(self, payload: Part) -> list[Delivery]:
        deliveries = self.session.receive(payload, self._loop.time())
        self.wake()
        return deliveries

    def ping(self) -> None:
        self.session.ping(self._loop.time())
        self.wake()

    def wake(self) -> None:
        """Send at the end of this turn of the loop, so that what arrives together leaves together."""
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self.flush)

    def flush(self, acknowledge: bool = False) -> None:
        self._scheduled = False
        if self._closed:
            return
        for frame in self.session.frames(self._loop.time(), acknowledge=acknowledge):
            self._connection.send(frame)
        deadline = self.session.deadline()
        if deadline is not None and (self._timer is None or deadline < self._timer.when()):
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(deadline, self._on_time)

    def _on_time(self) -> None:
        self._timer = None
        self.flush()

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()
        self._connection.send(frames.prefix(Kind.CLOSE, self.number))
