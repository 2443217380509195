"""The relay's logic: who is connected, which streams are open, and what each peer may ask."""

from __future__ import annotations

import logging
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec import Raw
from msgspec.structs import replace

from ... import __version__
from ...errors import RayKernelsError
from ...net.tasks import Changes, TaskGroup
from ...wire import frames
from ...wire.calls import Call, Failure, ProtocolError, Return, decode, encode
from ...wire.frames import Hello, Kind, Refused, Welcome
from ...wire.journal import Part
from ...wire.ops import Connected
from ...wire.service import Principal

log = logging.getLogger(__name__)

MAX_CALLS = 64
"""How many calls one peer may have under way."""
SILENT_SWEEPS = 3
REVOKED = Refused("This credential has been revoked, or has expired. Ask the operator.", final=True, denied=True)


@dataclass(eq=False)
class Peer:
    key: object
    send: Callable[[Part], bool]
    """Sends the peer a frame, and returns False if it has gone or has stopped reading."""
    principal: Principal
    welcomed: bool = False
    actor: str | None = None
    calls: int = 0
    silent: int = 0
    streams: dict[int, Peer] = field(default_factory=dict)


class Router:
    def __init__(
        self, cluster: str, answer: Callable[[Call, Principal], Awaitable[Return | Failure]], tasks: TaskGroup
    ) -> None:
        self._cluster, self._answer, self._tasks = cluster, answer, tasks
        self.peers: dict[object, Peer] = {}
        self._actors: dict[str, Peer] = {}
        self._arrivals = Changes()
        self.bytes = 0

    def receive(self, peer: Peer, frame: Part) -> None:
        """Act on a frame from `peer`, which is one of `peers` or a new one."""
        peer.silent = 0
        try:
            kind = frames.kind_of(frame)
            if not peer.welcomed:
                self._welcome(peer, kind, frame)
            elif kind == Kind.DATA:
                self._forward(peer, frame)
            elif kind == Kind.CLOSE:
                self._close(peer, frames.stream_of(frame))
            elif kind == Kind.PING:
                self._send(peer, frames.pack(Kind.PONG))
            elif kind == Kind.CALL and peer.calls < MAX_CALLS:
                call: Call = decode(bytes(frame[1:]), Call)
                peer.calls += 1
                self._tasks.spawn(self._serve(peer, call))
            else:
                raise ProtocolError("too many calls at once" if kind == Kind.CALL else f"a stray {kind.name} frame")
        except ProtocolError as error:
            self.drop(peer, Refused(f"The relay received {error}, and ended the connection."))

    def _welcome(self, peer: Peer, kind: Kind, frame: Part) -> None:
        if kind != Kind.HELLO:
            raise ProtocolError("a frame before the greeting")
        hello: Hello = decode(frame[1:], Hello)
        version = frames.agree(hello, __version__)
        if isinstance(version, Refused):
            return self.drop(peer, version)
        if (hello.actor is not None) != peer.principal.service:
            return self.drop(peer, Refused("This key is not for that role.", final=True, denied=True))
        peer.welcomed = True
        peer.principal = replace(peer.principal, login=hello.login[:200])
        self.peers[peer.key] = peer
        if hello.actor:
            self.drop_actor(hello.actor)
            peer.actor, self._actors[hello.actor] = hello.actor, peer
            self._arrivals.notify()
        welcome = Welcome(version, __version__, "" if peer.principal.grant else self._cluster)
        self._send(peer, frames.pack(Kind.WELCOME, welcome))

    def _forward(self, peer: Peer, frame: Part) -> None:
        number = frames.stream_of(frame)
        if other := peer.streams.get(number):
            self.bytes += len(frame)
            if other.send(frame):
                return
            # A frame is lost, so this stream is over. If its end has gone for good, the sweep finds out.
            self._close(peer, number)
        self._send(peer, frames.prefix(Kind.CLOSE, number))

    async def _serve(self, peer: Peer, call: Call) -> None:
        try:
            answer = await self._answer(call, peer.principal)
            if call.name == "Connect" and isinstance(answer, Return):
                answer = Return(call.number, Raw(encode(await self._open(peer, decode(answer.value, Connected)))))
        except RayKernelsError as error:
            log.info("%s was refused: %s", call.name[:80], error)
            answer = Failure.of(call.number, error)
        except Exception as error:
            log.exception("%s failed", call.name[:80])
            answer = Failure.of(call.number, RayKernelsError(f"{call.name[:80]} failed on the cluster: {error!r}"))
        finally:
            peer.calls -= 1
        frame = bytes([Kind.CALL]) + encode(answer)
        if len(frame) > frames.MAX_FRAME:
            error_ = RayKernelsError(f"The answer to {call.name} is too large for the link. Ask about less at once.")
            frame = bytes([Kind.CALL]) + encode(Failure.of(call.number, error_))
        self._send(peer, frame)

    async def _open(self, peer: Peer, connected: Connected) -> Connected:
        if connected.actor is None:
            return connected
        await self._arrivals.until(lambda: connected.actor in self._actors, 1)
        actor = self._actors.get(connected.actor)
        if actor is None or self.peers.get(peer.key) is not peer:
            return connected
        for old in list(peer.streams):
            self._close(peer, old)
        while (number := random.getrandbits(32)) in actor.streams:
            pass
        peer.streams[number], actor.streams[number] = actor, peer
        return replace(connected, stream=number)

    def _close(self, peer: Peer, number: int) -> None:
        if other := peer.streams.pop(number, None):
            del other.streams[number]
            self._send(other, frames.prefix(Kind.CLOSE, number))

    def _send(self, peer: Peer, frame: bytes) -> None:
        if self.peers.get(peer.key) is peer and not peer.send(frame):
            self.drop(peer)

    def drop(self, peer: Peer, refused: Refused | None = None) -> None:
        """Forget a peer. If it is still there, its next frame is refused and it dials again."""
        log.info("The peer %s is dropped: %s", peer.actor or "(a client)", refused.reason if refused else "it has gone")
        if refused:
            peer.send(frames.pack(Kind.REFUSED, refused))
        if self.peers.get(peer.key) is peer:
            del self.peers[peer.key]
            self._actors.pop(peer.actor or "", None)
        peer.welcomed = False
        for number in list(peer.streams):
            self._close(peer, number)

    def drop_actor(self, name: str) -> None:
        if actor := self._actors.get(name):
            self.drop(actor)

    def cut(self, credential: str) -> None:
        for peer in list(self.peers.values()):
            if peer.principal.grant and peer.principal.grant.credential == credential:
                self.drop(peer, REVOKED)

    def sweep(self) -> None:
        """Drop the peers that have fallen silent. Call this at most every 20 seconds: each peer speaks that often."""
        for peer in list(self.peers.values()):
            peer.silent += 1
            if peer.silent > SILENT_SWEEPS:
                self.drop(peer)
