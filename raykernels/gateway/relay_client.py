"""Calls to the relay, over a connection that is dialled again whenever it has been lost."""

from __future__ import annotations

import asyncio

from .. import logs
from ..client.discovery import relay
from ..client.discovery.access import Access
from ..client.discovery.clusters import Endpoint
from ..net.connection import Connection, ConnectionLost
from ..wire.calls import Op, R

MAX_OPEN_CALLS = 32
"""The relay hangs up on a peer that has too many calls open."""


class RelayClient:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._connection: Connection | None = None
        self._dialling = asyncio.Lock()
        self._open_calls = asyncio.Semaphore(MAX_OPEN_CALLS)

    @property
    def access(self) -> Access:
        assert self.endpoint.access
        return self.endpoint.access

    async def ask(self, op: Op[R]) -> R:
        async with self._open_calls:
            with logs.ignoring(f"ask the relay {op.wire_name} at the first try", ConnectionLost):
                return await (await self._connected()).call(op)
            return await (await self._connected()).call(op)

    async def _connected(self) -> Connection:
        async with self._dialling:
            if self._connection is None or self._connection.lost.done():
                self._connection = await relay.dial(self.endpoint)
            return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection.close()
