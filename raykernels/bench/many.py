"""Many kernels at once, in a loop and as forks, and a start from far away."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil

from ..client.discovery import clusters
from ..client.kernel import Kernel
from ..config import Config, Pool
from . import start
from .harness import LOCAL, OURS, SLIVER, Bench, Figure, Row, settle, times_as_much, times_less

AT_ONCE = 20
LOOP_FOR = 5
ONE_WAY = 0.05
"""Half of the round trip to a cluster that is far away."""


def measure(bench: Bench) -> list[Row]:
    runs = bench.runs // 2 + 1
    with bench.configured(Config()):
        bench.start().close()
        return [_in_a_loop(bench, runs), _from_afar(bench), *_at_once(bench, runs)]


def _together(begin: start.Begin) -> float:
    """Return the milliseconds until twenty kernels, asked for at once, have each given a result."""
    settle(20)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(AT_ONCE) as threads:
        stacks = [stack.enter_context(contextlib.ExitStack()) for _ in range(AT_ONCE)]
        began = time.perf_counter()
        list(threads.map(lambda own: start.answer(begin, own, "6 * 7"), stacks))
        took = (time.perf_counter() - began) * 1000
        list(threads.map(contextlib.ExitStack.close, stacks))
    return took


def _at_once(bench: Bench, runs: int) -> Iterator[Row]:
    def forks() -> float:
        settle(20)
        began = time.perf_counter()
        kernels = parent.fork(AT_ONCE)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(lambda kernel: kernel.execute("data.sum()").raise_for_error(), kernels))
            took = (time.perf_counter() - began) * 1000
            memory.extend(psutil.Process(kernel.info().pid).memory_full_info().pss / 2**20 for kernel in kernels)
            list(threads.map(Kernel.close, kernels))
        return took

    memory: list[float] = []
    with bench.start(num_cpus=SLIVER) as parent:
        parent.execute("import numpy; data = numpy.random.rand(2**23)").raise_for_error()
        shared = functools.partial(_together, start.ours(bench, num_cpus=SLIVER, shared_actor=True))
        plain = functools.partial(_together, start.local)
        found = bench.interleave("Twenty at once", {"shared_actor": shared, "forks": forks, LOCAL: plain}, runs)
    local = found[LOCAL]
    yield times_less("Twenty at once, shared_actor", "ms", found["shared_actor"], local, target="6 or more")
    yield times_less("fork(20) of 64 MiB, to first results", "ms", found["forks"], local, target="5 or more")
    yield times_as_much("Memory of each fork", "MiB", Figure.of("forks", memory), Figure.of("its data", [64]), "of it")
    burst = functools.partial(_together, start.ours(bench, num_cpus=SLIVER))
    burst()
    again = bench.interleave("Twenty at once, again", {OURS: burst}, runs)[OURS]
    yield times_less("Twenty at once, after an earlier such burst", "ms", again, local, target="4 or more")
    with bench.configured(Config(pool=Pool(spares=0))):  # so that a later benchmark does not find those spares
        settle()


def _in_a_loop(bench: Bench, runs: int) -> Row:
    def rate(begin: start.Begin) -> float:
        settle()
        began, count = time.perf_counter(), 0
        while time.perf_counter() < began + LOOP_FOR:
            with contextlib.ExitStack() as stack:
                start.answer(begin, stack, "6 * 7")
            count += 1
        return count / (time.perf_counter() - began)

    trials = {OURS: functools.partial(rate, start.ours(bench)), LOCAL: functools.partial(rate, start.local)}
    found = bench.interleave("Start, run, close", trials, runs)
    return times_as_much(
        "Start, run, close in a loop", "kernels/s", found[OURS], found[LOCAL], "times as many", "5 or more"
    )


@contextlib.contextmanager
def _far_away(address: str) -> Iterator[str]:
    """Yield the address of a proxy that holds back each byte for ONE_WAY, and each new connection for a round trip."""
    loop = asyncio.new_event_loop()

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                loop.call_later(ONE_WAY, writer.write, data)
        loop.call_later(ONE_WAY, writer.close)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(2 * ONE_WAY)
        host, _, port = address.rpartition(":")
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(server.close)


def _from_afar(bench: Bench) -> Row:
    near: Callable[[], float] = functools.partial(start.first_result, start.ours(bench))

    def far() -> float:
        with mock.patch.dict(os.environ, RAYKERNELS_RELAY=proxy):
            return near()

    access = clusters.find(bench.cluster).access
    assert access
    with _far_away(access.relays[0]) as proxy:
        first = far()
        found = bench.interleave("From 100 ms away", {"100 ms away": far, "loopback": near})
    away, here = found.values()
    trips = (away.median - here.median) / (2000 * ONE_WAY)
    bench.notes.append(f"A program's first start from there took {(first - here.median) / (2000 * ONE_WAY):.0f} trips.")
    return Row("Start and first cell, 100 ms away", "ms", away, here, trips, "round trips more", "4 or less")
