"""What would surprise a node's users, although kernels start there."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterator

import ray

from ...model import ISOLATED, Resources
from ...node.linux import cgroup_limit, cgroups
from ...node.sandbox import device_files
from ...policy.versions import release
from ..private import accelerators


def of_this_node(resources: Resources, *, sandboxes: bool) -> Iterator[str]:
    """`resources` are those that the node offers. `sandboxes` says whether the config puts any kernel in one."""
    if release(ray.__version__) < [2, 61] and importlib.util.find_spec("rfc3987_syntax"):
        yield (
            "Every Ray worker takes seconds longer to start, since this Ray imports jsonschema, and that the optional "
            "rfc3987-syntax. Use Ray 2.61, or keep JupyterLab, which brings it, out of the nodes' environment."
        )
    if cgroups.dies_together() and not cgroup_limit.possible("memory"):
        yield (
            "A kernel that fills the pod's memory between two polls ends all kernels in the pod. Set the kubelet's "
            "singleProcessOOMKill, or give such kernels a pod of their own."
        )
    ids = {kind: accelerators.ids_of_node(kind, resources[kind]) for kind in accelerators.kinds() & resources.keys()}
    if sandboxes and ISOLATED not in resources and (unusable := device_files.unknown(ids)):
        yield f"A sandboxed kernel cannot use the node's {' or '.join(unusable)}. {device_files.ADVICE}"
