"""A kernel as the gateway holds it: a bridge whose clients are websockets, so it opens no port."""

from __future__ import annotations

import datetime
import hashlib
import time
import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol

from msgspec.structs import replace

from .. import logs
from ..client import arguments
from ..client.arguments import Plan
from ..client.bridge.bridge import Bridge
from ..client.discovery.clusters import Endpoint
from ..errors import AccessDenied, KernelNotFound, RayKernelsError
from ..model import KernelInfo, State
from ..wire import jupyter
from ..wire.calls import encode
from ..wire.jupyter import CONTENT, IDENTITIES, PARENT, Message
from ..wire.ops import Find, StopKernel
from ..wire.session import Channel

PLAIN = "python3"
"""The kernelspec of a cluster without profiles, and what clients ask for when they have no preference."""
MAX_MISSED = 8 * 2**20
"""How many bytes of the latest output are kept for a browser that has lost its connection."""
MAX_QUEUED = 2000


class Socket(Protocol):
    session: str

    def deliver(self, channel: Channel, message: Message) -> None: ...
    def close(self, code: int | None = None, reason: str | None = None) -> None: ...


def size_of(message: Message) -> int:
    return sum(map(len, message))


class _Outlet:
    """Takes the place of a bridge's five ports."""

    def __init__(self, served: Served) -> None:
        self.send, self.close = served.publish, served.hang_up


class Served(Bridge):
    def __init__(self, plan: Plan, credential: str) -> None:
        super().__init__(*plan, in_notebook=True)
        # The gateway's own exit is not the owner's, and its successor must be taken for the same client.
        self.owned = False
        self.link.client = hashlib.sha256(f"{credential}/{plan.info.id}".encode()).hexdigest()[:16]
        self.link.incarnation = time.time_ns() // 10**6  # above any count of revivals that an earlier gateway reached
        self.sockets: list[Socket] = []
        self.traffic.sockets = _Outlet(self)  # type: ignore[assignment]
        self.on_shutdown = lambda restart: self._tasks.spawn(self.restart() if restart else self.shut_down())
        self.on_death = lambda: self._say("restarting")
        self._active, self._busy = time.time(), plan.info.state == State.busy
        self._missed: deque[tuple[Channel, Message]] = deque()
        self._missed_bytes, self._missed_by = 0, ""
        self._slow_sockets: set[Socket] = set()

    @classmethod
    def plan(cls, endpoint: Endpoint, credential: str, kernel_id: str, given: Mapping[str, Any]) -> Served:
        plan = arguments.plan(endpoint, {"name": f"kernel-{kernel_id[:8]}", **given}, from_jupyter=True)
        return cls(plan._replace(info=replace(plan.info, id=kernel_id)), credential)

    @classmethod
    def adopt(cls, endpoint: Endpoint, credential: str, info: KernelInfo) -> Served:
        plan = arguments.plan(endpoint, {"name": info.name, "profile": info.profile}, from_jupyter=True)
        served = cls(plan._replace(info=info), credential)
        served.begin_attach()
        return served

    async def begin(self) -> None:
        """Start the kernel. This raises what goes wrong at once. A later error is shown under the user's cells."""
        try:
            await self.briefly(self.begin_start())
        except BaseException:
            await self.close("its start was given up")
            raise

    async def begin_again(self) -> None:
        self._busy = False
        await self.briefly(self.begin_restart())

    async def shut_down(self) -> None:
        await self.reach(5)  # one that was adopted a moment ago has yet to be reached
        if not self.error:
            with logs.ignoring("find the kernel that is to be shut down", KernelNotFound):
                info = await self.link.ask(Find(self.info.namespace, self.info.id), timeout=10)
                if info.owner:  # a detached one is only let go of
                    self.on_death = lambda: None
                    await self.link.ask(StopKernel(info.id, "Jupyter shut it down"), timeout=10)
        await self.close()

    def on_gone(self, error: RayKernelsError, info: KernelInfo | None = None) -> None:
        if isinstance(error, AccessDenied):
            self.on_death = lambda: None
        super().on_gone(error, info)
        self._busy = False
        self.start_on_demand = True
        if isinstance(error, AccessDenied):
            self.let_go()

    def model(self) -> dict[str, Any]:
        active = datetime.datetime.fromtimestamp(self._active, datetime.timezone.utc)
        # Never "dead", at which a client would drop it: the next cell revives it.
        working = "busy" if self._busy else "idle"
        return {
            "id": str(uuid.UUID(self.info.id)),
            "name": self.info.profile or PLAIN,
            "last_activity": f"{active:%Y-%m-%dT%H:%M:%S.%fZ}",
            "execution_state": "starting" if self.info.state in (State.pending, State.starting) else working,
            "connections": len(self.sockets),
        }

    # Its websockets.

    def join(self, socket: Socket) -> None:
        self.sockets.append(socket)
        missed, self._missed, self._missed_bytes = self._missed, deque(), 0
        if self._missed_by in ("", socket.session):
            for channel, message in missed:
                self._route(channel, message)

    def leave(self, socket: Socket) -> None:
        if socket in self.sockets:
            self.sockets.remove(socket)
            self._missed_by = socket.session
            self.link.progress.notify()
        self.set_slow(socket, False)

    def hang_up(self) -> None:
        for socket in list(self.sockets):
            self.leave(socket)
            socket.close(1001, "The gateway no longer serves this kernel.")

    def set_slow(self, socket: Socket, slow: bool) -> None:
        """Note whether a websocket is behind. While any is, output waits on the node, not in the gateway's memory."""
        if slow != (socket in self._slow_sockets):
            self._slow_sockets.add(socket) if slow else self._slow_sockets.remove(socket)
            self.link.set_backpressure(bool(self._slow_sockets))

    async def until_room(self, socket: Socket, most: int) -> None:
        """Wait until at most `most` bytes have yet to reach the kernel, or until the websocket has left."""
        await self.link.progress.until(lambda: socket not in self.sockets or not self._is_full(most))

    def _is_full(self, most: int) -> bool:
        on_its_way = sum(map(self.link.unacknowledged, (Channel.SHELL, Channel.CONTROL, Channel.STDIN)))
        return len(self._outbox) > MAX_QUEUED or on_its_way + sum(size_of(item[1]) for item in self._outbox) > most

    def receive(self, socket: Socket, channel: Channel, parts: Message) -> None:
        # The session, not the socket, is the identity: a reply then finds a client that has connected again.
        self._from_client(channel, [encode([socket.session.encode()]), *parts])

    def _say(self, state: str) -> None:
        self.publish(Channel.IOPUB, self.traffic.author.status(state, b"{}"), "status")

    def publish(self, channel: Channel, message: Message, msg_type: str) -> None:
        if channel == Channel.IOPUB and jupyter.header_of(message[PARENT]).msg_type == "execute_request":
            self._active = time.time()
            if msg_type == "status":
                self._busy = jupyter.loads(message[CONTENT]).get("execution_state") == "busy"
        if self.sockets:
            return self._route(channel, message)
        self._missed.append((channel, message))
        self._missed_bytes += size_of(message)
        while self._missed_bytes > MAX_MISSED:
            self._missed_bytes -= size_of(self._missed.popleft()[1])

    def _route(self, channel: Channel, message: Message) -> None:
        for socket in list(self.sockets):
            if channel == Channel.IOPUB or message[IDENTITIES] == encode([socket.session.encode()]):
                socket.deliver(channel, message)
