"""Measures the time from the request for a kernel to its first result."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

from jupyter_client.blocking.client import BlockingKernelClient

from ..client.kernel import Kernel
from ..config import Config, Pool
from ..jupyter import kernelspec
from .harness import (
    LOCAL,
    OURS,
    Bench,
    Row,
    client_of,
    local_manager,
    manager_of,
    run_cell,
    running,
    settle,
    times_as_much,
    times_less,
)

PRELOAD = ("pandas", "matplotlib.pyplot")
IMPORTS = f"import {', '.join(PRELOAD)}"
_FLOOR = "Python, asyncio and zmq alone"

Begin = Callable[[contextlib.ExitStack], Kernel | Mapping[str, Any] | str]
"""Asks for a kernel, leaves its end to the stack, and gives its handle or its connection."""


def ours(bench: Bench, **arguments: Any) -> Begin:
    return lambda stack: stack.enter_context(bench.start(**arguments))


def client_for(begin: Begin, stack: contextlib.ExitStack) -> BlockingKernelClient:
    kernel = begin(stack)
    return stack.enter_context(client_of(kernel.connection_file if isinstance(kernel, Kernel) else kernel))


def answer(begin: Begin, stack: contextlib.ExitStack, code: str) -> None:
    """Run a first cell the way that kernel's user would: on its handle, or else through jupyter_client."""
    if isinstance(kernel := begin(stack), Kernel):
        kernel.execute(code).raise_for_error()
    else:
        run_cell(stack.enter_context(client_of(kernel)), code)


def local(stack: contextlib.ExitStack) -> Mapping[str, Any]:
    return stack.enter_context(running(local_manager())).get_connection_info()


def first_result(begin: Begin, code: str = "6 * 7") -> float:
    """Start a kernel, and return the milliseconds until its first cell's result."""
    settle(5)
    with contextlib.ExitStack() as stack:
        began = time.perf_counter()
        answer(begin, stack, code)
        return (time.perf_counter() - began) * 1000


def measure(bench: Bench) -> list[Row]:
    return [*_warm(bench), _restart(bench), *_preloaded(bench), *_no_spare(bench)]


def _compare(bench: Bench, what: str, ways: Mapping[str, Begin], code: str = "6 * 7") -> dict[str, Any]:
    trials = {label: functools.partial(first_result, begin, code) for label, begin in ways.items()}
    return bench.interleave(what, trials)


def _warm(bench: Bench) -> list[Row]:
    def by_kernelspec(provisioner: bool) -> Begin:
        spec = kernelspec.build("bench", {"cluster": bench.cluster}, provisioner=provisioner)
        # An empty folder, so that a remote cluster is not sent whatever the current one holds.
        return lambda stack: stack.enter_context(running(manager_of(spec), cwd=folder)).get_connection_info()

    def with_a_client(stack: contextlib.ExitStack) -> str:
        return stack.enter_context(bench.start()).connection_file

    bench.start().close()  # a cluster's first kernel also puts the service up
    with tempfile.TemporaryDirectory(prefix="raykernels-") as folder:
        ways = {
            OURS: ours(bench),
            "jupyter_client": with_a_client,
            "provisioner": by_kernelspec(True),
            "argv": by_kernelspec(False),
            LOCAL: local,
        }
        found = _compare(bench, "Warm starts", ways)
    floor = bench.interleave("Imports", {_FLOOR: _bare_imports})[_FLOOR]
    return [
        times_less("Warm start", "ms", found[OURS], found[LOCAL], target="25 or more"),
        times_less("Warm start, with a new Jupyter client", "ms", found["jupyter_client"], found[LOCAL]),
        times_less("Start by kernelspec, provisioner", "ms", found["provisioner"], found[LOCAL], target="10 or more"),
        times_less("Start by kernelspec, argv", "ms", found["argv"], found[LOCAL], target="4 or more"),
        times_as_much("Start by kernelspec, argv", "ms", found["argv"], floor),
    ]


def _bare_imports() -> float:
    """Time the imports that any launcher on asyncio and ZMQ needs before it can ask for a kernel."""
    settle(5)
    with subprocess.Popen([sys.executable, "-c", "import asyncio, zmq; print()"], stdout=subprocess.PIPE) as python:
        began = time.perf_counter()
        assert python.stdout and python.stdout.readline()
        return (time.perf_counter() - began) * 1000


def _restart(bench: Bench) -> Row:
    with bench.start() as kernel, running(local_manager()) as manager:

        def restart_ours(stack: contextlib.ExitStack) -> Kernel:
            kernel.restart()
            return kernel

        def restart_local(stack: contextlib.ExitStack) -> Mapping[str, Any]:
            manager.restart_kernel()
            return manager.get_connection_info()

        first_result(lambda stack: manager.get_connection_info())
        found = _compare(bench, "Restarts", {OURS: restart_ours, LOCAL: restart_local})
    return times_less("Restart", "ms", found[OURS], found[LOCAL], target="25 or more")


def _preloaded(bench: Bench) -> list[Row]:
    what = "Start with pandas and pyplot"
    if not bench.has(what, "pandas", "matplotlib"):
        return []
    bench.start(preload=PRELOAD).close()  # the first one imports them
    found = _compare(bench, what, {"preloaded": ours(bench, preload=PRELOAD), LOCAL: local}, IMPORTS)
    return [times_less(what, "ms", found["preloaded"], found[LOCAL], target="30 or more")]


def _no_spare(bench: Bench) -> list[Row]:
    what = "Start with no spare"
    if not bench.owned:
        bench.notes.append(f"{what}: left out, for it would change the cluster's config. Try `--address embedded`.")
        return []
    with bench.configured(Config(pool=Pool(spares=0))):
        found = _compare(bench, what, {OURS: ours(bench), LOCAL: local})
    return [times_as_much(what, "ms", found[OURS], found[LOCAL], target="1.5 or less")]
