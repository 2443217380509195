"""Kernels on a cluster that batch work keeps full: what they get, and what that costs the batch work."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..client.discovery import booting, clusters
from ..client.kernel import Kernel
from ..cluster.bootstrap.orders import QUIET
from ..config import Config, Seconds
from ..errors import KernelDied, RayKernelsError
from .harness import OURS, Bench, Figure, Row, client_of, run_cell, settle, times_as_much

EMPTY, FULL = "empty cluster", "full cluster"
TASK = 0.25
"""Seconds of CPU in a batch task."""
BUSY, PERIOD, PARK_AFTER = 2, 20, 0.5
"""A notebook's pattern of work, sped up: seconds busy, seconds per cycle, and idle seconds until it parks."""

_SPIN = """
import contextlib, os, time
def spin(seconds, processes, nice=0, group_nice=0):
    with contextlib.suppress(OSError), open("/proc/self/autogroup", "w") as group:
        group.write(str(group_nice))
    end, before = time.monotonic() + seconds, sum(os.times()[2:4])
    for _ in range(processes):
        if os.fork() == 0:
            while time.monotonic() < end:
                os.nice(max(0, nice - os.nice(0)))
            os._exit(0)
    for _ in range(processes):
        os.wait()
    return 100 * (sum(os.times()[2:4]) - before) / seconds / processes
"""


class Batch:
    """A Ray job that keeps every CPU busy and has more queued. Its tasks have no retries, so a loss would show."""

    def __init__(self, driver: subprocess.Popen[str], folder: str) -> None:
        self._driver, self._endless = driver, Path(folder, "endless")
        self.cpus = self._ask("cpus")

    def _ask(self, word: str) -> int:
        assert self._driver.stdin and self._driver.stdout
        print(word, file=self._driver.stdin, flush=True)
        if not (answer := self._driver.stdout.readline()):
            raise RayKernelsError("The benchmark's batch job ended. Its message is above.")
        return int(answer)

    @property
    def lost(self) -> int:
        return self._ask("lost")

    @property
    def done(self) -> int:
        return self._ask("done")

    def wait_until_cpus_are(self, *, free: bool) -> None:
        """Wait until all the CPUs are free, or until some are not, by `ray.available_resources()`."""
        deadline = time.monotonic() + 60
        while self._ask("all free") != free and time.monotonic() < deadline:
            time.sleep(0.005)

    @contextlib.contextmanager
    def running(self, *, endless: bool = False) -> Iterator[None]:
        """Run the batch job. `endless` tasks never give a CPU back, so a kernel beside them stays a borrower."""
        done = self._ask("start")
        try:
            deadline = time.monotonic() + 10
            while self.done < done + 4 * self.cpus and time.monotonic() < deadline:  # its workers have started
                time.sleep(0.1)
            if endless:
                self._endless.touch()
            yield
        finally:
            self._endless.unlink(missing_ok=True)
            self._ask("stop")


def measure(bench: Bench) -> list[Row]:
    with bench.configured(Config(park_after=Seconds(0))), tempfile.TemporaryDirectory(prefix="raykernels-") as folder:
        command = [sys.executable, "-m", __name__, str(clusters.find(bench.cluster).ray), folder]
        pipe, env = subprocess.PIPE, booting.environment(QUIET)
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as driver:
            batch = Batch(driver, folder)
            rows = [*_giving_back(bench, batch), *_starts(bench, batch), *_cores(bench, batch)]
            with bench.configured(Config(park_after=Seconds(PARK_AFTER))):
                rows += _after_parking(bench, batch)
            rows += _throughput(bench, batch)
            bench.notes.append(f"Batch tasks lost: {batch.lost} of {batch.lost + batch.done}. The target is none.")
    return rows


def _giving_back(bench: Bench, batch: Batch) -> list[Row]:
    def until_back(end: Callable[[Kernel], object]) -> float:
        batch.wait_until_cpus_are(free=True)
        with bench.start() as kernel:
            batch.wait_until_cpus_are(free=False)
            clusters.up(clusters.find(bench.cluster), None)  # returns when the pool is full
            began = time.perf_counter()
            with contextlib.suppress(KernelDied):
                end(kernel)
            batch.wait_until_cpus_are(free=True)
            return (time.perf_counter() - began) * 1000

    ends: dict[str, Callable[[Kernel], object]] = {
        "close": Kernel.close,
        "crash": lambda kernel: kernel.execute("import os; os._exit(1)"),
    }
    found = bench.interleave("Giving back", {how: functools.partial(until_back, end) for how, end in ends.items()})
    second = Figure.of("a second", [1000])
    return [
        times_as_much(f"Resources back after a {how}", "ms", _as(OURS, found[how]), second, "of it", "1 or less")
        for how in ends
    ]


def _starts(bench: Bench, batch: Batch) -> list[Row]:
    def starts(label: str) -> list[float]:
        times = []
        for run in range(count):
            bench.progress(f"Starts, {label}", run, count)
            clusters.up(clusters.find(bench.cluster), None)  # returns when the pool is full
            time.sleep(1)
            began = time.perf_counter()
            with bench.start() as kernel:
                kernel.execute("6 * 7").raise_for_error()
                times.append((time.perf_counter() - began) * 1000)
        return times

    count = 4 * bench.runs
    bench.start().close()
    empty = Figure.of(EMPTY, starts(EMPTY))
    with batch.running():
        full = starts(FULL)
    return [
        times_as_much("Start on a full cluster", "ms", Figure.of(FULL, full), empty, target="3 or less"),
        times_as_much(f"The slowest of those {count}", "ms", Figure.of(FULL, [max(full)]), empty, target="3 or less"),
    ]


def _cores(bench: Bench, batch: Batch) -> list[Row]:
    def share(cpus: int, nice: int, group_nice: int) -> float:
        with bench.start(num_cpus=cpus) as kernel:
            clusters.up(clusters.find(bench.cluster), None)  # the spare that it took is not replaced meanwhile
            kernel.execute(_SPIN)
            return float(kernel.execute(f"spin(5, {cpus}, {nice}, {group_nice})").raise_for_error().text or 0)

    cases = {
        "A CPU-bound cell": (1, 0, 0),
        "The same, at the lowest priority": (1, 19, 19),
        f"On all {batch.cpus} CPUs, as nice as batch": (batch.cpus, 15, 0),
    }
    trials = {what: functools.partial(share, *case) for what, case in cases.items()}
    runs = bench.runs // 2 + 1
    empty = bench.interleave(f"CPU-bound cells, {EMPTY}", trials, 1)
    with batch.running(endless=True):
        full = bench.interleave(f"CPU-bound cells, {FULL}", trials, runs)
    return [
        Row(what, "%", _as(FULL, full[what]), _as(EMPTY, empty[what]), full[what].median, "% of each CPU", "90 or more")
        for what in cases
    ]


def _as(label: str, figure: Figure) -> Figure:
    return Figure(label, figure.median, figure.low, figure.high, figure.samples)


def _after_parking(bench: Bench, batch: Batch) -> list[Row]:
    def compare(where: str) -> Row:
        parked, awake = [], []
        for run in range(count := 2 * bench.runs):
            bench.progress(f"Parking, {where}", run, count)
            while kernel.info().state != "parked":
                time.sleep(0.1)
            time.sleep(2 * TASK)  # batch work takes the CPU
            parked.append(run_cell(client, "6 * 7"))
            time.sleep(PARK_AFTER / 3)
            awake.append(run_cell(client, "6 * 7"))
        first, second = Figure.of("parked", parked), Figure.of("not parked", awake)
        extra = first.median - second.median
        return Row(f"First cell after parking, {where}", "ms", first, second, extra, "ms more", "50 or less")

    with bench.start() as kernel, client_of(kernel.connection_file) as client:
        settle()
        empty = compare(EMPTY)
        with batch.running():
            return [empty, compare(FULL)]


def _throughput(bench: Bench, batch: Batch) -> list[Row]:
    def use(kernel: Kernel, at: float) -> None:
        time.sleep(at)
        kernel.execute(f"import time\nend = time.monotonic() + {BUSY}\nwhile time.monotonic() < end: pass")

    def rate(kernels: list[Kernel]) -> float:
        with ThreadPoolExecutor(max(1, len(kernels))) as threads:
            began, done = time.monotonic(), batch.done
            list(threads.map(use, kernels, [PERIOD * 0.8 * index / len(kernels) for index in range(len(kernels))]))
            time.sleep(max(0, began + PERIOD - time.monotonic()))
            return (batch.done - done) / (time.monotonic() - began)

    def beside(label: str, notebooks: int, park_after: float, runs: int) -> Figure:
        with bench.configured(Config(park_after=Seconds(park_after))), contextlib.ExitStack() as stack:
            kernels = [stack.enter_context(bench.start()) for _ in range(notebooks)]
            settle()
            with batch.running():
                found = bench.interleave(f"Batch throughput, {label}", {label: lambda: rate(kernels)}, runs)
                stack.close()  # or the queue could never drain
        return found[label]

    runs = bench.runs // 2 + 1
    alone = beside("batch alone", 0, 0, runs)
    parking = beside("parking", batch.cpus, PARK_AFTER, runs)
    fixed = beside("fixed reservations", batch.cpus, 0, 1)
    bench.notes.append(
        f"Batch throughput: a notebook for each CPU, busy {BUSY}s in {PERIOD}s, with park_after at {PARK_AFTER}s."
    )
    return [
        Row(what, "tasks/s", ours, alone, 100 * ours.median / alone.median, "% of it", target)
        for what, ours, target in [
            ("Batch beside notebooks", parking, "88 or more"),
            ("Batch beside notebooks that never park", fixed, ""),
        ]
    ]


def _drive(address: str, folder: str) -> None:
    """The batch job: answers each word on its standard input with a number."""
    import ray

    def work(endless: str) -> None:
        end = time.thread_time() + TASK
        while time.thread_time() < end or os.path.exists(endless):
            pass

    def feed() -> None:
        pending: list[ray.ObjectRef] = []
        while wanted.is_set() or pending:
            while wanted.is_set() and len(pending) < 3 * counts["cpus"]:
                pending.append(task.remote(f"{folder}/endless"))
            (finished,), pending = ray.wait(pending)
            try:
                ray.get(finished)
                counts["done"] += 1
            except ray.exceptions.RayError:
                counts["lost"] += 1

    answers, sys.stdout = sys.stdout, open(os.devnull, "w")  # noqa: SIM115
    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    task, wanted = ray.remote(max_retries=0)(work), threading.Event()
    counts = {"cpus": int(ray.cluster_resources()["CPU"]), "done": 0, "lost": 0}
    for word in map(str.strip, sys.stdin):
        if word == "start":
            wanted.set()
            (feeder := threading.Thread(target=feed, daemon=True)).start()
        elif word == "stop":
            wanted.clear()
            feeder.join()
        elif word == "all free":
            counts[word] = int(ray.available_resources().get("CPU") == counts["cpus"])
        print(counts.get(word, counts["done"]), file=answers, flush=True)


if __name__ == "__main__":
    _drive(*sys.argv[1:])
