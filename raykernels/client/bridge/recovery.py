"""Whether a notebook's kernel that has died is brought back from a checkpoint, or left to Jupyter to restart."""

from __future__ import annotations

import math
import time

from ...errors import KernelDied, RayKernelsError
from ...model import KernelInfo
from ...policy import reasons
from ...wire.checkpoints import RestoreCheckpoint
from .traffic import Traffic

TOO_SOON = 60
"""A kernel that dies this many seconds after its recovery, with no cell run, may die of its variables."""


class Recovery:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._recovered_at = -math.inf
        self._cells_then = 0
        self.advice = ""
        """What to tell the user after a death that is not recovered from."""

    def plan(self, error: RayKernelsError, info: KernelInfo, *, is_new: bool) -> RestoreCheckpoint | None:
        """Return what to launch the kernel's next process from, if it is to be recovered.

        `is_new` says that this client has started the kernel empty, and so has seen all of its cells.
        """
        traffic, self.advice = self._traffic, ""
        is_empty = is_new and traffic.last_cell <= traffic.awaits_replies  # No cell has finished.
        # A cell that calls `exit()` asks for an empty kernel.
        if not info.checkpoints or not isinstance(error, KernelDied) or is_empty or info.reason == reasons.EXITED:
            return None
        if traffic.cells_begun == self._cells_then and time.monotonic() < self._recovered_at + TOO_SOON:
            self.advice = " It had died again just after its recovery. `%raykernel restore` tries that once more."
            return None
        self.note_recovered()
        return RestoreCheckpoint(death=str(error), last_cell=traffic.last_cell)

    def note_recovered(self) -> None:
        self._recovered_at = time.monotonic()
        self._cells_then = self._traffic.cells_begun
