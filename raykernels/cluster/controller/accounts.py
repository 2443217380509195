"""Counts what each namespace reserves and uses, for `raykernels usage` and for the metrics."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...errors import RayKernelsError
from ...model import KernelInfo
from ...policy import causes
from ...policy.capacity import shortfall
from ...wire.service import Status, Totals
from .usage_table import HOUR, Key, UsageTable

if TYPE_CHECKING:
    from .metrics import Metrics

log = logging.getLogger(__name__)

GIB = 2**30
NOTICEABLE = 1
"""A request that gets its resources within this many seconds does not count as having waited."""


@dataclass
class _Tab:
    """A kernel's last status from its present actor, and the moment up to which its reservation has been counted."""

    status: Status
    counted_until: float


class Accounts:
    """Amounts are summed in memory until `flush`, so a controller that crashes loses those of its last seconds."""

    def __init__(self, table: UsageTable, metrics: Metrics) -> None:
        self.table, self._metrics = table, metrics
        self._tabs: dict[str, _Tab] = {}
        self._unwritten: defaultdict[Key, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._flushing = asyncio.Lock()
        self.problem: str | None = None
        """Why the last flush failed, if it did."""

    def _add(self, info: KernelInfo, at: float, resource: str = "", **amounts: float) -> None:
        row = self._unwritten[Key(int(at // HOUR * HOUR), info.namespace, info.profile or "", resource)]
        for name, amount in amounts.items():
            row[name] += amount

    def observe(self, status: Status) -> None:
        """Count up to this status. A kernel's first one from an actor only sets where the counting begins."""
        now = time.time()
        if tab := self._tabs.get(status.info.id):
            self._count_reserved(tab, now)
            self._count_used(tab.status, status.totals, now)
        self._tabs[status.info.id] = _Tab(status, now)

    def close(self, kernel: str) -> None:
        """Stop counting, since the kernel has left its actor."""
        if tab := self._tabs.pop(kernel, None):
            self._count_reserved(tab, time.time())

    def _count_reserved(self, tab: _Tab, now: float) -> None:
        info, holding = tab.status.info, tab.status.holding
        parked = shortfall(info.resources, holding)
        while (begin := tab.counted_until) < now:
            tab.counted_until = min(now, (begin // HOUR + 1) * HOUR)
            hours = (tab.counted_until - begin) / HOUR
            self._add(
                info,
                begin,
                kernel_hours=hours,
                cpu_hours_reserved=holding.get("CPU", 0) * hours,
                cpu_hours_saved=parked.get("CPU", 0) * hours,
                gpu_hours_reserved=holding.get("GPU", 0) * hours,
                gpu_hours_saved=parked.get("GPU", 0) * hours,
                memory_hours_reserved=holding.get("memory", 0) / GIB * hours,
            )
            for name in holding.keys() - {"CPU", "GPU", "memory"}:
                self._add(info, begin, name, other_hours_reserved=holding[name] * hours)

    def _count_used(self, last: Status, totals: Totals, now: float) -> None:
        before = last.totals
        self._add(
            last.info,
            now,
            cpu_hours_used=(totals.cpu_seconds - before.cpu_seconds) / HOUR,
            gpu_hours_used=(totals.busy_seconds - before.busy_seconds) * last.holding.get("GPU", 0) / HOUR,
            memory_hours_used=(totals.byte_seconds - before.byte_seconds) / GIB / HOUR,
        )

    def note_start(self, info: KernelInfo) -> None:
        self._add(info, time.time(), starts=1)
        self._metrics.note_start(info)

    def note_wait(self, info: KernelInfo, seconds: float) -> None:
        if seconds >= NOTICEABLE:
            self._add(info, time.time(), waits=1, wait_seconds=seconds)
        self._metrics.note_wait(info, seconds)

    def note_end(self, info: KernelInfo, cause: str) -> None:
        if cause in causes.FAILURES:
            self._add(info, time.time(), deaths=1)
        self._metrics.note_end(info, cause)

    async def flush(self) -> None:
        """Write what has been counted. If that fails, it is kept for the next time."""
        async with self._flushing:
            for tab in self._tabs.values():
                self._count_reserved(tab, time.time())
            amounts = dict(self._unwritten)
            self._unwritten.clear()
            try:
                if amounts:
                    await asyncio.to_thread(self.table.add, amounts)
                self.problem = None
            except RayKernelsError as error:
                if not self.problem:
                    log.warning("%s", error)
                self.problem = str(error)
                for key, row in amounts.items():
                    for name, amount in row.items():
                        self._unwritten[key][name] += amount
