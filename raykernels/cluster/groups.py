"""Ray's placement groups, each with one bundle, as the service uses them."""

from __future__ import annotations

import asyncio
import logging

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from .. import logs
from ..errors import RayKernelsError
from ..model import Devices, Resources
from .private import accelerators

_REFUSED = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")


class Group:
    def __init__(self, name: str, resources: Resources, group: PlacementGroup) -> None:
        self.name, self.resources, self._group = name, resources, group
        self.ready = asyncio.wrap_future(group.ready().future())
        """Done once Ray has granted the group, and failed if it was removed first."""
        self.ready.add_done_callback(lambda future: future.cancelled() or future.exception())

    async def granted(self) -> bool:
        """Wait for Ray's first answer. Ray announces a grant, but a refusal has to be asked for."""
        wait = 0.003
        while not (await asyncio.wait([self.ready], timeout=wait))[0]:
            table = placement_group_table(self._group)
            if table["state"] == "CREATED":
                return True
            if table["stats"]["scheduling_state"] in _REFUSED:
                return False
            wait = min(wait * 1.5, 0.1)
        return self.ready.exception() is None

    def node_id(self) -> str | None:
        node_id: str | None = placement_group_table(self._group)["bundles_to_node_id"].get(0)
        return node_id

    async def devices(self) -> Devices:
        """The accelerators that Ray has given this group. Only a task inside the group is told."""
        wanted = {name: amount for name, amount in self.resources.items() if name in accelerators.kinds()}
        if not wanted:
            return {}
        options = {"num_cpus": 0, "num_gpus": wanted.pop("GPU", 0), "resources": wanted}
        task = ray.remote(_devices).options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group), **options
        )
        try:
            ids: Devices = await task.remote()
        except RayError as error:
            raise RayKernelsError(f"Ray did not say which devices it has reserved: {error}") from None
        return ids

    def remove(self) -> None:
        with logs.ignoring(f"remove the placement group {self.name}", RayError):
            remove_placement_group(self._group)


def _devices() -> Devices:
    return ray.get_runtime_context().get_accelerator_ids()


async def start_idle_worker(node_id: str) -> None:
    """Have a worker ready on a node with accelerators, for the task that asks which of them a group has."""
    [resources] = [node["Resources"] for node in await asyncio.to_thread(ray.nodes) if node["NodeID"] == node_id] or [
        {}
    ]
    if resources.keys() & accelerators.kinds():
        here = NodeAffinitySchedulingStrategy(node_id, soft=False)
        with logs.ignoring(f"start a worker on the node {node_id}", RayError):
            await ray.remote(_devices).options(num_cpus=0, scheduling_strategy=here).remote()


def create(name: str, resources: Resources, selector: dict[str, str], *, detached: bool = False) -> Group:
    """Ask Ray for a group. Unless it is `detached`, Ray frees it when this actor dies."""
    lifetime = "detached" if detached else None
    selectors = [selector] if selector else None
    group = placement_group([resources], name=name, lifetime=lifetime, bundle_label_selector=selectors)
    return Group(name, resources, group)


def find(name: str) -> Group:
    group = ray.util.get_placement_group(name)
    return Group(name, dict(group.bundle_specs[0]), group)


def remove(name: str | None) -> None:
    if name:
        with logs.ignoring(f"find the placement group {name}", ValueError, level=logging.DEBUG):
            remove_placement_group(ray.util.get_placement_group(name))


def names() -> list[str]:
    """The names of all groups that have not been removed, whoever made them. This blocks."""
    return [group["name"] for group in placement_group_table().values() if group["state"] != "REMOVED"]
