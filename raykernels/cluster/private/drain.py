"""Draining a node: Ray schedules nothing more on it, and it leaves once its last worker has."""

from __future__ import annotations

import ray


def drain(node_id: str, why: str, ends: float = 0) -> str | None:
    """Drain a node that is to go at the time `ends`, if any. Return Ray's reason if it refuses, else None."""
    from ray.core.generated.autoscaler_pb2 import DrainNodeReason  # type: ignore[attr-defined]

    # The other reason, idleness, is refused by a node that has a worker.
    reason = DrainNodeReason.Value("DRAIN_NODE_REASON_PREEMPTION")
    gcs = ray._private.worker.global_worker.gcs_client  # type: ignore[attr-defined]
    accepted, refusal = gcs.drain_node(node_id, reason, why, round(ends * 1000), timeout=30)
    return None if accepted else refusal or "it gave no reason"


def usable_cpus() -> float:
    """Count this node's CPUs as Ray would, within a container's quota. A single-use node declares none to Ray."""
    from ray._private.utils import get_num_cpus

    return float(get_num_cpus(override_docker_cpu_warning=True))
