"""What a Ray worker does first when it starts for a kernel's job: it enters the kernel's folder, if its node has it.

This module is sent to workers by value, since a node need not have raykernels. It may import only Python and Ray.
"""

from __future__ import annotations

import importlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

MARK = ".raykernels-stage"
"""A file in the copy of the kernel's modules. A task that has a working_dir of its own does not start beside it."""
NAMESPACE = b"raykernels"
_LOOK_EVERY = 0.5
_MOST_NAMED = 5


def setup_hook(
    root: str, cwd: str, paths: list[str], probe: str, key: bytes | None, users_hook: Callable[[], object] | str | None
) -> Callable[[], None]:
    """Return the `worker_process_setup_hook` of a kernel whose project is at `root`.

    `cwd` and `paths`, for imports, are relative to `root`. A node has the kernel's folder if it has the file `probe`.
    What the user must be told goes into Ray's key-value store under `key`, or without one to standard error.
    """

    def enter_the_kernels_folder() -> None:
        if os.path.exists(MARK):
            stage = os.getcwd()
            base = root if os.path.exists(probe) else stage
            os.makedirs(os.path.join(base, cwd), exist_ok=True)
            os.chdir(os.path.join(base, cwd))
            others = [entry for entry in sys.path if entry != stage]
            sys.path[:] = [*(os.path.normpath(os.path.join(base, path)) for path in paths), *others]
            if base == stage:
                _warn(stage, key)
        if isinstance(users_hook, str):
            module, _, name = users_hook.rpartition(".")
            getattr(importlib.import_module(module), name)()
        elif users_hook:
            users_hook()

    return enter_the_kernels_folder


def store() -> Any:
    return importlib.import_module("ray.experimental.internal_kv")


def _warn(stage: str, key: bytes | None) -> None:
    def tell(text: str) -> None:
        if key:
            store()._internal_kv_put(key + text.encode(errors="replace"), b"", namespace=NAMESPACE)
        else:
            print(f"[raykernels] {text}", file=sys.stderr)

    def name_writes(folder: str, seen: set[str]) -> None:
        most = len(seen) + _MOST_NAMED
        while len(seen) < most and os.path.isdir(folder):
            for name in sorted(set(os.listdir(folder)) - seen)[: most - len(seen)]:
                seen.add(name)
                tell(f"A Ray task wrote {name} outside the kernel's folder: on {socket.gethostname()}, in {folder}.")
            time.sleep(_LOOK_EVERY)

    tell(
        "Some Ray tasks run on nodes that cannot see the kernel's folder. They have its modules, but a relative path "
        "there leads into Ray's cache: reads fail, and writes do not come back. Pass data as arguments and results, "
        "use shared or object storage, or keep the tasks on the kernel's node, as Ray Data does for a local:// path."
    )
    threading.Thread(target=name_writes, args=(os.getcwd(), {*os.listdir(), "__pycache__"}), daemon=True).start()
