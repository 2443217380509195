"""All that the controller's and the kernel actor's logic need from Ray.

That logic is given a `Backend`, and imports no Ray itself. The tests run it on a simulated one.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from msgspec.structs import replace

from ..config import Config
from ..errors import InvalidRequest, RayKernelsError
from ..packages.runtime_envs import conda_fallback, over_service_env
from ..policy.admission import Shape
from ..policy.capacity import Node
from . import actors, groups, placeholders, service
from .handles import CONTROLLER, RELAY, Handle
from .private import core, drain


class Backend:
    find_actor = staticmethod(actors.handle)
    actor_names = staticmethod(actors.names)
    create_group = staticmethod(groups.create)
    find_group = staticmethod(groups.find)
    remove_group = staticmethod(groups.remove)
    start_idle_worker = staticmethod(groups.start_idle_worker)
    group_names = staticmethod(groups.names)
    evict = staticmethod(placeholders.evict)
    win_cpus = staticmethod(placeholders.win_cpus)
    free_resources = staticmethod(core.free_resources)
    offer_package = staticmethod(core.offer_package)

    def __init__(self) -> None:
        self.controller = actors.successors(CONTROLLER)
        self.relay = actors.successors(RELAY)

    async def create_actor(self, name: str, node_id: str, *args: object, runtime_env: dict[str, Any] = {}) -> Handle:  # noqa: B006
        options: dict[str, Any] = {"runtime_env": self.compose(runtime_env)} if runtime_env else {}
        if "conda" in runtime_env:
            await asyncio.to_thread(core.offer_package, *conda_fallback())
        try:
            return await asyncio.to_thread(actors.create, name, node_id, *args, **options)
        except (ValueError, TypeError) as error:
            raise InvalidRequest(f"The runtime_env is not valid: {error}") from None

    def survey(self) -> tuple[list[Node], Sequence[Shape] | None]:
        """The living nodes, and the kinds of node that the autoscaler may add, if they can be known. This blocks."""
        from .private import autoscaler  # a kernel actor has no use for it, and would start more slowly

        free, draining = core.free_resources(), core.draining_nodes()
        nodes = [
            Node(
                id=node["NodeID"],
                resources=dict(node["Resources"]),
                labels=dict(node.get("Labels") or {}),
                host=node["NodeManagerHostname"],
                head=service.HEAD in node["Resources"],
                draining=node["NodeID"] in draining,
                ends=draining.get(node["NodeID"]),
                aliases=(node["NodeManagerAddress"], node["NodeName"]),
                free=free.get(node["NodeID"], {}),
            )
            for node in ray.nodes()
            if node["Alive"]
        ]
        return nodes, autoscaler.node_types()

    def dashboard(self) -> str | None:
        """The URL of Ray's dashboard, as the head knows it. This blocks."""
        from .private import store

        return f"http://{address}" if (address := store.dashboard_address()) else None

    def drain_node(self, node_id: str, ends: float) -> None:
        """Have Ray schedule nothing more on a node, which then leaves once it is empty. This blocks."""
        if refusal := drain.drain(node_id, "An operator ran `raykernels drain`.", ends):
            raise RayKernelsError(f"Ray would not drain the node: {refusal.rstrip('.')}. Try again.")

    def save_config(self, config: Config) -> None:
        settings = service.settings()
        assert settings
        service.set_settings(replace(settings, config=config))

    def compose(self, wanted: dict[str, Any]) -> dict[str, Any]:
        """Put a user's runtime_env over the service's own, which may be what brings raykernels to the nodes."""
        composed = over_service_env(dict(ray.get_runtime_context().runtime_env), wanted)
        if "conda" in wanted:
            composed["py_modules"] = [*composed.get("py_modules", []), conda_fallback()[0]]
        try:
            ray.runtime_env.RuntimeEnv(**composed)
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            raise InvalidRequest(f"The runtime_env is not valid: {error}") from None
        return composed
