"""One connection to the relay, from a client or a kernel actor. If it is lost, its owner dials a new one."""

from __future__ import annotations

import asyncio
import functools
import getpass
import uuid
from collections.abc import Callable
from socket import gethostname
from typing import Protocol

import zmq
from zmq.utils.monitor import parse_monitor_message

from .. import __version__
from ..errors import AccessDenied, ClusterUnreachable, InvalidRequest, RayKernelsError
from ..wire import frames
from ..wire.calls import Failure, Op, ProtocolError, R, Return, decode, sendable
from ..wire.frames import STREAM_PREFIX, Hello, Keys, Kind, Refused, Welcome
from ..wire.journal import Part
from .rpc import Caller
from .sockets import AsyncSocket, new_socket
from .tasks import aligned

MAX_QUEUED = 2048
_SILENT_TICKS = 8
_DENIED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_BROKEN = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED


@functools.cache
def whoami() -> str:
    """Return `user@host` for this process."""
    try:
        return sendable(f"{getpass.getuser()}@{gethostname()}")
    except (OSError, KeyError):
        return gethostname()


class ConnectionLost(ClusterUnreachable):
    """The connection to the relay failed or was lost, and dialling again may work."""


class Transport(Protocol):
    """A way to get frames to the relay and back, in order."""

    name: str
    address: str

    def open(self, on_frame: Callable[[Part], None], on_lost: Callable[[RayKernelsError], None]) -> None: ...
    def send(self, frame: bytes) -> None: ...
    def close(self) -> None: ...


class CurveTransport:
    name = "zmq"

    def __init__(self, address: str, keys: Keys) -> None:
        self.address, self._keys = address, keys
        self._streams: list[AsyncSocket] = []

    def open(self, on_frame: Callable[[Part], None], on_lost: Callable[[RayKernelsError], None]) -> None:
        self._on_lost = on_lost
        try:
            secret = self._keys.secret.encode()
            public = zmq.curve_public(secret)
            socket = new_socket(
                zmq.DEALER,
                curve_serverkey=self._keys.relay.encode(),
                curve_publickey=public,
                curve_secretkey=secret,
                routing_id=b"p" + uuid.uuid4().bytes,
                maxmsgsize=frames.MAX_FRAME + 64,
                sndhwm=MAX_QUEUED,
                ipv6=self.address.startswith("["),
                reconnect_ivl=60_000,
            )
        except (zmq.ZMQError, ValueError):
            raise AccessDenied(f"The key saved for {self.address} is damaged. Run `raykernels up` again.") from None
        self._streams = [
            AsyncSocket(socket, lambda parts: on_frame(parts[0])),
            AsyncSocket(socket.get_monitor_socket(_DENIED | _BROKEN, f"inproc://{uuid.uuid4().hex}"), self._on_event),
        ]
        try:
            socket.connect(f"tcp://{self.address}")
        except zmq.ZMQError:
            raise InvalidRequest(f"{self.address!r} is not a relay address. Write it as host:port.") from None

    def _on_event(self, parts: list[bytes]) -> None:
        self._streams[0].drain()  # the relay may have said why
        if parse_monitor_message(parts)["event"] & _DENIED:
            self._on_lost(
                AccessDenied(
                    f"The relay at {self.address} refused this key. Get a new one with `raykernels up --address`, "
                    "or from the cluster's operator."
                )
            )
        else:
            self._on_lost(ConnectionLost(f"The relay at {self.address} does not answer."))

    def send(self, frame: bytes) -> None:
        try:
            self._streams[0].send([frame])
        except zmq.ZMQError:
            self._on_lost(ConnectionLost(f"The relay at {self.address} has stopped reading."))

    def close(self) -> None:
        if self._streams:
            stream, monitor = self._streams
            stream.socket.disable_monitor()
            monitor.close()
            stream.close(linger=200)


class Connection:
    """Carries calls and streams over one transport.

    `on_data` is called with a stream's number and payload. The payload is None when that stream has closed.
    """

    def __init__(self, transport: Transport, *, tick: float = 1) -> None:
        self.transport = transport
        self.on_data: Callable[[int, Part | None], None] = lambda stream, payload: None
        self.bytes = 0
        self._loop = asyncio.get_running_loop()
        self.lost: asyncio.Future[RayKernelsError] = self._loop.create_future()
        self._welcome: asyncio.Future[Welcome] = self._loop.create_future()
        self._caller = Caller()
        self._tick, self._silent = tick, 0
        self._timer = self._loop.call_later(aligned(tick), self._on_tick)

    async def open(self, *, actor: str | None = None) -> Welcome:
        try:
            self.transport.open(self._on_frame, self.close)
            self.send(frames.pack(Kind.HELLO, Hello(frames.VERSIONS, __version__, actor, whoami())))
            await asyncio.wait([self._welcome, self.lost], return_when=asyncio.FIRST_COMPLETED)  # type: ignore[type-var]
        except BaseException:
            self.close()
            raise
        if self.lost.done():
            raise self.lost.result()
        return self._welcome.result()

    def send(self, frame: bytes) -> None:
        if not self.lost.done():
            self.bytes += len(frame)
            self.transport.send(frame)

    async def call(self, op: Op[R]) -> R:
        if self.lost.done():
            raise self.lost.result()
        return await self._caller.call(op, self._send_call)

    def _send_call(self, call: bytes) -> None:
        if len(call) >= frames.MAX_FRAME:
            raise InvalidRequest(f"The request holds {len(call)} bytes, and the limit is {frames.MAX_FRAME}.")
        self.send(bytes([Kind.CALL]) + call)

    def close(self, error: RayKernelsError | None = None) -> None:
        if not self.lost.done():
            self.lost.set_result(error or ConnectionLost("The connection to the relay was closed."))
            self._timer.cancel()
            self.transport.close()
            self._caller.fail_all(self.lost.result())

    def _on_tick(self) -> None:
        # Ticks are counted rather than seconds, so that our own pause is not taken for the relay's silence.
        self._silent += 1
        self._timer = self._loop.call_later(aligned(self._tick), self._on_tick)
        if self._silent >= _SILENT_TICKS:
            self.close(ConnectionLost(f"The relay at {self.transport.address} does not answer."))
        elif self._silent == _SILENT_TICKS // 2 and self._welcome.done():
            self.send(frames.pack(Kind.PING))

    def _on_frame(self, frame: Part) -> None:
        if self.lost.done():
            return
        self._silent = 0
        self.bytes += len(frame)
        try:
            kind = frames.kind_of(frame)
            if kind == Kind.DATA:
                self.on_data(frames.stream_of(frame), memoryview(frame)[STREAM_PREFIX:])
            elif kind == Kind.CLOSE:
                self.on_data(frames.stream_of(frame), None)
            elif kind == Kind.CALL:
                self._caller.answered(decode(frame[1:], Return | Failure))
            elif kind == Kind.WELCOME and not self._welcome.done():
                self._welcome.set_result(decode(frame[1:], Welcome))
            elif kind == Kind.REFUSED:
                refused: Refused = decode(frame[1:], Refused)
                error = AccessDenied if refused.denied else ClusterUnreachable if refused.final else ConnectionLost
                self.close(error(refused.reason))
        except ProtocolError as error:
            self.close(ConnectionLost(f"The relay at {self.transport.address} sent {error}."))
