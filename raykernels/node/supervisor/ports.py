"""The node's end of `forward`: connections to the kernel's own servers, and to nobody else's."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from ... import logs
from ...errors import InvalidRequest, RayKernelsError
from ...net.retry import Backoff
from ...net.rpc import handler
from ...net.tasks import limited
from ...wire.ports import PIECE, PortCheck, PortClose, PortConnect, PortRead, PortWrite
from ..sandbox import network

MAX_CONNECTIONS = 256
STARTING = 3.0
"""How long a server that was started a moment ago may take to listen."""

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass
class _Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    used: float = field(default_factory=time.monotonic)


class PortService:
    def __init__(self, pid: Callable[[], int | None], dialer: Callable[[], str] = str) -> None:
        """`dialer` gives the way into the kernel's network namespace, if it has its own."""
        self._pid, self._dialer = pid, dialer
        # A number from the kernel's previous actor must not name a connection here.
        self._numbers = itertools.count(random.SystemRandom().getrandbits(48))
        self._connections: dict[int, _Connection] = {}

    @handler
    async def check(self, op: PortCheck) -> None:
        backoff = Backoff(f"find a server on port {op.port}", 0.1, 0.1, timeout=STARTING)
        await backoff.retry(lambda: self._host(op.port), InvalidRequest)

    @handler
    async def connect(self, op: PortConnect) -> int:
        host = await self._host(op.port)
        try:
            reader, writer = await limited(10, self._open(host, op.port))
        except (OSError, asyncio.TimeoutError) as error:
            raise RayKernelsError(f"The kernel's server on port {op.port} does not accept: {error!r}.") from None
        if len(self._connections) >= MAX_CONNECTIONS:
            # A client that vanished never closes its connections; they are the ones longest unused.
            self._drop(min(self._connections, key=lambda number: self._connections[number].used))
        number = next(self._numbers)
        self._connections[number] = _Connection(reader, writer)
        return number

    @handler
    async def read(self, op: PortRead) -> bytes:
        try:
            return await self._connection(op.connection).reader.read(PIECE)
        except OSError as error:
            raise RayKernelsError(f"The forwarded connection broke: {error!r}.") from None

    @handler
    async def write(self, op: PortWrite) -> None:
        writer = self._connection(op.connection).writer
        try:
            if op.data:
                writer.write(op.data)
                await writer.drain()
            else:
                writer.write_eof()
        except (OSError, RuntimeError) as error:
            raise RayKernelsError(f"The forwarded connection broke: {error!r}.") from None

    @handler
    async def disconnect(self, op: PortClose) -> None:
        self._drop(op.connection)

    def close(self) -> None:
        for number in list(self._connections):
            self._drop(number)

    async def _open(self, host: str, port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if not (dialer := self._dialer()):
            return await asyncio.open_connection(host, port, limit=PIECE)
        with await asyncio.to_thread(network.socket_in, dialer, host) as inside:
            inside.setblocking(False)
            await asyncio.get_running_loop().sock_connect(inside, (host, port))
            return await asyncio.open_connection(sock=inside.dup(), limit=PIECE)

    def _drop(self, number: int) -> None:
        if connection := self._connections.pop(number, None):
            connection.writer.close()
            # close() waits for unsent bytes, which a server that has stopped reading never takes.
            if connection.writer.transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(10, connection.writer.transport.abort)

    def _connection(self, number: int) -> _Connection:
        if number not in self._connections:
            raise RayKernelsError("The forwarded connection is closed.")
        connection = self._connections[number]
        connection.used = time.monotonic()
        return connection

    async def _host(self, port: int) -> str:
        """Asked for every connection: a port that the kernel gave up may be somebody else's by now."""
        pid = self._pid()
        listening = await asyncio.to_thread(network.listening if self._dialer() else _listening, pid) if pid else {}
        if port not in listening:
            others = ", ".join(map(str, sorted(listening))) or "none"
            raise InvalidRequest(
                f"Neither the kernel nor a process it started listens on port {port} (they listen on: {others}). "
                "Start the server from a cell, then forward its port."
            )
        return _LOOPBACK.get(listening[port], listening[port])


def _listening(pid: int) -> dict[int, str]:
    """The address of each port on which a process tree listens."""
    try:
        root = psutil.Process(pid)
        processes = [root, *root.children(recursive=True)]
    except psutil.Error:
        return {}
    ports: dict[int, str] = {}
    for process in processes:
        with logs.ignoring(f"list the sockets of {process.pid}", psutil.Error):
            for socket in process.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN and socket.laddr:
                    ports.setdefault(socket.laddr.port, socket.laddr.ip)
    return ports
