"""The private APIs that the service itself needs."""

from __future__ import annotations

import copy
import gc
from typing import Any

import ray
from ray.experimental import internal_kv

from ...model import Resources


def free_resources() -> dict[str, Resources]:
    return dict(ray._private.state.available_resources_per_node())


def draining_nodes() -> dict[str, float | None]:
    """Return the nodes that are being drained, each with the time at which it is to go, if it has one."""
    return {node: ends / 1000 or None for node, ends in ray._private.state.state.get_draining_nodes().items()}


def read(key: str) -> bytes | None:
    """Read a key from Ray's key-value store, which lasts as long as the cluster does."""
    value: bytes | None = internal_kv._internal_kv_get(key, namespace="raykernels")
    return value


def write(key: str, value: bytes | None) -> None:
    if value is None:
        internal_kv._internal_kv_del(key, namespace="raykernels")
    else:
        internal_kv._internal_kv_put(key, value, overwrite=True, namespace="raykernels")


def offer_package(uri: str, data: bytes) -> None:
    """Make `uri` usable in a runtime_env. Ray keeps it while an actor refers to it, and for ten minutes now."""
    from ray._private.runtime_env import packaging

    packaging.pin_runtime_env_uri(uri)
    if not packaging.package_exists(uri):
        packaging.upload_package_to_gcs(uri, data)


def take_package(address: str, uri: str) -> bytes:
    """Return and delete what was uploaded through the dashboard. This process need not have joined Ray."""
    gcs = ray._raylet.GcsClient(address=address)  # type: ignore[attr-defined]
    data: bytes = gcs.internal_kv_get(uri.encode())
    gcs.internal_kv_del(uri.encode(), False)
    return data


def lighten_if_our_actor() -> None:
    """Call this as an actor's class is imported, which is before Ray reads its arguments.

    To register their serializers, Ray would import pydantic, starlette, pyarrow and numpy where they are installed:
    a third of a worker's start, and half of its memory. Our actors exchange none of their objects.
    """
    from ray.util import serialization_addons

    worker = ray._private.worker.global_worker
    if worker.mode == ray.WORKER_MODE and worker.current_task_function_name.startswith("raykernels.cluster."):
        serialization_addons.apply = lambda context: None
        gc.freeze()  # or our imports would have the collector walk all of Ray's


def client_address() -> str | None:
    """Return the `ray://` address that this process is connected to, if any."""
    from ray.util.client import ray as client

    return f"ray://{client.get_context().client_worker._conn_str}" if client.is_connected() else None


def start_quiet_head(**options: Any) -> None:
    """Call `ray.init` without the dashboard's process, which would query cloud metadata addresses."""
    ray._private.node.Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    ray.init(address="local", include_dashboard=False, **options)


def enter(context: Any) -> Any:
    """Return a copy of a Ray Client context for one thread to enter. A context remembers what it replaced."""
    return copy.copy(context)


def started_cluster() -> bool:
    node = ray._private.worker._global_node
    return client_address() is None and node is not None and bool(node.all_processes)


def connection_identity() -> object:
    from ray.util.client import ray as client

    if client.is_connected():
        return client.get_context().client_worker._client_id
    return session_name()


def session_name() -> str:
    """Return the name of this run of the cluster. Ray 2.52 has no public call for it."""
    node: Any = ray._private.worker._global_node
    return str(node.session_name)
