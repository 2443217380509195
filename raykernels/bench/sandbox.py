"""Measures the time from the request for a sandboxed kernel to its first result."""

from __future__ import annotations

import functools

from ..errors import IsolationUnavailable
from .harness import LOCAL, Bench, Row, times_less
from .start import first_result, local, ours


def measure(bench: Bench) -> list[Row]:
    try:
        with bench.start(isolation="sandbox") as kernel:
            sandbox = kernel.info().sandbox
    except IsolationUnavailable as error:
        bench.notes.append(f"Sandboxed starts: left out. {error}")
        return []
    label = sandbox.method if sandbox else "sandbox"
    trials = {
        label: functools.partial(first_result, ours(bench, isolation="sandbox")),
        LOCAL: functools.partial(first_result, local),
    }
    found = bench.interleave("Sandboxed starts", trials)
    return [times_less("Warm start in a sandbox", "ms", found[label], found[LOCAL], target="6 or more")]
