"""Pauses other jobs' processes so that they are sure to resume, and measures CPU use and CPU waiting."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterator

import psutil

from .children import Family, children_of, read_proc


class Pause:
    """A stopped process. Linux itself continues it if this one dies, however that comes about.

    Each end of a pipe is set to send it SIGCONT when the other end closes, as both do at any exit. So there is no
    watchdog that could be killed along with us.
    """

    def __init__(self, process: psutil.Process) -> None:
        if process.pid <= 1 or process.pid == os.getpid():
            raise ValueError(f"Process {process.pid} may not be paused.")
        self._process = process
        self._ends = list(os.pipe())
        try:
            for end in self._ends:
                fcntl.fcntl(end, fcntl.F_SETOWN, process.pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
            process.suspend()  # psutil refuses if the pid has gone to another process
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._process.resume()
        while self._ends:
            os.close(self._ends.pop())


def family(root: psutil.Process) -> Iterator[psutil.Process]:
    """Yield a process and its descendants. Children are listed after the yield, so a caller can pause each first."""
    yield root
    for pid in children_of(root.pid):
        with contextlib.suppress(psutil.Error):
            yield from family(psutil.Process(pid))


def pause_family(root: psutil.Process) -> list[Pause]:
    pauses = []
    for process in family(root):
        with contextlib.suppress(psutil.Error, OSError):
            # If somebody else stopped the process, we must not resume it later.
            if process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                pauses.append(Pause(process))
    return pauses


def runnable_threads(root: psutil.Process) -> int:
    """Return how many threads of a process and its descendants are on a CPU or waiting for one right now."""
    stats = (text for process in family(root) for text in _of_threads(process.pid, "stat").values())
    return sum(text.rpartition(b") ")[2].startswith(b"R") for text in stats)


def favour(root: psutil.Process) -> None:
    """Undo the niceness that Ray gives its workers and their children, where that is allowed."""
    for process in family(root):
        for thread in _of_threads(process.pid, "comm"):
            with contextlib.suppress(OSError):
                if os.getpriority(os.PRIO_PROCESS, thread) > 0:
                    os.setpriority(os.PRIO_PROCESS, thread, 0)


class CpuMeter:
    """Reads the scheduler's statistics for a process tree. Where there are none (macOS, gVisor), it reads zero."""

    def __init__(self, root: psutil.Process) -> None:
        self._family = Family(root.pid)
        self._seen, self._at = self._sample(), time.monotonic()

    def read(self) -> tuple[float, float]:
        """Return the average cores that the processes ran on, and that they waited for, since the last reading."""
        before, since = self._seen, self._at
        self._seen, self._at = self._sample(), time.monotonic()
        ran = waited = 0
        for thread, (running, waiting) in self._seen.items():
            running_before, waiting_before = before.get(thread, (0, 0))
            ran += max(0, running - running_before)
            waited += max(0, waiting - waiting_before)
        nanoseconds = max(self._at - since, 0.001) * 1e9
        return ran / nanoseconds, waited / nanoseconds

    def _sample(self) -> dict[int, tuple[int, int]]:
        return {
            thread: (int(fields[0]), int(fields[1]))
            for pid in self._family.pids()
            for thread, text in _of_threads(pid, "schedstat").items()
            if (fields := text.split())
        }


class IdleMeter:
    def __init__(self) -> None:
        self._idle, self._at = psutil.cpu_times().idle, time.monotonic()

    def read(self) -> float:
        """Return how many of this machine's cores were idle, on average, since the last reading."""
        before, since = self._idle, self._at
        self._idle, self._at = psutil.cpu_times().idle, time.monotonic()
        return (self._idle - before) / max(self._at - since, 0.001)


def _of_threads(pid: int, name: str) -> dict[int, bytes]:
    texts = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                texts[int(thread)] = read_proc(f"{pid}/task/{thread}/{name}")
    return texts
