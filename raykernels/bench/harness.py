"""What the benchmarks share: interleaved runs, medians with their spread, and a local kernel to compare with."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import socket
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
from jupyter_client.connect import port_names
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager
from msgspec import Struct

from ..client import api
from ..client.discovery import clusters
from ..client.kernel import Kernel
from ..config import Config
from ..errors import InvalidRequest

OURS, LOCAL = "raykernels", "local kernel"
SLIVER = 0.01
"""The CPUs of a kernel that must fit beside many others."""
_PORTS = itertools.cycle(range(24000, 32000))
"""The ports of local kernels. Jupyter picks them from the system's ephemeral range, and where many kernels start at
once, a client that dials one of them can take another's port before that kernel has bound it."""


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
    target: str = ""
    """The ratio that is aimed for, such as "10 or more". Only the JSON has it."""


def times_less(
    measure: str, unit: str, ours: Figure, baseline: Figure, meaning: str = "times faster", target: str = ""
) -> Row:
    return Row(measure, unit, ours, baseline, baseline.median / ours.median, meaning, target)


def times_as_much(
    measure: str, unit: str, ours: Figure, baseline: Figure, meaning: str = "times as long", target: str = ""
) -> Row:
    return Row(measure, unit, ours, baseline, ours.median / baseline.median, meaning, target)


@dataclass
class Bench:
    """The context of a run. Each benchmark is a module with `measure(bench) -> list[Row]`."""

    cluster: str | None = None
    runs: int = 10
    progress: Callable[[str, int, int], None] = field(default=lambda what, done, total: None)
    owned: bool = False
    """Whether the cluster was started for this run, so that its config may be changed."""
    notes: list[str] = field(default_factory=list)
    """What was left out, and why."""

    def start(self, **arguments: Any) -> Kernel:
        return api.start(cluster=self.cluster, **arguments)

    @contextlib.contextmanager
    def configured(self, config: Config) -> Iterator[None]:
        if not self.owned:
            raise InvalidRequest(
                "This benchmark changes the cluster's config, so it runs only on a cluster of its own. "
                "Give `--address embedded`."
            )
        clusters.up(clusters.find(self.cluster), config)
        yield
        clusters.up(clusters.find(self.cluster), Config())

    def has(self, what: str, *modules: str) -> bool:
        """Whether both sides can import `modules`. If not, a note says that `what` is left out."""
        with self.start(num_cpus=SLIVER) as kernel:
            for module in modules:
                there = kernel.execute(f"import importlib.util; importlib.util.find_spec({module!r})").text
                if not there or not importlib.util.find_spec(module):
                    self.notes.append(f"{what}: left out, for it needs {module} here and on the cluster.")
                    return False
        return True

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
    """Run a cell, and return the milliseconds until its reply and all its output have come."""
    began = time.perf_counter()
    reply = client.execute_interactive(code, timeout=timeout, output_hook=lambda message: None, allow_stdin=False)
    if reply["content"]["status"] != "ok":
        raise RuntimeError(f"A benchmark's cell failed: {reply['content'].get('evalue')}")
    return (time.perf_counter() - began) * 1000


@contextlib.contextmanager
def client_of(connection: Mapping[str, Any] | str) -> Iterator[BlockingKernelClient]:
    """Yield the client that every kernel is measured with. `connection` is a connection file, or its content."""
    client = BlockingKernelClient()
    if isinstance(connection, str):
        client.load_connection_file(connection)
    else:
        client.load_connection_info(connection)  # type: ignore[arg-type]
    # With ZMQ's default of 100 ms, a client that dials before the kernel listens would flatter us.
    client.context.setsockopt(zmq.RECONNECT_IVL, 5)
    try:
        client.start_channels(hb=False)
        client.get_iopub_msg(timeout=300)  # the welcome: from here on, no output is missed
        yield client
    finally:
        client.stop_channels()


@contextlib.contextmanager
def running(manager: KernelManager, **options: Any) -> Iterator[KernelManager]:
    """Start the manager's kernel, and shut it down afterwards."""
    manager.start_kernel(stderr=subprocess.DEVNULL, **options)
    try:
        yield manager
    finally:
        manager.shutdown_kernel(now=not manager.kernel_spec.metadata.get("raykernels"))  # type: ignore[union-attr]


@contextlib.contextmanager
def connected(manager: KernelManager) -> Iterator[BlockingKernelClient]:
    with running(manager), client_of(manager.get_connection_info()) as client:
        yield client


def manager_of(spec: Mapping[str, Any]) -> KernelManager:
    manager = KernelManager()
    manager._kernel_spec = KernelSpec(**spec)
    return manager


def local_manager() -> KernelManager:
    """Return the manager of a plain ipykernel in this Python, whatever kernelspecs are installed."""
    manager = manager_of(get_kernel_dict())
    manager.cache_ports = False
    for name in port_names:
        setattr(manager, name, next(filter(_is_free, _PORTS)))
    return manager


def _is_free(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False
