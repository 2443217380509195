"""When a kernel takes checkpoints, and which cells' effects each one has.

An automatic checkpoint is written by a fork of the kernel, which keeps the state of one boundary between cells while
the next cell runs. The kernel forks when it has been idle for a moment. If the next cell comes sooner, it forks just
before that cell, as long as the time that such forks take stays a small share of all time.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
import re
import threading
import time
from pathlib import Path
from typing import Any

from ...errors import RayKernelsError
from ...wire.checkpoints import CheckpointNotWritten
from ..protocol import CHECKPOINTS_VARIABLE, FIRST_CHECKPOINT_VARIABLE
from . import forking, own, writer
from .baseline import Baseline
from .writer import Boundary, Turns

IDLE_FOR = 0.1
SHARE_OF_TIME = 0.005
"""The share of time that cells may wait for forks. The page faults after a fork cost the cells about twice as much."""
MOST_SAVED_UP = 0.05
"""The most seconds of that share that the kernel saves up for a run of quick cells."""
BEGIN_AFTER = 0.4
"""A fork waits this long before it writes, so that a kernel which is closed after a few cells has cost only forks."""
IN_A_RUN_BEGIN_AFTER, IN_A_RUN_EVERY = 5, 20
"""In a long run of quick cells, most forks wait longer, and so write only if the run ends or the kernel crashes."""
_CELLS_REMEMBERED = 20
_CHANGES_NOTHING = re.compile(r"(?:\s*(?:#|%raykernel\b(?! +(?:pull|retry))).*$)*\s*", re.M)

current: Checkpoints | None = None


class Checkpoints:
    def __init__(self, kernel: Any, baseline: Baseline) -> None:
        self._shell, self._baseline = kernel.shell, baseline
        self.cells: tuple[str, ...] = ()
        """The message ids of the last few cells whose effects the kernel has."""
        self._execution_count = 0
        self._folder = os.environ.get(CHECKPOINTS_VARIABLE)
        """Where automatic checkpoints go, if they are turned on."""
        self._first_at = float(os.environ.get(FIRST_CHECKPOINT_VARIABLE, 0))
        self._is_changed = False
        self._running = 0
        self._timer: asyncio.TimerHandle | None = None
        self._saved_up = MOST_SAVED_UP
        self._counted_at = self._written_at = time.monotonic()
        self._execute = kernel.shell_handlers["execute_request"]
        kernel.shell_handlers["execute_request"] = self._around_cell

    async def _around_cell(self, stream: Any, ident: Any, message: dict[str, Any]) -> None:
        content = message["content"]
        if self._is_changed and not content.get("silent"):
            self._fork_if_affordable()
        self._running += 1
        count = self._shell.execution_count
        try:
            if inspect.isawaitable(result := self._execute(stream, ident, message)):
                await result
        finally:
            self._running -= 1
            if not content.get("silent") and not _CHANGES_NOTHING.fullmatch(str(content.get("code"))):
                self.cells = (*self.cells[-_CELLS_REMEMBERED:], str(message["header"]["msg_id"])[:100])
                self._execution_count = count
                self._is_changed = True
            self._fork_when_idle()

    def note_change(self) -> None:
        """Note that the variables have changed by other means than a cell."""
        self._is_changed = True
        self._fork_when_idle()

    def _fork_when_idle(self) -> None:
        if self._is_changed and self._folder and threading.current_thread() is threading.main_thread():
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_later(IDLE_FOR, self._fork)

    def _fork_if_affordable(self) -> None:
        now = time.monotonic()
        self._saved_up = min(self._saved_up + (now - self._counted_at) * SHARE_OF_TIME, MOST_SAVED_UP)
        self._counted_at = now
        if self._saved_up > 0:
            is_in_a_run = self._saved_up < MOST_SAVED_UP / 2 and now < self._written_at + IN_A_RUN_EVERY
            self._fork(IN_A_RUN_BEGIN_AFTER if is_in_a_run else BEGIN_AFTER)
            self._saved_up -= time.monotonic() - now

    def _boundary(self, folder: str) -> Boundary:
        return Boundary(self._shell, self._baseline, Path(folder), time.time(), self._execution_count, self.cells)

    def _fork(self, begin_after: float = BEGIN_AFTER) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if not (self._is_changed and self._folder and is_main) or self._running:
            return
        self._is_changed = False
        if begin_after == BEGIN_AFTER:
            self._written_at = time.monotonic()
        try:
            begin_after = max(begin_after, self._first_at - time.time())
            writer.start(self._boundary(self._folder), Turns(own.folder()), begin_after)
        except (OSError, forking.Unsafe) as error:
            with contextlib.suppress(OSError, RayKernelsError):
                own.ask(CheckpointNotWritten(f"The kernel cannot fork: {str(error).rstrip('.')}.", has_turn=False))

    def wait(self) -> dict[str, Any]:
        """Return once the automatic checkpoints that are being written are done, and say which cells they have."""
        with Turns(own.folder()).alone():
            return {"cells": self.cells}

    def save(self, folder: str, room: int, max_size: int, force: bool) -> dict[str, Any]:
        """Write a checkpoint from this process, which can save more than a fork, and check that it loads."""
        turns = Turns(own.folder())
        turns.cancel_all()
        with turns.alone():
            answer = writer.write(self._boundary(folder), room, max_size=max_size, force=force)
        self._is_changed &= not answer["written"]
        return answer

    def load(
        self, folder: str, index: str, damaged: list[str], cells: list[str], execution_count: int, last_cell: int
    ) -> dict[str, Any]:
        from .. import snapshot

        self.cells = tuple(cells)
        self._execution_count = execution_count
        return snapshot.load_checkpoint(self._shell, self._baseline, Path(folder), index, damaged, last_cell)
