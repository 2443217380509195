"""Jupyter kernels as named actors on a Ray cluster.

The names are imported on first use, so that the launcher and the fork server start quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from . import compat  # noqa: F401

__version__ = "0.2.0"

if TYPE_CHECKING:
    from .client.api import get, list_kernels, start
    from .client.doctor import probe_shm
    from .client.kernel import Kernel
    from .client.result import Result
    from .errors import (
        AccessDenied,
        ClusterUnreachable,
        ExecutionTimeout,
        Infeasible,
        InvalidRequest,
        IsolationUnavailable,
        KernelDied,
        KernelNotFound,
        QuotaExceeded,
        RayKernelsError,
        StartTimeout,
        StateLoss,
    )
    from .model import Checkpoint, KernelInfo, State
    from .node.inkernel.ray_workers import ray_workers

__all__ = [
    "AccessDenied",
    "Checkpoint",
    "ClusterUnreachable",
    "ExecutionTimeout",
    "Infeasible",
    "InvalidRequest",
    "IsolationUnavailable",
    "Kernel",
    "KernelDied",
    "KernelInfo",
    "KernelNotFound",
    "QuotaExceeded",
    "RayKernelsError",
    "Result",
    "StartTimeout",
    "State",
    "StateLoss",
    "get",
    "list_kernels",
    "probe_shm",
    "ray_workers",
    "start",
]

_HOMES = {
    "get": "client.api",
    "list_kernels": "client.api",
    "start": "client.api",
    "probe_shm": "client.doctor",
    "ray_workers": "node.inkernel.ray_workers",
    "Kernel": "client.kernel",
    "Result": "client.result",
    "Checkpoint": "model",
    "KernelInfo": "model",
    "State": "model",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'raykernels' has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES.get(name, 'errors')}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext raykernels`."""
    importlib.import_module(".jupyter.magics", __name__).register(shell)
