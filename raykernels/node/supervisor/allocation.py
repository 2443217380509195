"""A kernel's resources: giving them back when it parks, taking them again, and changing them."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Protocol

from ... import logs
from ...errors import RayKernelsError
from ...model import Devices, KernelInfo, Resources
from ...net.retry import Backoff
from ...net.rpc import Remote
from ...net.tasks import Changes, TaskGroup, limited, within
from ...policy.capacity import shortfall
from ...units import format_resources
from ...wire.service import Changed, Resume, Room, Status
from .cells import Cells

log = logging.getLogger(__name__)


class Reservation(Protocol):
    """What a kernel holds of its node in Ray's accounts. `cluster.kernel.reservation` has the real one."""

    story: list[str]
    """Sentences about it that the controller has not been told yet."""
    on_granted: Callable[[], object]
    on_lost: Callable[[Resources], object]
    working: Callable[[], bool]

    @property
    def holding(self) -> Resources: ...
    @property
    def borrowed(self) -> float: ...
    @property
    def devices(self) -> Devices: ...
    async def take(self, want: Resources, *, from_batch: bool = False) -> bool: ...
    def can_shrink(self, keep: Resources) -> bool: ...
    async def shrink(self, keep: Resources) -> None: ...
    async def announce_loan(self, pid: int | None) -> None: ...
    def close(self) -> None: ...


class Reporter:
    """Tells the controller the kernel's status whenever it has changed, and keeps trying until it has been heard."""

    def __init__(self, actor: str, controller: Remote, reservation: Reservation, status: Callable[[], Status]) -> None:
        self._actor, self._controller, self._reservation, self._status = actor, controller, reservation, status
        self.lock = asyncio.Lock()
        """Held during a report, so that another call can be kept from crossing one."""
        self._due = asyncio.Event()
        self._sent = Changes()
        self.on_report: Callable[[], None] = lambda: None

    def report(self, *story: str) -> None:
        for text in story:
            log.info("%s", text)
        self._reservation.story += story
        self._due.set()
        self.on_report()

    async def delivered(self, timeout: float | None = None) -> None:
        await self._sent.until(lambda: not self._due.is_set() and not self.lock.locked(), timeout)

    async def run(self) -> None:
        while await within(None, self._due):
            await Backoff("report to the controller", 0.1, 2).retry(self._send, RayKernelsError)
            self._sent.notify()

    async def _send(self) -> None:
        async with self.lock:
            self._due.clear()
            await self._reservation.announce_loan(self._status().info.pid)
            story = list(self._reservation.story)
            try:
                await self._controller.call(Changed(self._actor, self._status(), story))
            except RayKernelsError:
                self._due.set()
                raise
            del self._reservation.story[: len(story)]


class Allocation:
    """The one owner of a kernel's size, and of the changes to its reservation."""

    def __init__(
        self,
        info: KernelInfo,
        size: Resources,
        reservation: Reservation,
        controller: Remote,
        reporter: Reporter,
        cells: Cells,
        tasks: TaskGroup,
    ) -> None:
        self._id, self._controller, self._reporter, self._cells, self._tasks = (
            info.id,
            controller,
            reporter,
            cells,
            tasks,
        )
        self.size = size
        self.reservation = reservation
        self._lock = asyncio.Lock()
        self._promised = False
        """The controller has agreed to a resume, and must go on counting what Ray has yet to grant."""
        self._resuming: asyncio.Task[None] | None = None
        self._is_node_closed = False

    @property
    def lacking(self) -> Resources:
        """What the kernel has to take back before a cell may run."""
        return {} if self._is_node_closed else shortfall(self.size, self.reservation.holding)

    @property
    def is_reserved(self) -> bool:
        return not shortfall(self.size, self.reservation.holding) and not self.reservation.borrowed

    def run_unreserved(self) -> Resources:
        """Stop parking and resuming, since Ray grants nothing more on this node. Returns what the kernel is without."""
        self._is_node_closed = True
        self._cells.release()
        return shortfall(self.size, self.reservation.holding)

    @property
    def counted(self) -> Resources:
        """What the controller is to count for this kernel."""
        return self.size if self._promised else self.reservation.holding

    async def park(self, kinds: tuple[str, ...], still_idle: Callable[[], bool], cause: str) -> None:
        async with self._lock:
            holding = self.reservation.holding
            keep = {name: amount for name, amount in holding.items() if name not in kinds}
            if still_idle() and not self._is_node_closed and keep != holding and self.reservation.can_shrink(keep):
                log.info("The kernel %s parks, since %s.", self._id, cause)
                await self.reservation.shrink(keep)
                self._reporter.report(f"Parked: gave back {format_resources(shortfall(holding, keep))}.")

    async def resize(self, size: Resources, *, from_batch: bool) -> bool:
        async with self._lock:
            if not await self.reservation.take(shortfall(size, self.reservation.holding), from_batch=from_batch):
                return False
            self.size = size
            await self.reservation.shrink(size)
        self._cells.refuse_next(None)  # an earlier refusal is out of date
        self._cells.release()
        self._reporter.report()
        return True

    def resume(self) -> asyncio.Task[None]:
        """Take back what the kernel lacks. This keeps trying for as long as a cell runs or waits."""
        if self._resuming is None or self._resuming.done():
            self._resuming = self._tasks.spawn(self._resume())
        return self._resuming

    async def _resume(self) -> None:
        began, refused = time.monotonic(), False
        backoff = Backoff(f"take back the resources of the kernel {self._id}", 0.25, 0.25)
        try:
            while not (room := await self._try_resume(refused)).granted or self.lacking:
                # If Ray refused what the controller took for free, the controller is told so, once.
                refused = not room.reason and not refused
                if refused:
                    continue
                if not self._cells.waiting and not self._cells.busy:
                    return
                if room.reason and time.monotonic() > began + 0.5:
                    self._cells.explain(f"{room.reason} Interrupt the cell to stop waiting.")
                await backoff.wait(room.reason or "Ray refused")
        finally:
            self._cells.explain(None)
        self._cells.release()

    async def _try_resume(self, refused: bool) -> Room:
        async def ask() -> Room:
            async with self._reporter.lock:
                room = await self._controller.call(Resume(self._id, refused))
                self._promised = room.granted
                return room

        async with self._lock:
            if not (want := self.lacking):
                return Room(True)
            try:
                room = Room(True)  # without a controller, the kernel takes what Ray has free
                with logs.ignoring("ask the controller for room", asyncio.TimeoutError, RayKernelsError):
                    room = await limited(5, ask())
                if not room.granted:
                    return room
                taken = await self.reservation.take(want, from_batch=room.from_batch)
            finally:
                self._promised = False
            how = "borrowed from batch work" if self.reservation.borrowed else "reserved again"
            self._reporter.report(*([f"Resumed: {format_resources(want)} {how}."] if taken else []))
            return Room(taken)
