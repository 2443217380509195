"""`start`, `get` and `list_kernels`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InvalidRequest, KernelNotFound
from ..model import Checkpoint, Isolation, KernelInfo, State
from ..wire import ops
from . import arguments, loop
from .arguments import Plan
from .bridge.bridge import Bridge
from .discovery import clusters, relay
from .discovery.clusters import Endpoint
from .kernel import Kernel, warn_if_cluster_ends_with_us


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
) -> Kernel:
    """Start a kernel on the cluster, and return once it answers.

    `resources` is a plain map such as `{"CPU": 2, "GPU": 0.5, "memory": "4Gi"}`; an omitted CPU is 1.
    The kernel ends when it is closed or this process exits, unless it is `detached`.
    """
    given = dict(locals())
    plan = arguments.plan(clusters.find(cluster), given)
    if detached:
        warn_if_cluster_ends_with_us(plan.endpoint)
    return Kernel(loop.run(_open(plan)))


async def _open(plan: Plan) -> Bridge:
    bridge = Bridge(*plan)
    try:
        await (bridge.start() if plan.request else bridge.attach())
    except BaseException:
        await bridge.close("its start was given up" if plan.request else None)
        raise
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


def get(name: str, namespace: str | None = None, *, cluster: str | None = None) -> Kernel:
    """A handle to a living kernel. It never takes ownership: the kernel does not end when this process does."""
    return attach(name, namespace, cluster)


def attach(name: str, namespace: str | None, cluster: str | None, *, dead: bool = False) -> Kernel:
    endpoint = clusters.find(cluster)
    return Kernel(loop.run(_open(Plan(endpoint, look_up(endpoint, name, namespace, dead=dead)))))


def list_kernels(namespace: str | None = None, *, cluster: str | None = None) -> list[KernelInfo]:
    """The living kernels of one namespace: by default your own, as in `start`. `"*"` means all that you may see."""
    return Listing(listing(clusters.find(cluster), namespace))


def listing(endpoint: Endpoint, namespace: str | None, *, dead: bool = False) -> list[KernelInfo]:
    chosen = None if namespace == "*" else arguments.namespace_of(namespace, endpoint)
    return [] if endpoint.empty else relay.ask(endpoint, ops.ListKernels(chosen, dead))
