"""The relay's logic: who is connected, which streams are open, and what each peer may ask."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec import Raw
from msgspec.structs import replace

from ... import __version__
from ...errors import RayKernelsError
from ...net.tasks import Changes, TaskGroup
from ...policy import allowance
from ...policy.allowance import Allowance
from ...units import format_size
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
MUCH_BUFFERED = 2**20
"""A namespace's buffers are added up when one of them holds this much."""
STRAY_BYTES = 2048
"""A frame that is not passed to a kernel counts as one more frame for every so many of its bytes."""
REVOKED = Refused("This credential has been revoked, or has expired. Ask the operator.", final=True, denied=True)


@dataclass(eq=False)
class Peer:
    key: object
    send: Callable[[Part], bool]
    """Sends the peer a frame, and returns False if it has gone or has stopped reading."""
    principal: Principal
    buffered: Callable[[], int] = int
    """Gives the bytes that have been sent to the peer and still wait in the relay."""
    hang_up: Callable[[], None] = lambda: None
    welcomed: bool = False
    actor: str | None = None
    calls: int = 0
    silent: int = 0
    streams: dict[int, Peer] = field(default_factory=dict)


@dataclass(eq=False)
class _User:
    """The peers that have a credential of one namespace."""

    allowance: Allowance = field(default_factory=Allowance)
    peers: set[Peer] = field(default_factory=set)
    calls: int = 0


class Router:
    def __init__(
        self, cluster: str, answer: Callable[[Call, Principal], Awaitable[Return | Failure]], tasks: TaskGroup
    ) -> None:
        self._cluster, self._answer, self._tasks = cluster, answer, tasks
        self.peers: dict[object, Peer] = {}
        self._actors: dict[str, Peer] = {}
        self._users: dict[str, _User] = {}
        self._arrivals = Changes()
        self.bytes = 0

    def receive(self, peer: Peer, frame: Part) -> None:
        """Act on a frame from `peer`, which is one of `peers` or a new one."""
        peer.silent = 0
        try:
            if (user := self._user_of(peer)) and not self._charge(user, peer, frame):
                return
            kind = frames.kind_of(frame)
            if not peer.welcomed:
                self._welcome(peer, kind, frame)
            elif kind == Kind.DATA:
                self._forward(peer, frame)
            elif kind == Kind.CLOSE:
                self._close(peer, frames.stream_of(frame))
            elif kind == Kind.PING:
                self._send(peer, frames.pack(Kind.PONG))
            elif kind == Kind.CALL:
                self._begin_call(peer, user, decode(bytes(frame[1:]), Call))
            else:
                raise ProtocolError(f"a stray {kind.name} frame")
        except ProtocolError as error:
            self.drop(peer, Refused(f"The relay received {error}, and ended the connection."))

    def _user_of(self, peer: Peer) -> _User | None:
        namespace = peer.principal.namespace
        if namespace is not None and namespace not in self._users:
            self._users[namespace] = _User()
        return None if namespace is None else self._users[namespace]

    def is_shut_out(self, namespace: str | None) -> bool:
        """Whether a namespace has just passed a limit, so that its new connections are to be left unanswered."""
        user = self._users.get(namespace or "")
        return user is not None and time.monotonic() < user.allowance.shut_out_until

    def _shut_out(self, user: _User, peer: Peer, why: str) -> None:
        """Hang up on the peer that has passed a limit. The namespace's other connections go on."""
        if time.monotonic() > user.allowance.shut_out_until:
            log.warning("The namespace %s is shut out for a moment: %s.", peer.principal.namespace, why)
        user.allowance.shut_out_until = time.monotonic() + allowance.SHUT_OUT_FOR
        self.drop(peer, Refused(f"The relay ended the connection, since this credential's namespace {why}."))
        peer.hang_up()

    def _charge(self, user: _User, peer: Peer, frame: Part) -> bool:
        """Count a frame against a user's allowance, and return whether it is to be acted on."""
        is_carried = len(frame) > frames.STREAM_PREFIX and frame[0] == Kind.DATA
        is_carried = is_carried and frames.stream_of(frame) in peer.streams
        if user.allowance.frames.take(1 if is_carried else 1 + len(frame) / STRAY_BYTES, time.monotonic()):
            self._shut_out(user, peer, f"sent more than {allowance.FRAMES_A_SECOND} messages a second")
            return False
        if not peer.welcomed and len(user.peers) >= allowance.MAX_CONNECTIONS:
            self._shut_out(user, peer, f"has {allowance.MAX_CONNECTIONS} connections")
            return False
        return True

    def _is_buffering_too_much(self, client: Peer, to: Peer) -> bool:
        """Whether a frame for `to`, which is `client` or its kernel's actor, is refused. The client is then dropped."""
        if to.buffered() < MUCH_BUFFERED or (user := self._user_of(client)) is None:
            return False
        ends = {*user.peers, *(actor for peer in user.peers for actor in peer.streams.values())}
        if sum(end.buffered() for end in ends) < allowance.MAX_BUFFERED:
            return False
        self._shut_out(user, client, f"has {format_size(allowance.MAX_BUFFERED)} unread in the relay")
        return True

    def _begin_call(self, peer: Peer, user: _User | None, call: Call) -> None:
        if user and (peer.calls >= MAX_CALLS or user.calls >= allowance.MAX_CALLS):
            return self._shut_out(user, peer, "has too many calls at once")
        if peer.calls >= MAX_CALLS:
            raise ProtocolError("too many calls at once")
        peer.calls += 1
        if user:
            user.calls += 1
        self._tasks.spawn(self._serve(peer, user, call))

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
        if user := self._user_of(peer):
            user.peers.add(peer)
        if hello.actor:
            self.drop_actor(hello.actor)
            peer.actor, self._actors[hello.actor] = hello.actor, peer
            self._arrivals.notify()
        welcome = Welcome(version, __version__, "" if peer.principal.grant else self._cluster)
        self._send(peer, frames.pack(Kind.WELCOME, welcome))

    def _forward(self, peer: Peer, frame: Part) -> None:
        number = frames.stream_of(frame)
        if other := peer.streams.get(number):
            if self._is_buffering_too_much(other if peer.actor else peer, other):
                return
            self.bytes += len(frame)
            if other.send(frame):
                return
            # A frame is lost, so this stream is over. If its end has gone for good, the sweep finds out.
            self._close(peer, number)
        self._send(peer, frames.prefix(Kind.CLOSE, number))

    async def _serve(self, peer: Peer, user: _User | None, call: Call) -> None:
        try:
            if user and (wait := user.allowance.calls.take(1, time.monotonic())):
                await asyncio.sleep(wait)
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
            if user:
                user.calls -= 1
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
        if self.peers.get(peer.key) is peer and not self._is_buffering_too_much(peer, peer) and not peer.send(frame):
            self.drop(peer)

    def drop(self, peer: Peer, refused: Refused | None = None) -> None:
        """Forget a peer. If it is still there, its next frame is refused and it dials again."""
        log.info("The peer %s is dropped: %s", peer.actor or "(a client)", refused.reason if refused else "it has gone")
        if refused:
            peer.send(frames.pack(Kind.REFUSED, refused))
        if self.peers.get(peer.key) is peer:
            del self.peers[peer.key]
            self._actors.pop(peer.actor or "", None)
        if user := self._user_of(peer):
            user.peers.discard(peer)
            if peer.buffered() >= MUCH_BUFFERED:  # or ZMQ would keep that, and nobody would count it
                peer.hang_up()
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
