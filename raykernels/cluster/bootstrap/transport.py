"""The link's frames in actor calls, for a client that can reach only Ray Client's port."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import queue
import threading
import uuid
from collections.abc import Callable
from typing import Any

import ray

from ...errors import RayKernelsError
from ...model import RAY_NAMESPACE
from ...net.connection import ConnectionLost
from ...wire.journal import Part
from .. import actors
from ..private import core

_joining = threading.Lock()


@functools.cache
def _own_connection(address: str) -> Any:
    return ray.init(address, allow_multiple=True, log_to_driver=False, logging_level=logging.ERROR)


def connect(address: str) -> Any:
    """A context in which Ray's calls go to `address`: the user's own connection, if it leads there."""
    with _joining:
        return contextlib.nullcontext() if core.client_address() == address else _own_connection(address)


class ActorTransport:
    name = "ray"

    def __init__(self, address: str, context: Any) -> None:
        self.address, self._context = address, context
        self._client = uuid.uuid4().hex
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._closed = False

    def open(self, on_frame: Callable[[Part], None], on_lost: Callable[[RayKernelsError], None]) -> None:
        loop = asyncio.get_running_loop()

        def run(step: Callable[[Any], bool]) -> None:
            try:
                with core.enter(self._context):
                    relay = ray.get_actor(actors.RELAY, namespace=RAY_NAMESPACE)
                    while step(relay):
                        pass
            except Exception as error:
                lost = ConnectionLost(f"The relay does not answer through {self.address}: {type(error).__name__}.")
                loop.call_soon_threadsafe(on_lost, lost)

        def collect(relay: Any) -> bool:
            for frame in ray.get(relay.collect.remote(self._client)):
                loop.call_soon_threadsafe(on_frame, frame)
            return not self._closed

        for step in (self._carry, collect):
            threading.Thread(target=run, args=[step], name="raykernels-transport", daemon=True).start()

    def _carry(self, relay: Any) -> bool:
        # One call at a time keeps the order; what piles up meanwhile goes together.
        batch = [self._outbox.get()]
        while not self._outbox.empty():
            batch.append(self._outbox.get())
        if frames := [frame for frame in batch if frame]:
            ray.get(relay.carry.remote(self._client, frames))
        return None not in batch

    def send(self, frame: bytes) -> None:
        self._outbox.put(frame)

    def close(self) -> None:
        self._closed = True
        self._outbox.put(None)
