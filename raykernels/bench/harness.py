"""What the benchmarks share: interleaved runs, medians with their spread, and a local kernel to compare with."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import zmq
from ipykernel.kernelspec import get_kernel_dict
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from msgspec import Struct

from ..client import api
from ..client.kernel import Kernel


class Figure(Struct, frozen=True):
    """Samples of one thing: their median and quartiles."""

    label: str
    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, label: str, samples: Sequence[float]) -> Figure:
        low, median, high = statistics.quantiles(samples, method="inclusive") if samples[1:] else [samples[0]] * 3
        return cls(label, median, low, high, len(samples))


class Row(Struct, frozen=True):
    """One comparison. `ratio` is read as `meaning` says, such as "times faster"."""

    measure: str
    unit: str
    ours: Figure
    baseline: Figure
    ratio: float
    meaning: str


def times_less(measure: str, unit: str, ours: Figure, baseline: Figure, meaning: str = "times faster") -> Row:
    return Row(measure, unit, ours, baseline, baseline.median / ours.median, meaning)


def times_as_much(measure: str, unit: str, ours: Figure, baseline: Figure, meaning: str = "times as long") -> Row:
    return Row(measure, unit, ours, baseline, ours.median / baseline.median, meaning)


@dataclass
class Bench:
    """Each benchmark is a module with `measure(bench) -> list[Row]`."""

    cluster: str | None = None
    runs: int = 10
    progress: Callable[[str, int, int], None] = field(default=lambda what, done, total: None)

    def start(self, **arguments: Any) -> Kernel:
        return api.start(cluster=self.cluster, **arguments)

    def interleave(
        self, what: str, trials: Mapping[str, Callable[[], float]], runs: int | None = None
    ) -> dict[str, Figure]:
        """Take turns, each round in another order, so that a change in the machine's load falls on all alike."""
        runs, labels = runs or self.runs, list(trials)
        samples: dict[str, list[float]] = {label: [] for label in labels}
        for run in range(runs):
            self.progress(what, run, runs)
            for label in labels[run % len(labels) :] + labels[: run % len(labels)]:
                samples[label].append(trials[label]())
        self.progress(what, runs, runs)
        return {label: Figure.of(label, values) for label, values in samples.items()}


def settle(within: float = 10) -> None:
    """Wait for this machine to go quiet, so that one trial does not pay for what the last one set off."""
    deadline, quiet = time.monotonic() + within, 0
    while quiet < 3 and time.monotonic() < deadline:
        quiet = quiet + 1 if psutil.cpu_percent(0.2) * (psutil.cpu_count() or 1) < 35 else 0


def run_cell(client: BlockingKernelClient, code: str, timeout: float = 120) -> float:
    """Milliseconds until the reply and all the output have come."""
    began = time.perf_counter()
    reply = client.execute_interactive(code, timeout=timeout, output_hook=lambda message: None, allow_stdin=False)
    if reply["content"]["status"] != "ok":
        raise RuntimeError(f"A benchmark's cell failed: {reply['content'].get('evalue')}")
    return (time.perf_counter() - began) * 1000


@contextlib.contextmanager
def connected(manager: KernelManager) -> Iterator[BlockingKernelClient]:
    """Start the manager's kernel, and shut it down afterwards."""
    manager.start_kernel(stderr=subprocess.DEVNULL)
    client = manager.blocking_client()
    # With ZMQ's default of 100 ms, a client that dials before the kernel listens would flatter us.
    client.context.setsockopt(zmq.RECONNECT_IVL, 5)
    client.start_channels(hb=False)
    try:
        yield client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def local_manager() -> KernelManager:
    """Of a plain ipykernel in this Python, whatever kernelspecs are installed."""
    manager = KernelManager()
    manager._kernel_spec = KernelSpec(**get_kernel_dict())
    return manager
