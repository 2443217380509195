"""A resize that a kernel asks for itself, with `%raykernel resize`. Cells wait from then until it is done."""

from __future__ import annotations

import asyncio
import uuid

from msgspec.structs import replace

from ...errors import InvalidRequest, RayKernelsError
from ...net.retry import Backoff
from ...net.rpc import Remote
from ...net.tasks import TaskGroup
from ...policy import reasons
from ...wire.ops import CancelResize, Resize, ResizeKernel
from .cells import Cells
from .clients import Clients

_HOW_TO_CANCEL = "Interrupt the cell to cancel the resize."


class OwnResize:
    def __init__(self, kernel: str, controller: Remote, cells: Cells, clients: Clients, tasks: TaskGroup) -> None:
        self._id, self._controller, self._cells, self._clients, self._tasks = kernel, controller, cells, clients, tasks
        self.pending: ResizeKernel | None = None
        self._wanted = ""
        self._asked: ResizeKernel | None = None
        """The pending resize, once the controller has been asked for it."""
        self._cancelled: ResizeKernel | None = None
        self.last_wait: tuple[str, str] | None = None
        """The token of the last resize that had to wait, whoever asked for it, and what it waited for."""

    def merged(self, op: Resize) -> Resize:
        """Two resizes in one cell become one, since the first could move the kernel to another supervisor."""
        if self._asked:
            raise InvalidRequest("The kernel is already being resized. Wait for that, or interrupt it.")
        if self.pending is None:
            return op
        selector = self.pending.label_selector if op.label_selector is None else op.label_selector
        resources = {**self.pending.resources, **op.resources}
        return replace(op, resources=resources, label_selector=selector, force=op.force or self.pending.force)

    def begin(self, op: Resize, wanted: str) -> None:
        if self.pending is None:
            self._tasks.spawn(self._resize())
        self.pending = ResizeKernel(self._id, op.resources, op.label_selector, op.force, token=uuid.uuid4().hex)
        self._wanted = wanted

    def explain(self, token: str, reason: str) -> None:
        self.last_wait = token, reason
        self._cells.changes.notify()
        if self._asked and self._asked.token == token:
            self._cells.explain(f"{reason} {_HOW_TO_CANCEL}")

    def cancel(self) -> None:
        self._cancelled = self.pending
        if self._asked:
            self._tasks.spawn(self._cancel(self._asked))

    async def _cancel(self, op: ResizeKernel) -> None:
        """Keep saying it, since a controller's successor is asked for the resize again and has not heard this."""
        backoff = Backoff("cancel the resize", 1, 1)
        while self._asked is op:
            await self._controller.call(CancelResize(self._id, op.token))
            await backoff.wait("it has not ended yet")

    async def _resize(self) -> None:
        try:
            await self._cells.changes.until(lambda: not self._cells.busy)
            op = self._asked = self.pending
            assert op
            if self._cancelled is op:
                raise InvalidRequest("The resize was cancelled.")
            asking = self._tasks.spawn(self._controller.call(op))
            if not (await asyncio.wait([asking], timeout=2))[0] and not self._cells.explanation:
                self._cells.explain(f"Waiting to resize to {self._wanted}. {_HOW_TO_CANCEL}")
            await asking
            self._clients.notice(f"Resized to {self._wanted}.", good=True)
        except RayKernelsError as error:
            text = f"The kernel was not resized, and goes on as it was. {reasons.as_flags(str(error))}"
            refusal = "NotResized", f"{text} This cell did not run. Run it again to go on all the same."
            if self._cancelled is self.pending or not self._cells.refuse_next(refusal):
                self._clients.notice(text)
        finally:
            self.pending = self._asked = self._cancelled = None
            self._cells.explain(None)
            self._cells.release()
