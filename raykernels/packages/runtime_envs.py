"""Keeps raykernels importable in the Ray workers that run in a user's runtime_env."""

from __future__ import annotations

import hashlib
import io
import zipfile
from collections.abc import Mapping
from typing import Any

from ..errors import InvalidRequest
from ..policy.admission import merge_runtime_envs
from .installed import node_sites

_OF_NODE = "# for the node "


def over_service_env(service: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return `wanted` over the service's own runtime_env, which may be what brings raykernels to the nodes."""
    composed = merge_runtime_envs(service, wanted) if service else dict(wanted)
    if "pip" in service and "conda" in wanted:
        raise InvalidRequest("conda needs raykernels installed on the nodes, and here pip brings it. Use pip instead.")
    if "pip" in service and isinstance(theirs := wanted.get("pip") or wanted.get("uv"), list | dict):
        # Ray would pass our pip on to the actor in any case, and it refuses pip together with uv.
        composed.pop("uv", None)
        options = theirs if isinstance(theirs, dict) and "pip" in wanted else {}
        packages = theirs["packages"] if isinstance(theirs, dict) else theirs
        composed["pip"] = {**service["pip"], **options, "packages": [*service["pip"]["packages"], *packages]}
    return composed


def pip_for_node(pip: Mapping[str, Any], node_id: str | None) -> dict[str, Any]:
    """Return a `pip` that installs the same, and that Ray builds in this node's own folder, or in the usual one."""
    packages = [line for line in pip["packages"] if not line.startswith(_OF_NODE)]
    return {**pip, "packages": [*packages, _OF_NODE + node_id] if node_id else packages}


def conda_fallback() -> tuple[str, bytes]:
    """Return the URI and the bytes of a module for `py_modules` that puts the nodes' packages behind a conda's.

    Ray requires one Python version of all its workers, so those packages suit the conda environment's interpreter.
    """
    source = "import site\n" + "".join(f"site.addsitedir({folder!r})\n" for folder in node_sites())
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo("sitecustomize.py"), source)
    return f"gcs://_ray_pkg_{hashlib.sha256(source.encode()).hexdigest()[:32]}.zip", packed.getvalue()
