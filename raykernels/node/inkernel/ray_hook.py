"""What `ray.init()` inside a kernel adds to its runtime_env: the kernel's own, and the kernel's folder."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import packages, ray_folder

_EXCLUSIVE = ("pip", "uv", "conda", "container", "image_uri")


def hook(runtime_env: Mapping[str, Any] | None) -> dict[str, Any]:
    given = {key: value for key, value in (runtime_env or {}).items() if value is not None}
    own = json.loads(os.environ.get("RAYKERNELS_RUNTIME_ENV") or "{}")
    if any(key in given for key in _EXCLUSIVE):  # Ray takes only one of these
        own = {key: value for key, value in own.items() if key not in _EXCLUSIVE}
    merged = own | given
    if isinstance(given.get("env_vars"), dict):
        merged["env_vars"] = own.get("env_vars", {}) | given["env_vars"]
    inherited = list(own.get("py_modules", []))
    folder = os.environ.get("RAYKERNELS_WORKDIR")
    if folder and "working_dir" not in given:
        merged |= ray_folder.for_tasks(Path(folder), merged.get("worker_process_setup_hook"))
        if own.get("working_dir", "").endswith(".zip") and merged["working_dir"] != own["working_dir"]:
            inherited.insert(0, own["working_dir"])
    if inherited and isinstance(modules := given.get("py_modules", []), list):  # else Ray says what is wrong with it
        merged["py_modules"] = [*modules, *(uri for uri in inherited if uri not in modules)]
    return packages.for_ray_tasks(merged)
