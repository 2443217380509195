"""Draining a node: Ray schedules nothing more on it, and it leaves once its last worker has."""

from __future__ import annotations

import ray


def drain(node_id: str, why: str) -> str | None:
    """Without a deadline. Returns Ray's reason if it refuses."""
    from ray.core.generated.autoscaler_pb2 import DrainNodeReason  # type: ignore[attr-defined]

    # The other reason, idleness, is refused by a node that has a worker.
    reason = DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
    gcs = ray._private.worker.global_worker.gcs_client  # type: ignore[attr-defined]
    accepted, refusal = gcs.drain_node(node_id, reason, why, 0, timeout=30)
    return None if accepted else refusal or "it gave no reason"


def usable_cpus() -> float:
    """A single-use node offers Ray no CPUs, so they are counted as Ray would have: within a container's quota."""
    from ray._private.utils import get_num_cpus

    return float(get_num_cpus(override_docker_cpu_warning=True))
