"""Makes libraries that size themselves for the machine they run on work within the kernel's grant."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..protocol import PRIVATE_RAY_HOOK

_ONLY_FOR_A_NEW_CLUSTER = (
    *("num_cpus", "num_gpus", "resources", "labels", "object_store_memory"),
    *("_memory", "_system_config", "_node_name", "_enable_object_reconstruction"),
)
_count_of_node = os.cpu_count

last_ray_init: dict[str, Any] = {}
"""The arguments with which the user's code last joined Ray."""


def install() -> None:
    """Call this in the template, before a preloaded module can take the functions that it replaces."""
    os.cpu_count = cpu_count
    if "ray" in sys.modules:
        _wrap_init(sys.modules["ray"])
    else:
        sys.meta_path.insert(0, _AfterRayImport())


def cpu_count() -> int | None:
    """Return the number of CPUs that the kernel was granted.

    Python reads PYTHON_CPU_COUNT from 3.13 on, and only as it starts. This follows a resize as well.
    """
    granted = os.environ.get("PYTHON_CPU_COUNT", "")
    return int(granted) if granted.isdecimal() else _count_of_node()


class _AfterRayImport:
    """An import finder that has `_wrap_init` run once Ray has been imported."""

    _finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "ray" or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if hasattr(module, "init"):  # else it is a file of the user's that is called ray.py
                    _wrap_init(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _wrap_init(ray: Any) -> None:
    """Libraries call `ray.init(num_cpus=...)` to start a Ray of their own. With a cluster at hand Ray refuses that."""
    stock = ray.init

    @functools.wraps(stock)
    def init(address: str | None = None, **options: Any) -> Any:
        if address == "auto" and os.environ.get("RAY_RUNTIME_ENV_HOOK") == PRIVATE_RAY_HOOK:
            address = None  # the cluster that it means is the kernel's own
        joins = address is None and os.environ.get("RAY_ADDRESS", "local") != "local"
        ignored = [name for name in _ONLY_FOR_A_NEW_CLUSTER if joins and options.pop(name, None)]
        if not ray.is_initialized():
            last_ray_init.clear()
            last_ray_init.update(options, address=address)
            if ignored:
                print(f"raykernels: ray.init() joins this kernel's cluster, so it ignores {', '.join(ignored)}.")
        return stock(address, **options)

    ray.init = init
    sys.modules[stock.__module__].init = init  # type: ignore[attr-defined]  # where pickle looks for it
