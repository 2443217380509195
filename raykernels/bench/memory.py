"""The memory of an idle kernel, as PSS, which divides each page among the processes that share it."""

from __future__ import annotations

import contextlib
import sys

from jupyter_client.blocking.client import BlockingKernelClient

from .harness import (
    LOCAL,
    OURS,
    SLIVER,
    Bench,
    Figure,
    Row,
    client_of,
    connected,
    local_manager,
    run_cell,
    times_as_much,
)
from .start import IMPORTS, PRELOAD

# Each kernel measures itself, for it may be on another machine.
_OF_A_LOCAL_ONE = """
import psutil
kernel = psutil.Process()
shares = [(kernel, 1)]
"""
_OF_OURS = """
import psutil, socket, struct
from raykernels.node import own
with socket.socket(socket.AF_UNIX) as to_actor:
    to_actor.connect(str(own._path))
    actor = psutil.Process(struct.unpack("3i", to_actor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
kernel = psutil.Process()
keeper, template = kernel.parents()[:2]
shares = [(kernel, 1), (keeper, 1), (actor, 1), (template, 1 / {count})]
"""
_TOTAL = "sum(process.memory_full_info().pss * share for process, share in shares) / 2**20"


def measure(bench: Bench) -> list[Row]:
    if sys.platform != "linux":
        bench.notes.append("Memory: left out, for only Linux counts PSS.")
        return []
    rows = [_compare(bench, "Memory of an idle kernel", (), "pass", "1.4 or less")]
    if bench.has(what := "Memory with pandas and pyplot", "pandas", "matplotlib"):
        rows.append(_compare(bench, what, PRELOAD, IMPORTS, "under 1"))
    return rows


def _compare(bench: Bench, what: str, preload: tuple[str, ...], cell: str, target: str) -> Row:
    count, figures = 2 * bench.runs, []
    # One side after the other, so that neither shares pages with the other.
    for label, shares in ((OURS, _OF_OURS.format(count=count)), (LOCAL, _OF_A_LOCAL_ONE)):
        with contextlib.ExitStack() as stack:
            clients = []
            for done in range(count):
                bench.progress(f"{what}: {label}", done, count)
                if label == OURS:
                    kernel = stack.enter_context(bench.start(num_cpus=SLIVER, preload=preload, isolation="process"))
                    clients.append(stack.enter_context(client_of(kernel.connection_file)))
                else:
                    clients.append(stack.enter_context(connected(local_manager())))
                run_cell(clients[-1], cell)
            figures.append(Figure.of(label, [_mebibytes(client, shares) for client in clients]))
    return times_as_much(what, "MiB", figures[0], figures[1], "times as much", target)


def _mebibytes(client: BlockingKernelClient, shares: str) -> float:
    reply = client.execute(shares, user_expressions={"total": _TOTAL}, reply=True, timeout=60)["content"]
    if reply["status"] != "ok":
        raise RuntimeError(f"A kernel could not measure itself: {reply.get('evalue')}")
    return float(reply["user_expressions"]["total"]["data"]["text/plain"])
