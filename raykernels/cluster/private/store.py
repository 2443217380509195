"""What the doctor asks of Ray: a raylet's own count of its store, and the dashboard's address."""

from __future__ import annotations

import logging
from typing import NamedTuple

import grpc
from ray._common.network_utils import build_address
from ray._private import services
from ray._private.grpc_utils import init_grpc_channel
from ray.core.generated import node_manager_pb2, node_manager_pb2_grpc

log = logging.getLogger(__name__)


class StoreStats(NamedTuple):
    used: int
    """The bytes in the store itself, without those that fell back to disk."""
    spilled_total: int


def store_stats(host: str, port: int, timeout: float) -> StoreStats | None:
    """Ask a raylet about its store, or return None if it is late. It is late whenever a worker is paused."""
    with init_grpc_channel(build_address(host, port), options=[("grpc.max_receive_message_length", -1)]) as channel:
        request = node_manager_pb2.GetNodeStatsRequest(include_memory_info=False)  # type: ignore[attr-defined]
        try:
            stats = node_manager_pb2_grpc.NodeManagerServiceStub(channel).GetNodeStats(request, timeout).store_stats
        except grpc.RpcError as error:
            log.info("Could not get the object store's statistics: %r", error)
            return None
    return StoreStats(stats.object_store_bytes_used - stats.object_store_bytes_fallback, stats.spilled_bytes_total)


def dashboard_address() -> str | None:
    """Return the dashboard's address, or None if there is none. A worker's `webui_url` names one even then."""
    return services.get_webui_url_from_internal_kv() or None
