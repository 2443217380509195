"""Asking a cluster how healthy it is."""

from __future__ import annotations

import platform

from .. import __version__
from ..errors import InvalidRequest
from ..node.inkernel import own
from ..units import format_duration, parse_duration
from ..wire.calls import Op, R
from ..wire.health import MAX_TIMEOUT, TIMEOUT, Diagnose, Diagnosis, ProbeShm, ShmReport, Versions
from .discovery import clusters, relay


def probe_shm(cluster: str | None = None, *, timeout: float | str = TIMEOUT) -> ShmReport:
    """Measure the object store and /dev/shm on every node. One that does not answer within `timeout` fails."""
    return _ask(cluster, ProbeShm(_seconds(timeout)))


def diagnose(cluster: str | None = None, *, timeout: float | str = TIMEOUT) -> Diagnosis:
    """Run every check of `raykernels doctor`, the shared-memory probe included, and return the results."""
    return _ask(cluster, Diagnose(_seconds(timeout), Versions(platform.python_version(), __version__)))


def _seconds(timeout: float | str) -> float:
    seconds = parse_duration(timeout, "timeout")
    if not 0 < seconds <= MAX_TIMEOUT:
        raise InvalidRequest(f"timeout must be above 0 and at most {format_duration(MAX_TIMEOUT)}, not {timeout!r}.")
    return seconds


def _ask(cluster: str | None, op: Op[R]) -> R:
    if cluster is None and own.inside():
        return own.ask(op)
    return relay.ask(clusters.find(cluster), op)
