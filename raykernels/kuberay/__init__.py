"""A Ray cluster for kernels on Kubernetes, from one short file. It needs the extra `kuberay`.

Each function takes the file's path, or the same as a dict.
"""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ..errors import InvalidRequest

if TYPE_CHECKING:
    from .checks import Finding
    from .files import check, kernelspecs, render
    from .operations import down, prepare, scale, status, up
    from .watching import Status

__all__ = ["Finding", "Status", "check", "down", "kernelspecs", "prepare", "render", "scale", "status", "up"]
_MODULE_OF = {"Finding": "checks", "Status": "watching", "check": "files", "kernelspecs": "files", "render": "files"}


def _require_extra() -> None:
    if not find_spec("lightkube"):
        raise InvalidRequest("The KubeRay plugin needs lightkube. Run `pip install 'raykernels[kuberay]'`.")


def __getattr__(name: str) -> Any:
    """Import a public name at first use, so that `raykernels --help` can list the plugin without the extra."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_extra()
    return getattr(importlib.import_module(f".{_MODULE_OF.get(name, 'operations')}", __name__), name)
