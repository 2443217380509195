"""What many living kernels cost: a hundred with an actor each, and 300 that share actors. It needs 12 GiB."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil

from ..client import loop
from ..client.bridge.link import Link
from ..client.discovery import booting, clusters
from ..client.kernel import Kernel
from ..cluster.bootstrap.orders import QUIET
from ..errors import RayKernelsError
from ..units import format_size
from ..wire import ops
from . import start
from .harness import OURS, SLIVER, Bench, Figure, Row, client_of, run_cell, settle, times_as_much
from .latency import CELL

FEW, IDLE, MANY, SHARING = 10, 50, 100, 300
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
    return [*_shared(bench), *_growing(bench)]


def _shared(bench: Bench) -> list[Row]:
    alive: list[Kernel] = []

    def round_trip(count: int) -> Figure:
        while len(alive) < count:
            bench.progress("Starting kernels that share actors", len(alive), count)
            alive.append(bench.start(num_cpus=SLIVER / 2, shared_actor=True))
        alive[0].execute(CELL)
        settle()
        with client_of(alive[0].connection_file) as client:
            label = f"{count} alive"
            return bench.interleave("Round trips", {label: lambda: run_cell(client, CELL)}, 50 * bench.runs)[label]

    def idle_cpu() -> float:
        began, before = time.monotonic(), _seconds(ours)
        time.sleep(WATCH_FOR)
        return 100 * _used_since(before) / (time.monotonic() - began)

    try:
        few, many = round_trip(FEW), round_trip(SHARING)
        time.sleep(WATCH_FOR)  # a kernel is watched more closely for its first idle seconds
        actors, ours = _ours(alive[0])
        cpu = bench.interleave("Idle CPU", {OURS: idle_cpu}, bench.runs // 2 + 1)[OURS]
        limits = list(_limits(bench, actors, alive))
    finally:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(Kernel.close, alive))
    what, core = f"{SHARING} kernels, shared_actor", Figure.of("a core", [100])
    return [
        times_as_much(f"Round trip with {what}", "ms", many, few, target="1.2 or less"),
        times_as_much(f"Idle CPU with {what}", "% of a core", cpu, core, "of it", "0.1 or less"),
        *limits,
    ]


def _limits(bench: Bench, actors: list[psutil.Process], alive: list[Kernel]) -> Iterator[Row]:
    """The relay and the controller each run on one thread. So each can do what its CPU time for one unit allows."""

    def per_core(what: str, unit: str, name: str, work: Callable[[], float]) -> Row:
        [pid] = [actor.pid for actor in actors if actor.cmdline()[0].startswith(f"ray::{name}")]
        bench.progress(what, 0, 1)
        began, before = time.monotonic(), _seconds([pid])
        done = work()
        took, used = time.monotonic() - began, _used_since(before)
        alone, here = Figure.of("with a core to itself", [done / used]), Figure.of("here", [done / took])
        return times_as_much(what, unit, alone, here, "times as many")

    def flood(ask: Callable[[Link], Awaitable[object]]) -> float:
        async def keep_asking(link: Link) -> int:
            count = 0
            while time.monotonic() < end:
                await ask(link)
                count += 1
            return count

        async def all_ask() -> int:
            return sum(await asyncio.gather(*(keep_asking(kernel._bridge.link) for kernel in alive[::5])))

        end = time.monotonic() + WATCH_FOR / 2
        return loop.run(all_ask())

    def idle() -> float:
        time.sleep(WATCH_FOR)
        return WATCH_FOR * len(alive)

    def start_many() -> float:
        for _ in range(FEW * 5):
            bench.start(num_cpus=SLIVER / 2, shared_actor=True).close()
        return FEW * 5

    yield per_core("Idle kernels, for the relay", "kernels", "Relay", idle)
    yield per_core("Idle kernels, for the controller", "kernels", "Controller", idle)
    # A question to a kernel and its answer are two messages.
    ask_kernel = functools.partial(flood, lambda link: link.call(ops.Describe()))
    yield per_core("Messages through the relay", "messages/s", "Relay", lambda: 2 * ask_kernel())
    ask_controller = functools.partial(flood, lambda link: link.ask(ops.ListProfiles()))
    yield per_core("Calls to the controller", "calls/s", "Controller", ask_controller)
    yield per_core("Starts and closes, for the controller", "kernels/s", "Controller", start_many)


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
            cpu = _cpu(bench, alive[0], bare)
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


def _ours(kernel: Kernel) -> tuple[list[psutil.Process], list[int]]:
    """Return our actors on a kernel's node, and the pids of those and of all below them."""
    raylet = next(process for process in psutil.Process(kernel.info().pid).parents() if process.name() == "raylet")
    actors = [process for process in raylet.children() if "".join(process.cmdline()[:1]).startswith(_OURS)]
    return actors, [process.pid for actor in actors for process in (actor, *actor.children(recursive=True))]


def _cpu(bench: Bench, kernel: Kernel, bare_pids: list[int]) -> Row:
    """Compare idle CPU use over the same seconds, since Ray's workers drift by more than the difference."""
    samples = []
    for run in range(bench.runs):
        bench.progress("Idle CPU", run, bench.runs)
        actors, ours = _ours(kernel)
        began, before = time.monotonic(), (_seconds(ours), _seconds(bare_pids))
        time.sleep(WATCH_FOR)
        percent = 100 / (time.monotonic() - began)
        used, bare = map(_used_since, before)
        samples.append((percent * used, percent * bare * len(actors) / len(bare_pids)))
    service, as_many = (
        Figure.of(label, side) for label, side in zip((OURS, "bare actors"), zip(*samples, strict=True), strict=True)
    )
    excess = service.median - as_many.median
    return Row(f"CPU with {IDLE} idle kernels", "% of a core", service, as_many, excess, "points more", "under 2")


def _seconds(pids: Iterable[int]) -> dict[int, float]:
    """The CPU time of each process that is still there. A spare or a checkpoint's writer may have ended."""
    found = {}
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found[pid] = sum(psutil.Process(pid).cpu_times()[:2])
    return found


def _used_since(before: dict[int, float]) -> float:
    return sum(seconds - before[pid] for pid, seconds in _seconds(before).items())
