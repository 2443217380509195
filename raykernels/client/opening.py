"""Getting the bridge of a handle: for a new kernel, one that exists, one that was pickled, and forks."""

from __future__ import annotations

import asyncio
import sys
import uuid
from typing import NamedTuple

from msgspec.structs import replace

from .. import logs
from ..errors import InvalidRequest, KernelNotFound, RayKernelsError
from ..model import KernelInfo, State
from ..net.tasks import limited
from ..wire import ops
from ..wire.forks import DropFork, Forkable
from . import arguments, loop
from .arguments import Plan
from .bridge.bridge import Bridge
from .discovery import access, clusters, relay
from .discovery.clusters import Endpoint
from .launching import Setup

MAX_FORKS = 1000


class Address(NamedTuple):
    """What a pickled handle holds. It has no key, so whoever unpickles it needs their own way to the cluster."""

    id: str
    name: str
    namespace: str
    cluster: str | None
    """What `cluster=` would be on the machine that pickled it."""
    ray: str
    """Ray's address, as the cluster's own tasks and actors know it."""

    @classmethod
    def of(cls, bridge: Bridge) -> Address:
        endpoint, info = bridge.link.endpoint, bridge.info
        is_saved = endpoint.file and endpoint.file.parent == access.named(access.DEFAULT).parent
        name = "embedded" if endpoint.embedded else endpoint.file.stem if endpoint.file and is_saved else endpoint.ray
        return cls(info.id, info.name, info.namespace, name, endpoint.access.cluster if endpoint.access else "")


async def open_bridge(plan: Plan) -> Bridge:
    bridge = Bridge(*plan)
    try:
        await (bridge.start() if plan.request else bridge.attach())
    except BaseException:
        await bridge.close("its start was given up" if plan.request else None)
        raise
    relay.dial_ahead(plan.endpoint)
    return bridge


def look_up(endpoint: Endpoint, name: object, namespace: str | None, *, dead: bool = False) -> KernelInfo:
    if not isinstance(name, str):
        raise InvalidRequest(f"A kernel's name is text, not {name!r}.")
    op = ops.Find(arguments.namespace_of(namespace, endpoint), name)
    if endpoint.empty:
        raise KernelNotFound(f"There is no kernel {name!r}: no cluster is running. Start one with `raykernels start`.")
    info = relay.ask(endpoint, op)
    if info.state == State.dead and not dead:
        raise KernelNotFound(
            f"The kernel {name!r} has ended: {info.reason}. `raykernels logs {name}` shows its output."
        )
    return info


def reopen(address: Address) -> Bridge:
    """Attach to the kernel of a handle that was pickled. This blocks."""
    is_there = clusters.ray_is_initialised() and sys.modules["ray"].get_runtime_context().gcs_address == address.ray
    endpoint = clusters.find(None if is_there else address.cluster)
    return loop.run(open_bridge(Plan(endpoint, look_up(endpoint, address.id, address.namespace))))


def _plan_of_fork(parent: Bridge, source: Forkable) -> Plan:
    kernel_id, request = uuid.uuid4().hex[:16], source.request
    if request.grant:  # These come from its profile again, and a credential may not ask for them.
        request = replace(request, runtime_env={}, preload=(), label_selector={})
    request = replace(
        request,
        name=f"{request.name[:40]}-fork-{kernel_id[:6]}",
        resources={"CPU": 0, **request.resources},
        detached=False,
        finish_cells=False,
        grace=parent.request.grace if parent.request else arguments.GRACE,
        shared_actor=request.shared_actor is not False,
    )
    info = KernelInfo(id=kernel_id, name=request.name, namespace=request.namespace, state=State.pending)
    return Plan(parent.link.endpoint, info, request, Setup(restore=source.checkpoint, fork=source.token))


async def fork(parent: Bridge, count: int) -> list[Bridge]:
    """Start all of the forks, or none."""
    source = await parent.save_fork()
    bridges = [Bridge(*_plan_of_fork(parent, source)) for _ in range(count)]
    starts = [asyncio.ensure_future(bridge.start()) for bridge in bridges]
    try:
        await asyncio.gather(*starts)
    except BaseException:
        await asyncio.gather(*(bridge.close("not all of the forks could start") for bridge in bridges))
        await asyncio.gather(*starts, return_exceptions=True)
        raise
    finally:
        with logs.ignoring("delete what the forks started from", RayKernelsError, asyncio.TimeoutError):
            await limited(5, parent.link.call(DropFork(source.token)))
    return bridges
