"""One connection of the relay's socket. A ZMQ ROUTER can neither say how much it holds for a peer, nor hang up."""

from __future__ import annotations

import os
import socket
from collections import deque

import zmq

from ... import logs
from ...net.sockets import AsyncSocket
from ...wire.journal import Part

TRACK_EVERY = 256 * 2**10


class Connection:
    """`first` is a frame that has come on it, and `port` the one on which the relay listens."""

    def __init__(self, router: AsyncSocket, identity: bytes, first: zmq.Frame, port: int) -> None:
        self._router, self._identity, self._port = router, identity, port
        self._descriptor = int(first.get(zmq.SRCFD))
        self._inode = self._find_inode()
        self._untracked = self._tracked = 0
        self._trackers: deque[tuple[zmq.MessageTracker, int]] = deque()

    def _find_inode(self) -> int | None:
        try:
            return os.fstat(self._descriptor).st_ino
        except OSError:
            return None

    def send(self, frame: Part) -> bool:
        """Frames leave in order, so tracking one now and then tells when all before it have left."""
        size = self._untracked + len(frame)
        tracked = zmq.Frame(frame, track=True, copy=False) if size >= TRACK_EVERY else None
        try:
            self._router.send([self._identity, frame if tracked is None else tracked])
        except zmq.ZMQError:
            return False
        self._untracked = size if tracked is None else 0
        if tracked is not None:
            self._trackers.append((tracked.tracker, size))
            self._tracked += size
            self.buffered()
        return True

    def buffered(self) -> int:
        """How many bytes ZMQ has yet to hand to the operating system, to within TRACK_EVERY."""
        while self._trackers and self._trackers[0][0].done:
            self._tracked -= self._trackers.popleft()[1]
        return self._tracked

    def hang_up(self) -> None:
        """End the TCP connection under ZMQ, which then frees what it holds. Its descriptor may be another's by now."""
        with (
            logs.ignoring("hang up on a peer", OSError),
            socket.fromfd(self._descriptor, socket.AF_INET, socket.SOCK_STREAM) as copy,
        ):
            is_connection = not copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if is_connection and os.fstat(copy.fileno()).st_ino == self._inode and copy.getsockname()[1] == self._port:
                copy.shutdown(socket.SHUT_RDWR)
