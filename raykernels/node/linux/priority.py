"""Makes a kernel yield the CPU by its scheduling priority, where no cgroup can be made for that."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from . import children


class Priority:
    """The priority of the processes below this one, which is their nanny."""

    def __init__(self) -> None:
        self._lowered: set[int] = set()
        self.is_lowered = False

    def lower(self, cpus: float) -> None:
        """Leave as many running threads alone as the kernel has CPUs, and let the others run only on idle cores.

        An unprivileged process cannot undo that, which is why the kernel's grant is spared. Call this again and
        again, since threads come and go.
        """
        self.is_lowered = True
        running = []
        for pid in self._set_sessions(19):
            with contextlib.suppress(OSError):
                for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                    state = children.read_proc(f"{pid}/task/{thread}/stat").rpartition(b") ")[2]
                    if state.startswith(b"R") and os.sched_getscheduler(thread) != os.SCHED_IDLE:
                        running.append(thread)
        for thread in running[math.ceil(cpus) :]:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
                self._lowered.add(thread)

    def restore(self) -> None:
        if not self.is_lowered:
            return
        self.is_lowered = False
        for pid in self._set_sessions(0):
            with contextlib.suppress(OSError):
                for thread in self._lowered.intersection(map(int, os.listdir(f"/proc/{pid}/task"))):
                    os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
        self._lowered.clear()

    def _set_sessions(self, niceness: int) -> list[int]:
        """Outside a container, Linux shares the cores between sessions first. Returns the kernel's processes."""
        pids, done = children.descendants_of(os.getpid()), {os.getsid(0)}
        for pid in pids:
            with contextlib.suppress(OSError):
                if (session := os.getsid(pid)) not in done:
                    done.add(session)
                    file = Path(f"/proc/{pid}/autogroup")
                    if file.read_text().split()[-1:] != [str(niceness)]:
                        file.write_text(str(niceness))
        return pids
