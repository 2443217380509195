"""The memory of an idle kernel, as PSS, which divides each page among the processes that share it."""

from __future__ import annotations

import contextlib
import sys

from jupyter_client.blocking.client import BlockingKernelClient

from . import start
from .harness import (
    LOCAL,
    OURS,
    SLIVER,
    Bench,
    Figure,
    Row,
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
from raykernels.node.inkernel import own
with socket.socket(socket.AF_UNIX) as to_actor:
    to_actor.connect(str(own._path))
    actor = psutil.Process(struct.unpack("3i", to_actor.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
kernel = psutil.Process()
nanny, template = kernel.parents()[:2]
shares = [(kernel, 1), (nanny, 1), (actor, {actors}), (template, 1 / {count})]
"""
_TOTAL = "sum(process.memory_full_info().pss * share for process, share in shares) / 2**20"


def measure(bench: Bench) -> list[Row]:
    if sys.platform != "linux":
        bench.notes.append("Memory: left out, for only Linux counts PSS.")
        return []
    rows = _compare(bench, "Memory of an idle kernel", (), "pass", "1.4 or less")
    rows += _compare(bench, "Memory of an idle kernel, shared_actor", (), "pass", "0.8 or less", shared=True)[:1]
    if bench.has(what := "Memory with pandas and pyplot", "pandas", "matplotlib"):
        rows += _compare(bench, what, PRELOAD, IMPORTS, "under 1")
    return rows


def _compare(
    bench: Bench, what: str, preload: tuple[str, ...], cell: str, target: str, *, shared: bool = False
) -> list[Row]:
    count = 2 * bench.runs

    def figures(label: str, begin: start.Begin, *cells: str) -> list[Figure]:
        with contextlib.ExitStack() as stack:
            clients = []
            for done in range(count):
                bench.progress(f"{what}: {label}", done, count)
                clients.append(start.client_for(begin, stack))
                run_cell(clients[-1], cell)
            return [Figure.of(label, [_mebibytes(client, shares) for client in clients]) for shares in cells]

    # One side after the other, so that neither shares pages with the other.
    ours = start.ours(bench, num_cpus=SLIVER, preload=preload, isolation="process", shared_actor=shared)
    shares = (1 / count if shared else 1, 0)
    whole, alone = figures(OURS, ours, *(_OF_OURS.format(count=count, actors=actors) for actors in shares))
    [local] = figures(LOCAL, start.local, _OF_A_LOCAL_ONE)
    return [
        times_as_much(what, "MiB", whole, local, "times as much", target),
        times_as_much(f"{what}, without its actor", "MiB", alone, local, "times as much"),
    ]


def _mebibytes(client: BlockingKernelClient, shares: str) -> float:
    reply = client.execute(shares, user_expressions={"total": _TOTAL}, reply=True, timeout=60)["content"]
    if reply["status"] != "ok":
        raise RuntimeError(f"A kernel could not measure itself: {reply.get('evalue')}")
    return float(reply["user_expressions"]["total"]["data"]["text/plain"])
