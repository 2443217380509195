"""Dialling a cluster's relay, by whichever way works."""

from __future__ import annotations

import asyncio
import contextlib
import os
from weakref import WeakKeyDictionary

from ... import logs
from ...errors import AccessDenied, ClusterUnreachable, RayKernelsError
from ...net.connection import Connection, ConnectionLost, CurveTransport, Transport
from ...net.retry import Backoff
from ...policy import advice
from ...wire.calls import Op, R
from .. import loop
from .clusters import Endpoint

RESTART_WITHIN = 4
KEEP_AHEAD = 300
"""For how many seconds a connection that was dialled ahead waits to be used."""

_ahead: WeakKeyDictionary[asyncio.AbstractEventLoop, dict[object, asyncio.Task[Connection]]] = WeakKeyDictionary()


async def _open(transport: Transport, cluster: str) -> Connection:
    connection = Connection(transport)
    if (found := (await connection.open()).cluster) != cluster and cluster:
        connection.close()
        raise ConnectionLost(f"The relay at {transport.address} serves another Ray cluster, {found}.")
    return connection


async def _by_zmq(endpoint: Endpoint, *, any_head: bool = False) -> Connection:
    if (access := endpoint.access) is None:
        raise ConnectionLost(f"Nothing is known yet of the relay of {endpoint.title}.")
    addresses = [override] if (override := os.environ.get("RAYKERNELS_RELAY")) else access.relays
    cluster = "" if any_head else access.cluster
    attempts = [asyncio.ensure_future(_open(CurveTransport(address, access.keys), cluster)) for address in addresses]
    winner, errors = None, []
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                return (winner := await attempt)
            except RayKernelsError as error:
                errors.append(error)
        raise min(errors, key=lambda error: isinstance(error, ConnectionLost))
    finally:
        for other in attempts:
            if not other.cancel() and not other.cancelled() and not other.exception() and other.result() is not winner:
                other.result().close()


async def _by_actor_calls(address: str) -> Connection:
    def join() -> Transport:
        from ...cluster.bootstrap import transport

        return transport.ActorTransport(address, transport.connect(address))

    try:
        transport = await asyncio.to_thread(join)
    except Exception as error:
        raise ConnectionLost(f"Ray Client cannot connect to {address}: {error}") from None
    return await _open(transport, "")


def _key(endpoint: Endpoint) -> object:
    return endpoint.access, os.environ.get("RAYKERNELS_RELAY")


def dial_ahead(endpoint: Endpoint) -> None:
    """Open the connection for this program's next kernel. Its handshakes take more round trips than a start does."""
    here = asyncio.get_running_loop()
    waiting, key = _ahead.setdefault(here, {}), _key(endpoint)

    def expire(dialling: asyncio.Task[Connection]) -> None:
        if waiting.get(key) is dialling and not waiting.pop(key).cancel() and not dialling.exception():
            dialling.result().close()

    def begin() -> None:
        if key not in waiting:
            dialling = waiting[key] = here.create_task(_by_zmq(endpoint))
            dialling.add_done_callback(lambda task: task.cancelled() or task.exception())
            here.call_later(KEEP_AHEAD, expire, dialling)

    if endpoint.access and not endpoint.by_actor_calls:
        here.call_later(0.03, begin)  # this kernel's first cell goes first


async def take_ahead(endpoint: Endpoint) -> Connection | None:
    if dialling := _ahead.get(asyncio.get_running_loop(), {}).pop(_key(endpoint), None):
        with logs.ignoring("use the connection that was dialled ahead", RayKernelsError):
            connection = await dialling
            return None if connection.lost.done() else connection
    return None


async def dial(endpoint: Endpoint, *, mend: bool = True) -> Connection:
    """With `mend`, ask Ray if what we know of the relay fails, and start the service if it is not there.

    Without it, a relay that has our keys will do even if Ray's address has changed, as it does with a new head.
    """
    try:
        return await _dial(endpoint, mend)
    except RayKernelsError as error:
        if endpoint.access and endpoint.access.namespace:
            raise type(error)(advice.for_user(str(error))) from None
        raise


async def _dial(endpoint: Endpoint, mend: bool) -> Connection:
    through_client = endpoint.ray if endpoint.ray and endpoint.ray.startswith("ray://") else None
    if through_client and endpoint.by_actor_calls:
        with logs.ignoring("reach the relay through Ray Client", ConnectionLost):
            return await _by_actor_calls(through_client)
    try:
        return await _by_zmq(endpoint, any_head=not mend)
    except (ConnectionLost, AccessDenied):
        if not mend:
            raise
    if endpoint.fetch:
        await asyncio.to_thread(endpoint.refresh)
    # The relay may be restarting. A fresh answer from Ray means that it is not.
    backoff = Backoff("dial the relay", 0.3, 0.3, timeout=0 if endpoint.fetch or through_client else RESTART_WITHIN)
    try:
        return await backoff.retry(lambda: _by_zmq(endpoint), ConnectionLost)
    except ConnectionLost as error:
        if through_client:
            endpoint.by_actor_calls = True
            return await _by_actor_calls(through_client)
        problem = f"{error} {endpoint.access.advice if endpoint.access else ''}".strip()
        if endpoint.access and endpoint.access.namespace:
            raise ClusterUnreachable(f"{problem} Check your network, or try again later. {advice.ASK}") from None
        raise ClusterUnreachable(
            f"{problem} Open that port of {endpoint.title}, or forward it and set RAYKERNELS_RELAY=host:port."
        ) from None


async def call(endpoint: Endpoint, op: Op[R], *, mend: bool = True) -> R:
    """Make one request, on a connection of its own. Every operation may be repeated."""

    async def attempt() -> R:
        with contextlib.closing(await dial(endpoint, mend=mend)) as connection:
            return await connection.call(op)

    return await Backoff(f"ask the relay for {op.wire_name}", tries=3).retry(attempt, ConnectionLost)


def ask(endpoint: Endpoint, op: Op[R]) -> R:
    return loop.run(call(endpoint, op))
