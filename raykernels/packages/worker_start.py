"""The `sitecustomize` of a kernel's Ray workers, which puts the kernel's packages on their import path.

`workers.stage` copies this file, so it imports nothing of raykernels. It must not import a package that the kernel has
another version of, so the building is done in a process of its own.
"""

from __future__ import annotations

import fcntl
import importlib.machinery
import importlib.util
import json
import os
import site
import socket
import subprocess
import sys
import zlib

_HERE = os.path.dirname(__file__)
_BUILDING = "RAYKERNELS_BUILDING"
_problem = ""


def _prefixes() -> list[list[str]] | None:
    """Return each layer's prefix and folder of packages. The first worker on a node leaves them for the others."""
    global _problem
    answer = os.path.join(_HERE, f"layers-{zlib.crc32(os.fsencode(sys.prefix))}")
    if (prefixes := _read(answer)) is not None:
        return prefixes
    # In its own session the build goes on if Ray gives up on a worker that is slow to start. The next one waits for it.
    done = subprocess.run(
        [sys.executable, "-m", "raykernels.packages.workers", _HERE, answer],
        env={**os.environ, _BUILDING: "1"},
        cwd="/",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    _problem = done.stderr.strip()[-4000:]
    return _read(answer)


def _read(answer: str) -> list[list[str]] | None:
    if not os.path.exists(answer):
        return None
    with open(answer, "rb") as file:
        prefixes: list[list[str]] = json.load(file)
    return prefixes if all(os.path.isdir(prefix) for prefix, _ in prefixes) else None  # else they have expired


def _use(prefixes: list[list[str]], *, first: bool) -> None:
    before = list(sys.path)
    for prefix, packages in prefixes:
        if os.path.exists(in_use := os.path.join(os.path.dirname(prefix), "in-use")):  # as `store.hold` does
            fcntl.flock(os.open(in_use, os.O_RDWR), fcntl.LOCK_SH)
            os.utime(in_use)
        sys.path.append(packages)
        for name in sorted(os.listdir(packages)):
            if name.endswith(".pth") and name != "_raykernels.pth":
                site.addpackage(packages, name, None)
    if first:
        at = next((i for i, entry in enumerate(before) if entry.endswith(("site-packages", "dist-packages"))), 0)
        sys.path[:] = [*before[:at], *sys.path[len(before) :], *before[at:]]
    os.environ["PATH"] = os.pathsep.join([*(f"{prefix}/bin" for prefix, _ in prefixes), *os.get_exec_path()])


def refuse() -> None:
    """Ray calls this in a worker that has connected, and fails that worker's task with the error."""
    raise RuntimeError(f"The kernel's packages are missing on {socket.gethostname()}. {_problem}")


def _run_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != os.path.dirname(_HERE)]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _start() -> None:
    _run_hidden_sitecustomize()
    with open(os.path.join(_HERE, "kernel"), "rb") as file:
        kernel = json.load(file)
    if list(sys.version_info[:2]) != kernel["python"]:  # another Python, which a task runs, inherits the import path
        return
    if importlib.util.find_spec("raykernels") is None:  # a conda environment gets the kernel's packages behind its own
        for packages in kernel["sites"]:
            site.addsitedir(packages)
    if _BUILDING not in os.environ:
        if (prefixes := _prefixes()) is None:
            os.environ["__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"] = "sitecustomize.refuse"
        else:
            # Ray makes an environment for a task that names packages of its own, and those come first.
            is_kernels = any(packages.startswith(sys.prefix) for packages in kernel["sites"])
            _use(prefixes, first=is_kernels or "runtime_resources" not in sys.prefix)


if __name__ == "sitecustomize":
    _start()
