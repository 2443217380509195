"""Dialling a cluster's relay, by whichever way works."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

from ...errors import AccessDenied, ClusterUnreachable, RayKernelsError
from ...net.connection import Connection, ConnectionLost, CurveTransport, Transport
from ...wire.calls import Op, R
from .. import loop
from .clusters import Endpoint

RESTART_WITHIN = 4


async def _open(transport: Transport, cluster: str) -> Connection:
    connection = Connection(transport)
    if (found := (await connection.open()).cluster) != cluster and cluster:
        connection.close()
        raise ConnectionLost(f"The relay at {transport.address} serves another Ray cluster, {found}.")
    return connection


async def _by_zmq(endpoint: Endpoint) -> Connection:
    if (access := endpoint.access) is None:
        raise ConnectionLost(f"Nothing is known yet of the relay of {endpoint.title}.")
    addresses = [override] if (override := os.environ.get("RAYKERNELS_RELAY")) else access.relays
    attempts = [
        asyncio.ensure_future(_open(CurveTransport(address, access.keys), access.cluster)) for address in addresses
    ]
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


async def dial(endpoint: Endpoint, *, mend: bool = True) -> Connection:
    """With `mend`, ask Ray if what we know of the relay fails, and start the service if it is not there."""
    through_client = endpoint.ray if endpoint.ray and endpoint.ray.startswith("ray://") else None
    if through_client and endpoint.by_actor_calls:
        with contextlib.suppress(ConnectionLost):
            return await _by_actor_calls(through_client)
    try:
        return await _by_zmq(endpoint)
    except (ConnectionLost, AccessDenied):
        if not mend:
            raise
    if endpoint.fetch:
        await asyncio.to_thread(endpoint.refresh)
    # The relay may be restarting. A fresh answer from Ray means that it is not.
    deadline = time.monotonic() + (0 if endpoint.fetch else RESTART_WITHIN)
    while True:
        try:
            return await _by_zmq(endpoint)
        except ConnectionLost as error:
            if through_client:
                endpoint.by_actor_calls = True
                return await _by_actor_calls(through_client)
            if time.monotonic() > deadline:
                problem = f"{error} {endpoint.access.advice if endpoint.access else ''}".strip()
                raise ClusterUnreachable(
                    f"{problem} Open that port of {endpoint.title}, or forward it and set RAYKERNELS_RELAY=host:port."
                ) from None
            await asyncio.sleep(0.3)


async def call(endpoint: Endpoint, op: Op[R], *, mend: bool = True) -> R:
    """One request, on a connection of its own. Every operation may be repeated."""
    for last_try in (False, False, True):
        connection = await dial(endpoint, mend=mend)
        try:
            return await connection.call(op)
        except ConnectionLost:
            if last_try:
                raise
        finally:
            connection.close()
    raise AssertionError


def ask(endpoint: Endpoint, op: Op[R]) -> R:
    return loop.run(call(endpoint, op))
