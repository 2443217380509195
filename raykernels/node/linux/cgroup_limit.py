"""Enforces a kernel's limits with cgroups below our own. They stop what grows too fast for polling to catch."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ..protocol import Limits
from . import children, mounts

PREFIX = "raykernel-"
LEAF = "ray-node"
"""Under cgroup v2, the child that holds the node's own processes, beside the kernels' cgroups."""
_MEMORY_LIMITS = ("memory.limit_in_bytes", "memory.max")
_STEP = 16 * 2**20
_MOST_WEIGHT = 10_000


def _own(controller: str) -> Path | None:
    """Return this process's cgroup, if we can make cgroups in it that have that controller."""
    with contextlib.suppress(OSError, ValueError):
        lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        for mount in mounts.table():
            for _, controllers, path in lines:
                v1 = mount.filesystem == "cgroup" and controller in mount.options
                v1 = v1 and controller in controllers.split(",")
                if (v1 or (mount.filesystem == "cgroup2" and not controllers)) and ".." not in path.split("/"):
                    folder = mount.point / Path(path).relative_to(mount.root)
                    folder = folder.parent if folder.name == LEAF else folder
                    if os.access(folder, os.W_OK) and (v1 or _passes_down(folder, controller)):
                        return folder
    return None


def _is_delegated(folder: Path) -> bool:
    """Whether a cgroup is ours to arrange. One that systemd made is not, unless its unit says Delegate=yes."""
    if not folder.name.endswith((".service", ".scope", ".slice")):
        return True
    return bool({"user.delegate", "trusted.delegate"} & set(os.listxattr(folder)))


def _passes_down(folder: Path, controller: str) -> bool:
    """Have a v2 cgroup give a controller to its children. It can only once its own processes are in one of them."""
    control = folder / "cgroup.subtree_control"
    if controller in control.read_text().split():
        return True
    if controller not in (folder / "cgroup.controllers").read_text().split() or not _is_delegated(folder):
        return False
    if not (folder / "cgroup.type").exists():  # the machine's own root, whose processes are not ours to move
        return False
    (leaf := folder / LEAF).mkdir(exist_ok=True)
    for _ in range(10):  # a process may fork before it is moved
        for pid in (folder / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (leaf / "cgroup.procs").write_text(pid)
        with contextlib.suppress(OSError):
            control.write_text(f"+{controller}")
            if controller == "cpu":  # all of the node's batch work is in there, beside one cgroup for each kernel
                (leaf / "cpu.weight").write_text(str(min(100 * (os.cpu_count() or 1), _MOST_WEIGHT)))
            return True
    return False


def possible(controller: str) -> bool:
    return _own(controller) is not None


def _made(pattern: str) -> Iterator[Path]:
    for parent in filter(None, {_own("memory"), _own("pids"), _own("cpu")}):
        yield from parent.glob(pattern)


def remove(name: str) -> None:
    """Remove the cgroups of a nanny that was killed. Only an empty cgroup can be removed."""
    for folder in _made(name):
        with contextlib.suppress(OSError):
            folder.rmdir()


def sweep() -> None:
    """Remove the empty cgroups of nannies that were killed along with their actors."""
    for folder in _made(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.stat().st_mtime < time.time() - 60:
                folder.rmdir()


def _numbers(folder: Path, *names: str) -> dict[str, int]:
    """Return the numbers in these files, by key. A file that this version of cgroups lacks is skipped."""
    found = {}
    for name in names:
        with contextlib.suppress(OSError):
            for line in (folder / name).read_text().splitlines():
                key, _, number = line.rpartition(" ")
                found[key or name] = int(number)
    return found


class CgroupLimit:
    """The cgroups of one nanny's kernel. None is made until a limit is set, after the kernel has started."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._groups: dict[str, Path] = {}
        self._shared = self._kills = 0
        self.limits = Limits()

    @property
    def active(self) -> bool:
        return "memory" in self._groups

    def set(self, limits: Limits) -> None:
        self.limits = limits
        with contextlib.suppress(OSError):
            if limits.processes and (folder := self._group("pids")):
                (folder / "pids.max").write_text(str(limits.processes))
        with contextlib.suppress(OSError):
            if (limits.limit or self.active) and self._group("memory"):
                self._write()
        with contextlib.suppress(OSError):
            # Under v2 one cgroup serves every controller, so it has a weight whether or not the kernel needs one.
            is_v2 = any((folder / "cgroup.controllers").exists() for folder in self._groups.values())
            if (limits.yields or is_v2 or self.weighs_cpu) and (folder := self._group("cpu")):
                self._write_weight(folder)

    @property
    def weighs_cpu(self) -> bool:
        return "cpu" in self._groups

    def _write_weight(self, folder: Path) -> None:
        cpus = max(self.limits.cpus, 1)
        if (weight := folder / "cpu.weight").exists():
            weight.write_text("1" if self.limits.yields else str(min(int(1000 * cpus), _MOST_WEIGHT)))
        else:
            (folder / "cpu.shares").write_text("2" if self.limits.yields else str(int(1024 * cpus)))

    def _group(self, controller: str) -> Path | None:
        if controller not in self._groups and (parent := _own(controller)):
            (folder := parent / self._name).mkdir(exist_ok=True)
            self._groups[controller] = folder
            moved: set[int] = set()
            while pids := set(children.descendants_of(os.getpid())) - moved:
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        (folder / "cgroup.procs").write_text(str(pid))
                moved |= pids
        return self._groups.get(controller)

    def _write(self) -> None:
        most = self.limits.limit + self.limits.margin + (self._shared if self.limits.frees_shared else 0)
        for name, unlimited in zip(_MEMORY_LIMITS, ("-1", "max"), strict=True):
            if (file := self._groups["memory"] / name).exists():
                file.write_text(str(most) if self.limits.limit else unlimited)

    def tripped(self) -> int:
        """Return the bytes in use if the cgroup has killed since the last call, else 0. This also moves the limit.

        A cgroup counts shared memory, which the kernel's limit does not, so it is raised by as much.
        """
        if not self.active or not self.limits.limit:
            return 0
        folder = self._groups["memory"]
        if (kills := _numbers(folder, "memory.oom_control", "memory.events").get("oom_kill", 0)) > self._kills:
            self._kills = kills
            peak = max(_numbers(folder, "memory.max_usage_in_bytes", "memory.peak").values(), default=0)
            used = (peak or self.limits.limit + self.limits.margin) - self.limits.frees_shared * self._shared
            return used if used > self.limits.limit else 0
        shared = _numbers(folder, "memory.stat").get("shmem", 0)
        if self.limits.frees_shared and abs(shared - self._shared) > _STEP:
            self._shared = shared
            with contextlib.suppress(OSError):
                self._write()
        return 0

    def close(self) -> None:
        self._kills = 0
        while self._groups:
            with contextlib.suppress(OSError):
                self._groups.popitem()[1].rmdir()
