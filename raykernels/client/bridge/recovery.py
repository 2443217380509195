"""Whether a notebook's kernel that has died is brought back from a checkpoint, or left to Jupyter to restart."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from ...errors import KernelDied, RayKernelsError
from ...model import KernelInfo
from ...policy import causes, reasons
from ...wire.checkpoints import RestoreCheckpoint
from .traffic import Traffic

TOO_SOON = 60
"""A kernel that dies this many seconds after its recovery, with no cell run, may die of its variables."""


@dataclass
class Death:
    """How a notebook's kernel last died, for a front end to show."""

    cause: str
    """A sentence."""
    is_of_memory: bool
    outcome: str | None
    """What came back. It is None while the kernel is loading its checkpoint."""


class Recovery:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._recovered_at = -math.inf
        self._cells_then = 0
        self.advice = ""
        """What to tell the user after a death that is not recovered from."""
        self.death: Death | None = None
        self.ended_lineage = ""
        """The checkpoints from before the last restart, to which no recovery may go back."""

    def plan(self, error: RayKernelsError, info: KernelInfo, *, is_new: bool) -> RestoreCheckpoint | None:
        """Return what to launch the kernel's next process from, if it is to be recovered.

        `is_new` says that this client has started the kernel empty, and so has seen all of its cells.
        """
        restore = self._plan(error, info, is_new)
        is_of_memory = causes.cause_of(info.reason or "", was_closed=False, had_started=True) == "memory"
        self.death = Death(str(error), is_of_memory, None if restore else f"Its variables are lost.{self.advice}")
        return restore

    def note_outcome(self, text: str) -> None:
        """Take a notice or an error as the outcome of a recovery, if one is under way."""
        if self.death and self.death.outcome is None:
            self.death.outcome = text.removeprefix(self.death.cause).strip()

    def _plan(self, error: RayKernelsError, info: KernelInfo, is_new: bool) -> RestoreCheckpoint | None:
        traffic, self.advice = self._traffic, ""
        is_empty = is_new and traffic.last_cell <= traffic.awaits_replies  # No cell has finished.
        # A cell that calls `exit()` asks for an empty kernel.
        if not info.checkpoints or not isinstance(error, KernelDied) or is_empty or info.reason == reasons.EXITED:
            return None
        if traffic.cells_begun == self._cells_then and time.monotonic() < self._recovered_at + TOO_SOON:
            self.advice = " It had died again just after its recovery. `%raykernel restore` tries that once more."
            return None
        self.note_recovered()
        return RestoreCheckpoint(death=str(error), last_cell=traffic.last_cell, ended_lineage=self.ended_lineage)

    def note_recovered(self) -> None:
        self._recovered_at = time.monotonic()
        self._cells_then = self._traffic.cells_begun
