"""The kernel actor as a Ray actor."""

from __future__ import annotations

import functools

import psutil
import ray

from ...node.supervisor.confinement import RayNode
from .. import actors
from ..backend import Backend
from ..private import accelerators, drain
from .slots import Slots

MAX_REUSED = 256 * 2**20
"""An actor that has grown beyond this, as after a flood of output, is not used again."""


class KernelActor(actors.Served):
    def __init__(self, name: str) -> None:
        super().__init__()
        actors.run_ahead_of_batch()
        context = ray.get_runtime_context()
        service_env = dict(context.runtime_env)
        if "pip" in service_env:  # the kernel's own Ray tasks may run on any node
            service_env |= actors.environment_for("")
        node = RayNode(
            context.gcs_address,
            drain.usable_cpus,
            service_env,
            accelerators.kinds(),
            functools.cache(accelerators.variables),  # it is asked before each cell
            ray.util.get_node_ip_address(),
        )
        self.dispatcher = Slots(Backend(), node, lambda: psutil.Process().memory_info().rss < MAX_REUSED).dispatcher
