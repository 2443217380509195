"""`start`, `get` and `list_kernels`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..model import Checkpoint, Isolation, KernelInfo
from ..wire import ops
from . import arguments
from .arguments import Plan
from .async_kernel import AsyncKernel, warn_if_cluster_ends_with_us
from .discovery import clusters, relay
from .discovery.clusters import Endpoint
from .kernel import Kernel
from .opening import look_up, open_bridge
from .waiting import Blocking, Waiter, finish


class Listing(list[KernelInfo]):
    """A list that draws itself as a table."""

    def _repr_html_(self) -> str:
        from ..display import listing_html

        return listing_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        from ..display import listing_text

        printer.text(listing_text(self))


def start(
    resources: Mapping[str, float | str] | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    memory: int | str | None = None,
    label_selector: Mapping[str, str] | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    name: str | None = None,
    namespace: str | None = None,
    profile: str | None = None,
    preload: Iterable[str] | None = None,
    env: Mapping[str, str] | None = None,
    isolation: Isolation | None = None,
    workdir: str | os.PathLike[str] | None = None,
    project: str | os.PathLike[str] | None = None,
    detached: bool = False,
    grace: float | str | None = None,
    idle_timeout: float | str | None = None,
    timeout: float | str | None = None,
    kernel_name: str | None = None,
    cluster: str | None = None,
    packages: Iterable[str] | str | os.PathLike[str] | None = None,
    restore: Checkpoint | str | None = None,
    checkpoints: bool | None = None,
    shared_actor: bool | None = None,
) -> Kernel:
    """Start a kernel on the cluster, and return once it answers.

    `resources` is a plain map such as `{"CPU": 2, "GPU": 0.5, "memory": "4Gi"}`; an omitted CPU is 1.
    The kernel ends when it is closed or this process exits, unless it is `detached`.
    """
    return Kernel(finish(start_with(Blocking, dict(locals()))))


def arguments_of_start(positional: Iterable[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Name the arguments of a call to `start`. A wrong one raises TypeError, as in that call."""
    return dict(inspect.signature(start).bind(*positional, **named).arguments)


async def start_with(waiter: Callable[[], Waiter], given: Mapping[str, Any]) -> AsyncKernel:
    plan = await waiter().call(lambda: arguments.plan(clusters.find(given.get("cluster")), given))
    if given.get("detached"):
        warn_if_cluster_ends_with_us(plan.endpoint)
    return AsyncKernel(await waiter().on_loop(open_bridge(plan)), waiter)


async def attach_with(
    waiter: Callable[[], Waiter], name: str, namespace: str | None, cluster: str | None, *, dead: bool = False
) -> AsyncKernel:
    def plan() -> Plan:
        endpoint = clusters.find(cluster)
        return Plan(endpoint, look_up(endpoint, name, namespace, dead=dead))

    return AsyncKernel(await waiter().on_loop(open_bridge(await waiter().call(plan))), waiter)


def get(name: str, namespace: str | None = None, *, cluster: str | None = None) -> Kernel:
    """A handle to a living kernel. It never takes ownership: the kernel does not end when this process does."""
    return attach(name, namespace, cluster)


def attach(name: str, namespace: str | None, cluster: str | None, *, dead: bool = False) -> Kernel:
    return Kernel(finish(attach_with(Blocking, name, namespace, cluster, dead=dead)))


def list_kernels(namespace: str | None = None, *, cluster: str | None = None) -> list[KernelInfo]:
    """The living kernels of one namespace: by default your own, as in `start`. `"*"` means all that you may see."""
    return Listing(listing(clusters.find(cluster), namespace))


def listing(endpoint: Endpoint, namespace: str | None, *, dead: bool = False) -> list[KernelInfo]:
    chosen = None if namespace == "*" else arguments.namespace_of(namespace, endpoint)
    return [] if endpoint.empty else relay.ask(endpoint, ops.ListKernels(chosen, dead))
