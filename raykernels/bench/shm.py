"""What an object store on disk costs: the same stream of objects through two Rays that differ only in that.

A store on disk keeps up until Linux starts to write its pages back, by default at a tenth of memory. So the store
is large, and is turned over several times.
"""

from __future__ import annotations

import collections
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ..cluster.bootstrap.orders import QUIET
from ..errors import RayKernelsError
from ..node.environment import short_tmp
from ..node.linux import cgroups, mounts, shm
from ..policy import health
from ..units import format_size
from .harness import Bench, Figure, Row, times_as_much

SMALLEST, LARGEST = 2**27, 2**33
TURNS = 3


class Stream(NamedTuple):
    """The speeds of put and get in GiB a second, for each time that the store was turned over."""

    filesystem: str
    put: list[float]
    get: list[float]


def measure(bench: Bench) -> list[Row]:
    """Runs on this machine, whatever the cluster. Fewer runs than turns ask for a quick look, at a small store."""
    disk = _disk()
    used, limit = cgroups.memory()
    room = min(shutil.disk_usage(shm.SHM).free, shutil.disk_usage(disk).free)
    most = LARGEST if bench.runs >= TURNS else 2 * SMALLEST
    capacity = int(min(most, (limit - used) * health.STORE_SHARE, room * 0.9))
    if capacity < SMALLEST:
        raise RayKernelsError(
            f"There is room for a store of only {format_size(capacity)} in both /dev/shm and {disk}, and the "
            f"comparison needs {format_size(SMALLEST)}. See `raykernels doctor`."
        )
    streams = []
    for done, folder in enumerate((shm.SHM, disk)):
        bench.progress("shm", done, 2)
        streams.append(_run(folder, capacity))
    bench.progress("shm", 2, 2)
    in_memory, on_disk = streams
    return [
        times_as_much(
            f"{what}, {format_size(capacity)} store",
            "GiB/s",
            Figure.of(f"in memory ({in_memory.filesystem})", ours),
            Figure.of(f"on disk ({on_disk.filesystem})", theirs),
            "times faster",
        )
        for what, ours, theirs in (
            ("ray.put", in_memory.put, on_disk.put),
            ("ray.get and read", in_memory.get, on_disk.get),
        )
    ]


def _disk() -> Path:
    for folder in (Path(tempfile.gettempdir()), Path("/var/tmp")):
        if (mount := mounts.holding(folder.resolve())) and not health.in_memory(mount.filesystem):
            return folder
    raise RayKernelsError("The comparison needs Linux, and a temporary folder on disk. Point TMPDIR at one.")


def _run(folder: Path, capacity: int) -> Stream:
    """Measure one store in a new process, since this one may be connected to another Ray."""
    with tempfile.TemporaryDirectory(prefix="raykernels-", dir=short_tmp()) as session:
        command = [sys.executable, "-m", __name__, str(folder), str(capacity), session]
        done = subprocess.run(command, env={**os.environ, **QUIET}, capture_output=True, text=True)
    if done.returncode:
        raise RayKernelsError(f"The run with its store in {folder} failed:\n{done.stderr[-2000:]}")
    return Stream(*json.loads(done.stdout.splitlines()[-1]))


def _stream(folder: str, capacity: int, session: str) -> Stream:
    import ray

    from ..cluster.private import core

    core.start_quiet_head(
        num_cpus=0,
        object_store_memory=capacity,
        logging_level=logging.ERROR,
        _plasma_directory=folder,
        _temp_dir=session,
    )
    try:
        size = min(2**26, capacity // 16)
        count = capacity // size
        source, target = memoryview(bytearray(b"\1") * size), memoryview(bytearray(b"\2") * size)
        # Half of the store is live, so nothing spills.
        live: collections.deque[ray.ObjectRef] = collections.deque(maxlen=count // 2)
        puts, gets = [], []
        for _ in range(1 + TURNS):
            putting = getting = 0.0
            for _ in range(count):
                started = time.perf_counter()
                live.append(ray.put(pickle.PickleBuffer(source)))
                put = time.perf_counter()
                target[:] = ray.get(live[0])
                putting, getting = putting + put - started, getting + time.perf_counter() - put
            puts.append(count * size / 2**30 / putting)
            gets.append(count * size / 2**30 / getting)
        mount = mounts.holding(Path(folder).resolve())
        return Stream(mount.filesystem if mount else "unknown", puts[1:], gets[1:])  # the first turn touches the pages
    finally:
        ray.shutdown()


if __name__ == "__main__":
    print(json.dumps(_stream(sys.argv[1], int(sys.argv[2]), sys.argv[3])))
