"""One incarnation of a kernel, as the controller knows it."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any

from ...errors import KernelDied, RayKernelsError
from ...net.tasks import Changes, R, TaskGroup, outcome
from ...policy.lifecycle import ControllerPhase as Phase
from ...policy.lifecycle import Lifecycle
from ...policy.registry import Record
from ..handles import Handle


class Entry:
    """A kernel's record, and what is known of the kernel only while this controller lives.

    Anyone may read an entry. Only `Kernels` changes its phase, its record and its actor.
    """

    def __init__(self, record: Record, phase: Phase) -> None:
        self.record = record
        self.id = record.id
        self.changes = Changes()
        self.lifecycle = Lifecycle(record.id, phase, self.changes.notify)
        self.tasks = TaskGroup()
        """Its start, its waking and its moves. They are cancelled when it dies."""
        if phase == Phase.DEAD:
            self.tasks.cancel()
        self.actor: Handle | None = None
        self.start_error: RayKernelsError | None = None
        self.owner_heard_at = time.time()
        self.waking: asyncio.Task[None] | None = None
        self.cancelled_resizes: deque[str] = deque(maxlen=16)
        self.must_leave: str | None = None
        """Why an operator needs it hibernated now, so that a resize is not to go on waiting."""
        self.visitors: deque[str] = deque(maxlen=64)
        """The clients whose connecting is already in the audit log, or needs no line there."""

    @property
    def phase(self) -> Phase:
        return self.lifecycle.phase

    def died(self) -> KernelDied:
        return KernelDied(f"The kernel {self.record.info.name!r} is dead: {self.record.info.reason}.")

    async def run(self, work: Coroutine[Any, Any, R]) -> R:
        """Run `work` as one of the kernel's tasks. If the kernel dies first, this raises `KernelDied`."""
        return await outcome(self.tasks.spawn(work), self.died)
