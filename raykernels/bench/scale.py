"""Many kernels: thirty asked for at once, a hundred alive, and what fifty idle ones cost. It needs 12 GiB."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from ..client.discovery import booting, clusters
from ..client.kernel import Kernel
from ..cluster.bootstrap.orders import QUIET
from ..config import Config, Pool
from ..errors import RayKernelsError
from ..units import format_size
from . import start
from .harness import LOCAL, OURS, SLIVER, Bench, Figure, Row, client_of, run_cell, settle, times_as_much, times_less
from .latency import CELL

AT_ONCE, FEW, IDLE, MANY = 30, 10, 50, 100
MEMORY_EACH = 120 * 2**20
WATCH_FOR = 10
_OURS = tuple(f"ray::{name}" for name in ("Controller", "Relay", "Preemptor", "TemplateActor", "KernelActor"))

_BARE_ACTORS = """
import os, ray, sys
ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
class Bare:
    async def pid(self): return os.getpid()
actors, kind = [], ray.remote(num_cpus=0)(Bare)
for count in map(int, sys.stdin):
    while len(actors) < count:
        actors += [kind.remote(), kind.remote()]
        ray.get(actors[-1].pid.remote())
    del actors[count:]
    print("pids", *ray.get([actor.pid.remote() for actor in actors]), flush=True)
os._exit(0)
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
        settle()

    def timings(others: str) -> tuple[Figure, Figure]:
        label = f"{len(alive)} alive{others}"
        with client_of(alive[-1].connection_file) as client:
            trips = bench.interleave("Round trips", {label: lambda: run_cell(client, CELL)}, 50 * bench.runs)
        starts = bench.interleave("Starts", {label: lambda: start.first_result(begin)})
        return trips[label], starts[label]

    with contextlib.ExitStack() as stack:
        grow(FEW)
        few = timings("")
        with _bare_actors(bench, MANY - FEW) as keep:
            crowded = timings(f" and {MANY - FEW} bare actors")
            bare = keep(IDLE)
            grow(IDLE)
            cpu = _cpu(bench, _head(alive[0].info().pid), bare)
        grow(MANY)
        many = timings("")
    rows = []
    for index, what in enumerate((f"Round trip with {MANY} kernels", f"Start with {MANY} kernels")):
        rows.append(times_as_much(what, "ms", many[index], few[index], target="1.2 or less"))
        rows.append(times_as_much(what, "ms", many[index], crowded[index]))
    return [*rows, cpu]


@contextlib.contextmanager
def _bare_actors(bench: Bench, count: int) -> Iterator[Callable[[int], list[int]]]:
    """Start actors that do nothing. Yield a function that keeps only so many of them, and returns their pids."""

    def keep(count: int) -> list[int]:
        assert driver.stdin and driver.stdout
        print(count, file=driver.stdin, flush=True)
        if not (pids := next((line.split()[1:] for line in driver.stdout if line.startswith("pids ")), None)):
            raise RayKernelsError(f"Ray could not start {count} actors. Its message is above.")
        settle()
        return list(map(int, pids))

    command = [sys.executable, "-c", _BARE_ACTORS, str(clusters.find(bench.cluster).ray)]
    pipe, env = subprocess.PIPE, booting.environment(QUIET)
    bench.progress("Starting bare actors", 0, 1)
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as driver:
        keep(count)
        yield keep


def _head(kernel_pid: int | None) -> psutil.Process:
    """The child of ours from which the whole embedded cluster descends."""
    line = psutil.Process(kernel_pid).parents()
    return line[line.index(psutil.Process()) - 1]


def _cpu(bench: Bench, head: psutil.Process, bare_pids: list[int]) -> Row:
    """Compare idle CPU use over the same seconds, since Ray's workers drift by more than the difference."""
    actors = [process for process in head.children(recursive=True) if "".join(process.cmdline()[:1]).startswith(_OURS)]
    ours = [process.pid for actor in actors for process in (actor, *actor.children(recursive=True))]
    samples = []
    for run in range(bench.runs):
        bench.progress("Idle CPU", run, bench.runs)
        began, before = time.monotonic(), (_seconds(ours), _seconds(bare_pids))
        time.sleep(WATCH_FOR)
        percent = 100 / (time.monotonic() - began)
        used, bare = _seconds(ours) - before[0], _seconds(bare_pids) - before[1]
        samples.append((percent * used, percent * bare * len(actors) / len(bare_pids)))
    service, as_many = (
        Figure.of(label, side) for label, side in zip((OURS, "bare actors"), zip(*samples, strict=True), strict=True)
    )
    excess = service.median - as_many.median
    return Row(f"CPU with {IDLE} idle kernels", "% of a core", service, as_many, excess, "points more", "under 2")


def _seconds(pids: list[int]) -> float:
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
