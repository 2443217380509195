"""What Ray's autoscaler may add. Ray publishes no such list, so it is read from the autoscaler's own config."""

from __future__ import annotations

import functools
import json
import logging
import os
from pathlib import Path
from typing import Any

import psutil
import ray
import yaml
from msgspec import Struct
from ray.experimental import internal_kv

log = logging.getLogger(__name__)


class NodeType(Struct, frozen=True):
    """A kind of node that may be added. A resource that the config does not state (usually memory) is absent."""

    resources: dict[str, float]
    labels: dict[str, str] = {}


def node_types() -> list[NodeType] | None:
    """Return the node types that may be added: `[]` if the cluster cannot grow, None if they are unknown.

    It must be called on the head, and blocks for a few milliseconds.
    """
    # Where the autoscaler keeps its config elsewhere, as on Kubernetes, whoever knows it may write it here.
    if (told := os.environ.get("RAYKERNELS_NODE_TYPES")) and os.path.exists(told):
        return parse(json.loads(Path(told).read_bytes()))
    arguments = _monitor_arguments(ray.get_runtime_context().gcs_address)
    if arguments is None:
        # KubeRay runs its autoscaler in another container, which announces itself some seconds after the head is up.
        elsewhere = "RAY_CLUSTER_NAME" in os.environ or internal_kv._internal_kv_exists(b"AutoscalerMetricsAddress")
        return None if elsewhere else []
    if (path := arguments.get("--autoscaling-config")) is None:
        return []  # the read-only monitor of a plain `ray start`
    try:
        return parse(yaml.safe_load(Path(arguments["cwd"], os.path.expanduser(path)).read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        # Only the error's type is logged, since a YAML error quotes the file.
        log.debug("Could not read the autoscaler's config %s: %s", path, type(error).__name__)
        return None


def parse(config: dict[str, Any]) -> list[NodeType] | None:
    """Return the worker types in a cluster launcher's config, or None if it does not state their sizes."""
    types = []
    for name, entry in config["available_node_types"].items():
        default = 0 if name == config.get("head_node_type") else None
        if 0 in (config.get("max_workers"), entry.get("max_workers", default)):
            continue
        resources = {resource: float(amount) for resource, amount in (entry.get("resources") or {}).items()}
        if "CPU" not in resources:
            return None  # the provider fills in this type's size from the cloud's catalogue
        labels = {key: str(value) for key, value in (entry.get("labels") or {}).items()}
        for resource in resources:
            if resource.startswith("accelerator_type:"):  # a node gives itself this label as it starts
                labels.setdefault("ray.io/accelerator-type", resource.partition(":")[2])
        types.append(NodeType(resources, labels))
    return types


@functools.cache
def _monitor_arguments(gcs_address: str) -> dict[str, str] | None:
    """Return the options and folder of this cluster's monitor process, which Ray starts before the head's raylet."""
    port = gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline", "cwd"]):
        words = process.info["cmdline"] or []
        if any(word.endswith(("autoscaler/_private/monitor.py", "autoscaler/v2/monitor.py")) for word in words):
            arguments = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
            # The host is spelt as loopback by some processes and as the node's address by others.
            if arguments.get("--gcs-address", "").rpartition(":")[2] == port:
                return {**arguments, "cwd": process.info["cwd"] or "/"}
    return None
