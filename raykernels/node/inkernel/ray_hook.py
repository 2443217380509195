"""What `ray.init()` inside a kernel adds to its runtime_env: the kernel's own, and the modules beside the notebook."""

from __future__ import annotations

import atexit
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...errors import RayKernelsError
from ...sync import rules as sync
from ...sync.folder import Folder
from ...sync.index import Index
from ...sync.rules import Limits
from ...units import format_size

MAX_SIZE = 50 * 2**20
MAX_DATA_FILE = 2**20
"""A package's other files, such as templates and tables, go with it if they are no larger than this."""
_CODE = (".py", ".so")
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
    # As a working_dir the modules are one upload, and Ray keeps the kernel's own path out of its workers' sys.path.
    if folder and "working_dir" not in given and (staged := _stage(Path(folder))):
        merged["working_dir"] = staged
        if own.get("working_dir", "").endswith(".zip"):
            inherited.insert(0, own["working_dir"])
    if inherited and isinstance(modules := given.get("py_modules", []), list):  # else Ray says what is wrong with it
        merged["py_modules"] = [*modules, *(uri for uri in inherited if uri not in modules)]
    return merged


def _stage(folder: Path) -> str | None:
    """A copy of the folder's modules and packages, without the data that lies among them, for Ray to upload."""
    index = Index(Folder(folder), Limits(total=2**62))
    try:
        index.refresh()
        sizes = {path: stamp.size for path, stamp in index.stamps.items() if stamp.kind == "file"}
        modules, left = _choose(sizes)
        left += [name for name, why in index.left.items() if why == sync.CROWDED and _is_package(folder, name)]
        staged = _copy(folder, modules) if modules else None
    except (OSError, RayKernelsError) as error:
        print(f"raykernels: Ray tasks will not have the modules in {folder}: {error}", file=sys.stderr)
        return None
    finally:
        index.close()
    if left:
        print(
            f"raykernels: Ray tasks will not have {', '.join(sorted(left)[:10])}: the modules beside a notebook "
            f"may hold {format_size(MAX_SIZE)} and {Limits().files:,} files in all. List what tasks do not need in "
            f"{sync.OWN_RULES}, or name what they do in ray.init(runtime_env={{'py_modules': [...]}}).",
            file=sys.stderr,
        )
    return staged


def _is_package(folder: Path, name: str) -> bool:
    return (folder / name / "__init__.py").is_file()


def _choose(sizes: Mapping[str, int]) -> tuple[dict[str, list[str]], list[str]]:
    """The files of each top-level module that fits, smallest first, and the names of those that do not."""
    modules: dict[str, list[str]] = {}
    for path, size in sizes.items():
        top, nested, _ = path.partition("/")
        if not nested:
            wanted = top.endswith(".py") and top[:-3].isidentifier()
        else:
            data = f"{top}/__init__.py" in sizes and size <= MAX_DATA_FILE and not path.endswith(".ipynb")
            wanted = top.isidentifier() and (path.endswith(_CODE) or data)
        if wanted:
            modules.setdefault(top, []).append(path)
    weights = {top: sum(sizes[path] for path in paths) for top, paths in modules.items()}
    left, room = [], MAX_SIZE
    for top in sorted(weights, key=lambda top: (weights[top], top)):
        if weights[top] > room:
            left.append(top)
            del modules[top]
        else:
            room -= weights[top]
    return modules, left


def _copy(folder: Path, modules: Mapping[str, list[str]]) -> str:
    stage = Path(tempfile.mkdtemp(prefix="raykernels-modules-"))
    atexit.register(shutil.rmtree, stage, ignore_errors=True)
    for paths in modules.values():
        for path in paths:
            (stage / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / path, stage / path)
    return str(stage)
