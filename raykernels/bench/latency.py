"""The round trip of a trivial cell."""

from __future__ import annotations

from .harness import LOCAL, OURS, Bench, Row, client_of, connected, local_manager, run_cell, settle, times_as_much

CELL = "6 * 7"


def measure(bench: Bench) -> list[Row]:
    what = "Round trip of a trivial cell"
    with bench.start() as kernel, client_of(kernel.connection_file) as ours, connected(local_manager()) as local:
        trials = {OURS: lambda: run_cell(ours, CELL), LOCAL: lambda: run_cell(local, CELL)}
        bench.interleave("Warming up", trials, 20)
        settle()
        found = bench.interleave(what, trials, 100 * bench.runs)
    return [times_as_much(what, "ms", found[OURS], found[LOCAL], target="1.15 or less")]
