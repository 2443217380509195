"""A sandboxed kernel's own Ray. `ray.init()` starts it as on any machine, and this sizes it to the kernel's grant.

It depends on Ray's private class `Node`, which starts the processes of one Ray node.
"""

from __future__ import annotations

import functools
import importlib
import json
import math
import os
import resource
import shutil
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import Any

from ...errors import InvalidRequest, IsolationUnavailable
from ...units import format_resources, format_size
from ...wire.private_ray import BeginRay
from ..protocol import GRANT_VARIABLE, PRIVATE_RAY_HOOK, SHM_VARIABLE
from . import own, ray_hook
from .notices import warn

MIN_MEMORY = 2**30
DAEMONS_MEMORY = 512 * 2**20
"""About what Ray's own processes take, which tasks therefore cannot reserve."""
STORE_SHARE, MIN_STORE = 0.3, 80 * 2**20
DAEMONS_THREADS, WORKER_THREADS = 200, 30

# Ray would start threads for each of the node's cores, in every one of its processes, and threads count as processes.
_FEW_THREADS = dict.fromkeys(
    [
        *("RAY_num_server_call_thread", "RAY_core_worker_num_server_call_thread", "RAY_num_grpc_internal_threads"),
        *("RAY_gcs_server_rpc_server_thread_num", "RAY_gcs_server_rpc_client_thread_num"),
    ],
    "1",
) | {"RAY_object_manager_rpc_threads_num": "2"}
_OF_DAEMONS = {
    **_FEW_THREADS,
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill tasks for the memory that the node's other users take
    "RAY_worker_niceness": "0",  # Ray's default would put the user's tasks behind the writers of checkpoints
    "RAY_health_check_period_ms": "1000",  # a lost worker is then noticed in about five seconds
    "REPORTER_UPDATE_INTERVAL_MS": "600000",  # statistics for a dashboard that is not there
}
_DAEMONS = ("/ray/core/src/ray/", "/ray/_private/", "/ray/dashboard/", "/ray/autoscaler/")
_NOT_WORK = (
    *("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent"),
    # These actors of Ray Data and Ray Train stay after their work is done, and are made again when they are needed.
    *("ray::_StatsActor", "ray::_AutoscalingCoordinatorActor", "ray::AutoscalingRequester"),
    *("ray::ActorLocationTracker", "ray::TrainStateActor"),
)

_grant_at_start: str | None = None


def applies() -> bool:
    """Whether `ray.init()` starts a private Ray in this process."""
    return os.environ.get("RAY_RUNTIME_ENV_HOOK") == PRIVATE_RAY_HOOK


def hook(runtime_env: Mapping[str, Any] | None) -> dict[str, Any]:
    """`ray.init()` calls this first, in the kernel and in the programs that it starts."""
    try:
        os.listdir("/proc")
    except PermissionError:
        raise IsolationUnavailable(
            "Ray cannot run in this sandbox, since its processes could not read /proc. Ask the cluster's operator for "
            "nodes with bubblewrap, or with Linux 7.1 or later."
        ) from None
    _prepare()
    return ray_hook.hook(runtime_env)


def is_daemon(command: str) -> bool:
    """Whether a process with this command line is part of a Ray, and is not running any of the user's work."""
    return command.startswith(_NOT_WORK) or any(folder in " ".join(command.split()[:3]) for folder in _DAEMONS)


def is_started_here() -> bool:
    """Whether this process has started a Ray, which the same `ray.init()` would start again."""
    node = getattr(sys.modules.get("ray._private.worker"), "_global_node", None)
    return bool(node and node.all_processes)


@functools.cache
def _prepare() -> None:
    # A template may have imported Ray, which read its settings then.
    core = importlib.import_module("ray._raylet")
    core.Config.initialize("")
    core.AuthenticationTokenLoader.instance().reset_cache()
    vars(importlib.import_module("ray._private.ray_constants"))["ENABLE_RAY_CLUSTER"] = False
    node = importlib.import_module("ray._private.node").Node
    stock = node.__init__

    @functools.wraps(stock)
    def start(self: Any, ray_params: Any, *arguments: Any, **options: Any) -> None:
        if options.get("connect_only"):
            return stock(self, ray_params, *arguments, **options)
        _fit(ray_params, json.loads(os.environ[GRANT_VARIABLE]))
        if options.get("head"):
            _begin_head(self, ray_params)
        # In Ray's session folder the sockets' paths would be too long, where the sandbox has no /tmp of its own.
        sockets = tempfile.mkdtemp(prefix="ray-")
        ray_params.update_if_absent(plasma_store_socket_name=f"{sockets}/store", raylet_socket_name=f"{sockets}/raylet")
        added = {name: value for name, value in _OF_DAEMONS.items() if name not in os.environ}
        os.environ.update(added)
        try:
            stock(self, ray_params, *arguments, **options)
        finally:
            for name in added:
                del os.environ[name]

    node.__init__ = start


def _fit(params: Any, grant: dict[str, float]) -> None:
    """Give a node the kernel's resources, or as many of them as the user's arguments ask for."""
    memory, most_threads = int(grant.pop("memory")), grant.pop("processes", math.inf)
    if memory < MIN_MEMORY:
        raise InvalidRequest(
            f"A Ray of its own needs a kernel with {format_size(MIN_MEMORY)} of memory, and this one has "
            f"{format_size(memory)}. Run `%raykernel resize --memory 2Gi`, or use a larger profile."
        )
    store = int(STORE_SHARE * memory)
    if (largest_file := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
        store = min(store, largest_file - 2**20)  # the store is one file
    granted = {
        "num_cpus": max(1, math.floor(grant.pop("CPU", 0))),
        "num_gpus": math.ceil(grant.pop("GPU")) if "GPU" in grant else None,
        "object_store_memory": store,
        "memory": memory - DAEMONS_MEMORY,
    }
    for name, most in granted.items():
        asked = getattr(params, name)
        if most is not None and (asked is None or asked > most):
            setattr(params, name, most)
            if asked:
                warn(f"ray.init() asked for {name}={asked}, and gets {most}, which is all that this kernel has.")
    shm = os.environ.get(SHM_VARIABLE, "/dev/shm")
    if not shm.startswith("/dev/shm") or shutil.disk_usage(shm).free < params.object_store_memory:
        shm = tempfile.gettempdir()
        warn("/dev/shm has too little room for Ray's object store, so that is on the disk, and slower.")
    params.update_if_absent(plasma_directory=shm)
    params.resources = {name: math.ceil(amount) for name, amount in grant.items()} | (params.resources or {})
    if (threads := DAEMONS_THREADS + WORKER_THREADS * params.num_cpus) > most_threads:
        raise InvalidRequest(
            f"A Ray with {params.num_cpus} CPUs runs about {threads} threads, and a sandbox may have "
            f"{most_threads:g}. Ask the cluster's operator to raise sandbox.processes."
        )
    if store < MIN_STORE:
        raise InvalidRequest(
            f"Ray's object store is a file of at least {format_size(MIN_STORE)}, which is more than this sandbox may "
            "write. Ask the cluster's operator to raise sandbox.scratch."
        )


def _begin_head(node: Any, params: Any) -> None:
    global _grant_at_start
    if not params.include_dashboard:  # its process would start all the same, and query cloud metadata addresses
        node.start_api_server = lambda *arguments, **options: None
    if own.inside():
        params.node_ip_address = own.ask(BeginRay()) or params.node_ip_address
        if _grant_at_start is None:
            sys.modules["IPython"].get_ipython().events.register("pre_run_cell", _warn_if_resized)
        _grant_at_start = os.environ[GRANT_VARIABLE]


def _warn_if_resized(info: object) -> None:
    global _grant_at_start
    if is_started_here() and _grant_at_start != (now := os.environ.get(GRANT_VARIABLE, "{}")):
        _grant_at_start = now
        size = {name: amount for name, amount in json.loads(now).items() if amount and name != "processes"}
        warn(
            f"This kernel now has {format_resources(size)}, and its Ray keeps the size that it started with. "
            "Call ray.shutdown() and ray.init() to give it the new one."
        )


def join(gcs: str, address: str) -> dict[str, Any]:
    """Make this kernel a node of another kernel's Ray. The kernel exits when its raylet does."""
    _prepare()
    params = importlib.import_module("ray._private.parameter").RayParams(gcs_address=gcs, node_ip_address=address)
    node = importlib.import_module("ray._private.node").Node(params, head=False, shutdown_at_exit=False)

    def exit_with_raylet() -> None:
        code = node.all_processes["raylet"][0].process.wait()
        os.write(2, b"Its raylet exited with code %d.\n" % code)
        os._exit(1)

    threading.Thread(target=exit_with_raylet, name="raykernels-raylet", daemon=True).start()
    return {}
