"""Many kernels: thirty asked for at once, a hundred alive, and what fifty idle ones cost. It needs 12 GiB."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from ..client import clusters
from ..client.kernel import Kernel
from ..cluster.orders import QUIET
from ..config import Config, Pool
from ..errors import RayKernelsError
from ..units import format_size
from . import start
from .harness import LOCAL, OURS, SLIVER, Bench, Figure, Row, client_of, run_cell, settle, times_as_much, times_less
from .latency import CELL

AT_ONCE, FEW, IDLE, MANY = 30, 10, 50, 100
MEMORY_EACH = 120 * 2**20
WATCH_FOR = 4

_BARE_ACTORS = """
import ray, sys
ray.init(sys.argv[1], logging_level="ERROR")
class Bare:
    async def ready(self): pass
actors = []
for _ in range(int(sys.argv[2])):
    actors.append(ray.remote(num_cpus=0)(Bare).remote())
    ray.get(actors[-1].ready.remote())
print("ready", flush=True)
sys.stdin.read()
"""


def measure(bench: Bench) -> list[Row]:
    if (free := psutil.virtual_memory().available) < MANY * MEMORY_EACH:
        raise RayKernelsError(
            f"{MANY} kernels need {format_size(MANY * MEMORY_EACH)} of memory, and {format_size(free)} is free. "
            "Run this on a larger machine."
        )
    return [_at_once(bench), *_growing(bench)]


def _at_once(bench: Bench) -> Row:
    def all_answer(begin: start.Begin) -> float:
        def one(stack: contextlib.ExitStack) -> None:
            start.answer(begin, stack, CELL)

        clusters.up(clusters.find(bench.cluster), None)  # returns when the pool is full
        settle(30)
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(AT_ONCE) as threads:
            stacks = [stack.enter_context(contextlib.ExitStack()) for _ in range(AT_ONCE)]
            began = time.perf_counter()
            list(threads.map(one, stacks))
            return time.perf_counter() - began

    what, ways = f"{AT_ONCE} kernels at once", {OURS: start.ours(bench, num_cpus=SLIVER), LOCAL: start.local}
    with bench.configured(Config(pool=Pool(spares=AT_ONCE))):
        trials = {label: functools.partial(all_answer, begin) for label, begin in ways.items()}
        found = bench.interleave(what, trials, bench.runs // 3 + 1)
    return times_less(what, "s", found[OURS], found[LOCAL], target="5 or more")


def _growing(bench: Bench) -> list[Row]:
    begin = start.ours(bench, num_cpus=SLIVER)
    alive: list[Kernel] = []

    def grow(count: int) -> None:
        while len(alive) < count:
            bench.progress("Starting kernels", len(alive), MANY)
            alive.append(stack.enter_context(bench.start(num_cpus=SLIVER)))
            alive[-1].execute(CELL)
        settle(30)

    def timings() -> tuple[Figure, Figure]:
        label = f"{len(alive)} alive"
        with client_of(alive[-1].connection_file) as client:
            trips = bench.interleave("Round trips", {label: lambda: run_cell(client, CELL)}, 100 * bench.runs)
        starts = bench.interleave("Starts", {label: lambda: start.first_result(begin)}, 2 * bench.runs)
        return trips[label], starts[label]

    with contextlib.ExitStack() as stack:
        grow(1)
        ray_head = _head(alive[0].info().pid)
        grow(FEW)
        few = timings()
        grow(IDLE)
        ours = _cpu(bench, OURS, ray_head)
        grow(MANY)
        many = timings()
    bare = _cpu_of_bare_actors(bench, ray_head)
    what, excess = f"CPU with {IDLE} idle kernels", ours.median - bare.median
    return [
        times_as_much(f"Round trip with {MANY} kernels", "ms", many[0], few[0], target="1.2 or less"),
        times_as_much(f"Start with {MANY} kernels", "ms", many[1], few[1], target="1.2 or less"),
        Row(what, "% of a core", ours, bare, excess, "points more", "under 2"),
    ]


def _head(kernel_pid: int | None) -> psutil.Process:
    """The child of ours from which the whole embedded cluster descends."""
    line = psutil.Process(kernel_pid).parents()
    return line[line.index(psutil.Process()) - 1]


def _cpu(bench: Bench, label: str, head: psutil.Process) -> Figure:
    family = [head, *head.children(recursive=True)]

    def used() -> dict[int, float]:
        seconds = {}
        for process in family:
            with contextlib.suppress(psutil.Error):
                seconds[process.pid] = sum(process.cpu_times()[:2])
        return seconds

    def percent() -> float:
        began, before = time.monotonic(), used()
        time.sleep(WATCH_FOR)
        elapsed = time.monotonic() - began
        return 100 * sum(after - before[pid] for pid, after in used().items()) / elapsed

    return bench.interleave(f"Idle CPU: {label}", {label: percent})[label]


def _cpu_of_bare_actors(bench: Bench, head: psutil.Process) -> Figure:
    command = [sys.executable, "-c", _BARE_ACTORS, str(clusters.find(bench.cluster).ray), str(IDLE)]
    pipe, env = subprocess.PIPE, {**os.environ, **QUIET}
    bench.progress("Starting bare actors", 0, 1)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as driver:
        assert driver.stdout
        if b"ready\n" not in driver.stdout:
            raise RayKernelsError(f"Ray could not start {IDLE} actors. Its message is above.")
        settle(30)
        return _cpu(bench, "bare actors", head)
