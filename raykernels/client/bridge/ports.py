"""Local ports that lead, over the link, to servers that a kernel started."""

from __future__ import annotations

import asyncio
import contextlib
import os

from ... import logs
from ...errors import InvalidRequest, RayKernelsError
from ...net.rpc import Remote
from ...net.tasks import TaskGroup, limited
from ...wire.ports import PIECE, PortCheck, PortClose, PortConnect, PortRead, PortWrite


class Forwarder:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._servers: dict[int, tuple[int, asyncio.Server]] = {}
        """By local port: the kernel's port, and the listener."""
        self._connections = TaskGroup()
        self._disconnecting = TaskGroup()
        """These outlast `close`, and end when the link does."""

    @property
    def ports(self) -> dict[int, int]:
        """The local port of each port that is forwarded."""
        return {far: local for local, (far, _) in self._servers.items()}

    async def forward(self, port: int, local_port: int = 0) -> str:
        """The loopback address for the kernel's `port`. Asking again gives the same one."""
        _check(port, "The port", 1)
        _check(local_port, "The local port", 0)
        await self._remote.call(PortCheck(port))
        for local, (far, _) in self._servers.items():
            if far == port and local_port in (0, local):
                return f"127.0.0.1:{local}"

        def accepted(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._connections.spawn(self._carry(port, reader, writer))

        try:
            server = await asyncio.start_server(accepted, "127.0.0.1", local_port, limit=PIECE)
        except OSError as error:
            raise InvalidRequest(
                f"Cannot listen on local port {local_port}: {os.strerror(error.errno or 0)}. "
                "Choose another, or leave it out to get a free one."
            ) from None
        local = server.sockets[0].getsockname()[1]
        self._servers[local] = (port, server)
        return f"127.0.0.1:{local}"

    async def close(self) -> None:
        while self._servers:
            self._servers.popitem()[1][1].close()
        await self._connections.close()

    async def _carry(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), logs.ignoring(f"forward port {port}", OSError, RayKernelsError):
            number = await self._remote.call(PortConnect(port))
            sending = self._connections.spawn(self._send(number, reader))
            try:
                while data := await self._remote.call(PortRead(number)):
                    writer.write(data)
                    await writer.drain()
                writer.write_eof()
                await sending
            finally:
                sending.cancel()
                self._disconnecting.spawn(self._disconnect(number))

    async def _send(self, number: int, reader: asyncio.StreamReader) -> None:
        try:
            while data := await reader.read(PIECE):
                await self._remote.call(PortWrite(number, data))
            await self._remote.call(PortWrite(number, b""))
        except OSError:
            # The local program is gone. Closing the far end also ends the read that waits there.
            await self._disconnect(number)
        except RayKernelsError:
            pass  # A server may stop reading and still answer, as with an upload that it refuses.

    async def _disconnect(self, number: int) -> None:
        with logs.ignoring("close a forwarded connection", RayKernelsError, asyncio.TimeoutError):
            await limited(10, self._remote.call(PortClose(number)))


def _check(port: object, what: str, least: int) -> None:
    if isinstance(port, bool) or not isinstance(port, int) or not least <= port <= 65535:
        raise InvalidRequest(f"{what} must be a whole number from 1 to 65535, not {port!r}.")
