"""A kernel's five Jupyter ports on this machine."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import zmq

from ...errors import InvalidRequest
from ...net.sockets import AsyncSocket, new_author, new_socket
from ...wire import jupyter
from ...wire.journal import Part
from ...wire.jupyter import Message, Signer
from ...wire.session import Channel

QUEUED_OUTPUT = 5000
WIDGETS_QUIET = 0.05
"""After a cell that updated widgets, its reply waits until the client has been quiet for this long.

nbclient answers such output on the socket where it awaits the reply. If the reply arrives just then, as it would
from a batch, that send swallows ZMQ's wake-up and nbclient hangs.
"""
STUCK_AFTER = 5
"""A subscriber that reads nothing for this long loses output, as with a local kernel, rather than stall the others."""


class JupyterSockets:
    """`connection` is as in a connection file. A port of 0 is chosen here, and filled in in `self.connection`."""

    def __init__(
        self,
        connection: Mapping[str, Any],
        on_message: Callable[[Channel, Message], None],
        on_backlog: Callable[[bool], None],
    ) -> None:
        self.connection = dict(connection)
        self._on_message, self._on_backlog = on_message, on_backlog
        self._signer = Signer(_bytes(connection["key"]), connection.get("signature_scheme", "hmac-sha256"))
        self._loop, self._author = asyncio.get_running_loop(), new_author()
        self._backlog: deque[list[Part]] = deque()
        self._replies: list[list[Part]] = []
        self._widgets, self._heard = False, 0.0
        self._streams: dict[str, AsyncSocket] = {}
        try:
            for channel in (Channel.SHELL, Channel.CONTROL, Channel.STDIN):
                receive = functools.partial(self._receive, channel)
                self._bind(channel.name.lower(), zmq.ROUTER, receive, router_handover=True, sndhwm=0)
            self._bind("iopub", zmq.XPUB, self._welcome, xpub_verbose=True, xpub_nodrop=True, sndhwm=QUEUED_OUTPUT)
            # Answered here, so that a slow link never reads as a dead kernel.
            self._bind("hb", zmq.ROUTER, lambda frames: self._streams["hb"].send(frames))
        except BaseException:
            self.close()
            raise

    def _bind(self, name: str, kind: int, on_frames: Callable[[list[Part]], None], **options: object) -> None:
        connection = self.connection
        if secret := connection.get("curve_secretkey"):
            options.update(curve_server=True, curve_secretkey=_bytes(secret))
        socket = new_socket(kind, **options)
        self._streams[name] = AsyncSocket(socket, on_frames)
        port, tcp = connection.get(f"{name}_port", 0), connection.get("transport", "tcp") == "tcp"
        port = port or (0 if tcp else len(self._streams))
        address = f"tcp://{connection['ip']}:{port or '*'}" if tcp else f"ipc://{connection['ip']}-{port}"
        try:
            socket.bind(address)
        except zmq.ZMQError as error:
            raise InvalidRequest(f"Cannot listen on {address}: {error.strerror}. Start the kernel again.") from None
        connection[f"{name}_port"] = port or int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def _receive(self, channel: Channel, frames: list[Part]) -> None:
        if message := self._signer.open(frames):
            self._heard = self._loop.time()
            self._on_message(channel, message)

    def _welcome(self, frames: list[Part]) -> None:
        if frames[0][:1] == b"\x01":
            topic = bytes(frames[0][1:])
            welcome = self._author.write("iopub_welcome", {"subscription": topic.decode(errors="replace")})
            self._publish(self._signer.seal(welcome, [topic] if topic else []))

    def send(self, channel: Channel, message: Message, msg_type: str) -> None:
        frames = self._signer.seal(message, jupyter.identities_of(message))
        if channel == Channel.IOPUB:
            self._widgets |= msg_type == "comm_msg"
            self._publish(frames)
        elif channel == Channel.SHELL and (self._replies or (self._widgets and msg_type == "execute_reply")):
            if not self._replies:
                self._loop.call_later(WIDGETS_QUIET, self._reply_when_quiet, self._loop.time() + 10 * WIDGETS_QUIET)
            self._replies.append(frames)
        else:
            self._streams[channel.name.lower()].send(frames)

    def _reply_when_quiet(self, deadline: float) -> None:
        if (now := self._loop.time()) < min(self._heard + WIDGETS_QUIET, deadline):
            self._loop.call_later(self._heard + WIDGETS_QUIET - now, self._reply_when_quiet, deadline)
            return
        replies, self._replies, self._widgets = self._replies, [], False
        for frames in replies:
            self._streams["shell"].send(frames)

    def _publish(self, frames: list[Part]) -> None:
        self._backlog.append(frames)
        if len(self._backlog) == 1:
            self._flush(None)

    def _flush(self, blocked_since: float | None) -> None:
        stream, now, was_blocked = self._streams["iopub"], self._loop.time(), blocked_since is not None
        while self._backlog:
            try:
                stream.send(self._backlog[0])
            except zmq.Again:
                blocked_since = blocked_since or now
                if now < blocked_since + STUCK_AFTER:
                    self._on_backlog(True)
                    self._loop.call_later(0.005, self._flush, blocked_since)
                    return
                # ZMQ sets a subscriber aside once a message to it is dropped, until it reads again.
                stream.socket.xpub_nodrop = False
                stream.send(self._backlog[0])
                stream.socket.xpub_nodrop = True
            self._backlog.popleft()
            blocked_since = None
        if was_blocked:
            self._on_backlog(False)

    def close(self) -> None:
        self._backlog.clear()
        self._reply_when_quiet(0)
        for stream in self._streams.values():
            stream.close(linger=500)


def _bytes(key: str | bytes) -> bytes:
    return key.encode() if isinstance(key, str) else key
