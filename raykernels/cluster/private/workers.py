"""Lists this node's workers as its raylet knows them, and sends notices to the drivers of their jobs."""

from __future__ import annotations

import functools
import re
import time
from typing import Any

import psutil
import ray
from msgspec.structs import replace
from ray._common.network_utils import build_address
from ray._private import state
from ray._private.utils import publish_error_to_driver
from ray.core.generated.common_pb2 import WORKER  # type: ignore[attr-defined]
from ray.core.generated.gcs_pb2 import ActorTableData, PlacementGroupTableData  # type: ignore[attr-defined]
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup, remove_placement_group

from ...errors import RayKernelsError
from ...model import RAY_NAMESPACE, Resources
from ...policy.batch import VARIABLE, Actor, Group, Worker
from ...policy.eviction import lacking, total

# A bundle's resources are listed twice: with its index, and without.
_BUNDLED = re.compile(r"(?P<resource>.+)_group_(?P<index>\d+_)?(?P<group>[0-9a-f]{36})")
_TIMEOUT = 3


class Raylet:
    """The raylet of the calling process. Its methods block."""

    def __init__(self) -> None:
        # These imports are slow, and a kernel actor imports this module in the middle of a user's cell.
        from ray._private.grpc_utils import init_grpc_channel
        from ray.core.generated import node_manager_pb2_grpc

        self._node_id = ray.get_runtime_context().get_node_id()
        node = next(node for node in ray.nodes() if node["NodeID"] == self._node_id)
        channel = init_grpc_channel(
            build_address(node["NodeManagerAddress"], node["NodeManagerPort"]), [("grpc.enable_http_proxy", 0)]
        )
        self._stub = node_manager_pb2_grpc.NodeManagerServiceStub(channel)

    def workers(self) -> dict[int, tuple[Worker, psutil.Process]]:
        """Return the workers that hold resources, by pid. The raylet asks each one, so none may be paused."""
        import grpc
        from ray.core.generated.node_manager_pb2 import GetNodeStatsRequest  # type: ignore[attr-defined]

        try:
            request = GetNodeStatsRequest(include_memory_info=False)
            reply = self._stub.GetNodeStats(request, timeout=_TIMEOUT)
        except grpc.RpcError as error:
            raise RayKernelsError(
                f"Ray did not list this node's workers within {_TIMEOUT}s ({error.code().name}). "
                "Continue any Ray worker or driver on it that is stopped."
            ) from None
        found = {}
        for stats in reply.core_workers_stats:
            if stats.pid > 1 and stats.used_resources and stats.worker_type == WORKER:
                try:
                    process = psutil.Process(stats.pid)
                    found[stats.pid] = _describe(stats, process), process
                except psutil.Error:
                    continue
        return found

    def _resources(self) -> tuple[Resources, dict[str, Resources]]:
        """Return the node's own resources, and what each placement group has reserved of them."""
        own: Resources = {}
        groups: dict[str, Resources] = {}
        for name, amount in state.total_resources_per_node().get(self._node_id, {}).items():
            if not (match := _BUNDLED.fullmatch(name)):
                own[name] = amount
            elif not match["index"] and match["resource"] != "bundle":
                groups.setdefault(match["group"], {})[match["resource"]] = amount
        return own, groups

    def free(self, workers: list[Worker]) -> Resources:
        """Return the resources that neither `workers` nor a placement group has, a starting worker's included."""
        own, groups = self._resources()
        return lacking(own, total([*groups.values(), *(worker.resources for worker in workers if not worker.group)]))

    def groups(self) -> list[Group]:
        """Return the placement groups that have a part of this node, but for those of kernels."""
        found = ((_group(key), resources) for key, resources in self._resources()[1].items())
        return [replace(group, resources=resources) for group, resources in found if group]


@functools.lru_cache(maxsize=4096)
def _group(key: str) -> Group | None:
    record = state.state._connect_and_get_accessor().get_placement_group_info(ray.PlacementGroupID.from_hex(key))
    data = PlacementGroupTableData.FromString(record or b"")
    is_batch = record and data.ray_namespace != RAY_NAMESPACE
    return Group(key, data.creator_job_id.hex(), {}, data.is_detached) if is_batch else None


def remove_group(key: str) -> None:
    """Ray kills the group's workers on every node, and frees its resources."""
    remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(key)))


def task_name(process: psutil.Process) -> str | None:
    """Return the task name in a Python worker's process title, or None for any other process."""
    try:
        title = "".join(process.cmdline()[:1])
    except psutil.Error:
        return None
    return title.removeprefix("ray::") if title.startswith("ray::") else None


def tell_driver(job: str, text: str) -> None:
    publish_error_to_driver("raykernels", text, internal_kv_get_gcs_client(), ray.JobID.from_hex(job))


def _describe(stats: Any, process: psutil.Process) -> Worker:
    resources: Resources = {}
    gpus = {}
    group = ""
    for resource, allocation in stats.used_resources.items():
        shares = {slot.slot: slot.allocation for slot in allocation.resource_slots}
        if match := _BUNDLED.fullmatch(resource):
            resource, group = match["resource"], match["group"]
        if resource != "bundle":
            resources[resource] = sum(shares.values())
        if resource == "GPU":
            gpus = shares
    name = task_name(process)
    try:
        # Without the title, this pid is not known to be the worker: it may live in a container.
        wish = process.environ().get(VARIABLE, "").strip().lower() or None if name else "never"
    except psutil.AccessDenied:
        wish = "never"
    is_actor = not ray.ActorID(stats.actor_id).is_nil()
    turn = 0 if is_actor else stats.num_executed_tasks
    return Worker(
        pid=stats.pid,
        job=stats.job_id.hex(),
        name=(name or "").partition(".")[0] if is_actor else name or "",
        resources=resources,
        gpus=gpus,
        actor=_actor(stats.actor_id) if is_actor else None,
        group=group,
        wish=wish,
        turn=turn,
        # Ray does not say when a task began. GPU tasks and actors get a new process; others share theirs in turn.
        age=(time.time() - process.create_time()) / max(1, turn),
    )


@functools.lru_cache(maxsize=4096)
def _actor(actor_id: bytes) -> Actor:
    record = state.state.get_actor_info(ray.ActorID(actor_id))
    if record is None:
        raise psutil.NoSuchProcess(0)
    data = ActorTableData.FromString(record)
    return Actor(data.ray_namespace, data.function_descriptor.python_function_descriptor.module_name)
