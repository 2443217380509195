"""How much memory this process may use: the limits of its cgroups, v1 or v2, and of the host.

Ray reads only the root cgroup, so it misses a limit that systemd or Slurm set further down.
"""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from . import mounts
from .mounts import PROC

# The limit, the use, and the parts of the use that the kernel can drop. Shared memory is not among those.
_FILES = {
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
    "cgroup2": ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
}


def memory(proc: Path = PROC) -> tuple[int, int]:
    """Return the bytes in use (less reclaimable cache) and the limit, at the level that has the least room left."""
    return min(_levels(proc), key=lambda level: level[1] - level[0])


def limit(proc: Path = PROC) -> int:
    """Return the lowest memory limit among the host and this process's cgroups."""
    return min(most for _, most in _levels(proc))


def dies_together(proc: Path = PROC) -> bool:
    """Whether Linux kills all processes of this container, rather than one, when it runs out of memory."""
    switches = (folder / "memory.oom.group" for _, folder in _folders(proc))
    return any(switch.exists() and switch.read_text().strip() == "1" for switch in switches)


def _levels(proc: Path) -> Iterator[tuple[int, int]]:
    host = psutil.virtual_memory()
    yield host.total - host.available, host.total
    for version, folder in _own_limited(int(time.monotonic() // 30)) if proc == PROC else _folders(proc):
        if (level := _level(version, folder)) and level[1] < host.total:
            yield level


def _level(version: str, folder: Path) -> tuple[int, int] | None:
    limit_file, use_file, reclaimable = _FILES[version]
    try:
        stat = {key: int(value) for key, value in map(str.split, (folder / "memory.stat").read_text().splitlines())}
        most = int((folder / limit_file).read_text())
        used = int((folder / use_file).read_text()) - sum(stat.get(key, 0) for key in reclaimable)
    except (OSError, ValueError):  # no memory controller at this level, or its limit is "max"
        return None
    # In a container the cgroups above cannot be seen, but v1 passes their limit down.
    return max(used, 0), min(most, stat.get("hierarchical_memory_limit", most))


@functools.lru_cache(1)
def _own_limited(period: int) -> list[tuple[str, Path]]:
    """Return the cgroups that have a limit. Reading them all takes milliseconds, so it is cached for a `period`."""
    total = psutil.virtual_memory().total
    return [place for place in _folders(PROC) if (level := _level(*place)) and level[1] < total]


def _folders(proc: Path) -> Iterator[tuple[str, Path]]:
    """Yield the version and folder of this process's cgroup, and of each visible one above it."""
    try:
        lines = os.fsdecode((proc / "self/cgroup").read_bytes()).splitlines()
    except OSError:
        return
    own = {}
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for mount in mounts.table(proc):
        group = own.get(mount.filesystem)
        if group is None or (mount.filesystem == "cgroup" and "memory" not in mount.options):
            continue
        # A container may be told its path on the host while only its own part of the tree is mounted.
        inside = group.relative_to(mount.root) if group.is_relative_to(mount.root) else Path()
        if ".." not in inside.parts:
            for level in (inside, *inside.parents):
                yield mount.filesystem, mount.point / level
