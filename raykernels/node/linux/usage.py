"""Measures the CPU and memory that a kernel's processes use."""

from __future__ import annotations

import contextlib
import os
import sys
import time

import psutil

from ...model import Usage
from .children import Family, checkpoint_writers, kill, read_proc

_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


def _use_of(pid: int) -> tuple[float, int]:
    """Return a process's CPU seconds, those of its ended children included, and its private memory."""
    if sys.platform != "linux":
        process = psutil.Process(pid)
        return sum(process.cpu_times()[:4]), process.memory_info().rss
    # This runs ten times a second for each busy kernel, and psutil would take several times as long.
    ticks = read_proc(f"{pid}/stat").rpartition(b") ")[2].split()[11:15]
    _, resident, shared = map(int, read_proc(f"{pid}/statm").split()[:3])
    return sum(map(int, ticks)) / _TICKS, (resident - shared) * _PAGE


def _clock_of(pid: int) -> int | None:
    """Return a process's CPU time in nanoseconds, which moves whenever any thread of it runs, if that can be read."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # the id that Linux's clock_getcpuclockid gives
    except OSError:
        return None


class Meter:
    """Measures everything below a nanny. Mapped files and shared memory, the object store's too, do not count.

    `usage` leaves out the processes that write checkpoints, which are our work and not the user's.
    """

    def __init__(self, nanny: int) -> None:
        self._nanny, self._family = nanny, Family(nanny)
        self._clocks: list[int | None] = []
        self._used = 0.0, 0
        self.pids: list[int] = []
        self._writers: set[int] = set()
        self._cpu: tuple[float, float] | None = None
        self.usage = Usage()
        self.since = 0.0
        """The start of the interval over which `usage.cpu` is the average."""
        self._seconds: float | None = None
        self._uncounted = self._count_at = 0.0

    def _read_processes(self) -> tuple[float, int]:
        self.pids = self._family.pids()[1:]
        seconds = 0.0
        memory = 0
        writers = checkpoint_writers(self.pids) if len(self.pids) > 1 else set()
        if self._writers - writers:  # A sandbox's first process reaps them, and so gains all of their CPU time.
            self._cpu = self._seconds = None
        self._writers = writers
        for pid in set(self.pids) - self._writers:
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                its_seconds, its_memory = _use_of(pid)
                seconds = seconds + its_seconds
                memory = memory + its_memory
        return seconds, memory

    def read(self) -> Usage:
        # Processes that have not run since the last reading have not forked or grown.
        clocks = [_clock_of(pid) for pid in (self._nanny, *self.pids)]
        if clocks != self._clocks or not all(clocks):
            self._clocks, self._used = clocks, self._read_processes()
        seconds, memory = self._used
        self._uncounted += 0 if self._seconds is None else max(0, seconds - self._seconds)
        self._seconds = seconds
        now = time.time()
        cpu = self.usage.cpu
        # CPU time is counted in ticks of 10 ms, so a shorter span would give noise.
        if self._cpu is None or now - self._cpu[0] >= 0.5:
            cpu = max(0, seconds - self._cpu[1]) / (now - self._cpu[0]) if self._cpu else cpu
            self.since = self._cpu[0] if self._cpu else 0
            self._cpu = (now, seconds)
        self.usage = Usage(round(cpu, 2), memory)
        return self.usage

    def take_cpu_seconds(self) -> float:
        """Return the CPU time that has been read since this was last called."""
        taken, self._uncounted = self._uncounted, 0.0
        return taken

    @property
    def has_writers(self) -> bool:
        return bool(self._writers)

    def kill_writers(self) -> None:
        kill(checkpoint_writers(self._family.pids()[1:]))

    def kill_all_but_writers(self) -> None:
        pids = self._family.pids()[1:]
        kill(set(pids) - checkpoint_writers(pids))

    def exceeds_with_writers(self, most: int) -> bool:
        """Whether the kernel and its writers use more than this. The exact count is slow, so it is seldom made."""
        at_most = self.usage.memory
        for pid in self._writers:
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                at_most += _use_of(pid)[1]
        if at_most <= most or (began := time.monotonic()) < self._count_at:
            return False
        used = self.exact_memory(with_writers=True)
        self._count_at = began + (10 if used < 0.8 * most else 2) * (time.monotonic() - began)
        return used > most

    def exact_memory(self, *, with_writers: bool = False) -> int:
        """Return the memory in use, counting once the pages that forks share."""
        total = 0
        for pid in self.pids if with_writers else set(self.pids) - self._writers:
            with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup") as file:
                total += sum(int(line.split()[1]) * 1024 for line in file if line.startswith("Pss_Anon:"))
        return total or self.usage.memory
